"""Parse delimited text of a known dialect into a `Table` of strings."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pinsage.io.dialect import SEPARATORS, Dialect, wrap_bytes
from pinsage.io.table import Table
from pinsage.system.console import InputError
from pinsage.system.storage import wrap_read_errors

_BLOCK_BYTES = 1 << 24
_MAX_BLANK_ROWS = 1_000_000


class FieldCountError(InputError):
    """A row has more or fewer fields than the table has columns."""


def parse_rows(
    path: Path, data: bytes, dialect: Dialect, column_indices: list[int], is_multiline: bool = False
) -> Table:
    """Parse the columns at `column_indices`, omitting blank rows and repeats of the header.

    `is_multiline` allows line breaks in quoted cells, and is slower.
    """
    table = _read_csv(path, data, dialect, column_indices, is_multiline)
    is_blank = np.ones(len(table), bool)
    is_header = np.ones(len(table), bool)  # concatenated files repeat their header
    for name, column in zip(table.column_names, table.cells.columns, strict=True):
        if is_blank.any() or is_header.any():
            stripped = pc.utf8_trim(column, ' \t\xa0\ufeff"')
            is_blank &= pc.equal(stripped, "").to_numpy()
            is_header &= pc.equal(stripped, name.strip()).to_numpy()
    all_indices = list(range(len(dialect.column_names)))
    if is_blank.any() and column_indices != all_indices:
        # A row with a value in another column is kept, so that it is counted as dropped.
        complete_table = parse_rows(path, data, dialect, all_indices, is_multiline)
        is_blank = ~np.isin(table.row_numbers, complete_table.row_numbers)
    return table.filter_rows(~(is_blank | is_header))


def _read_csv(
    path: Path, data: bytes, dialect: Dialect, column_indices: list[int], is_multiline: bool
) -> Table:
    blank_row_numbers: list[int] = []
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(SEPARATORS + " \x1a") or len(blank_row_numbers) >= _MAX_BLANK_ROWS:
            invalid_rows.append(row)
            return "error"
        blank_row_numbers.append(row.number)
        return "skip"

    # Columns are keyed by index, because a header may repeat a name.
    keys = [str(index) for index in range(len(dialect.column_names))]
    read_options = pyarrow.csv.ReadOptions(
        column_names=keys,
        skip_rows=dialect.skipped_line_count,
        use_threads=False,  # only the single-threaded reader reports row numbers
        block_size=_BLOCK_BYTES,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char='"' if dialect.is_quoted else False,
        newlines_in_values=is_multiline,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(keys, pa.string()),
        include_columns=[keys[index] for index in column_indices],
    )
    if dialect.skipped_line_count and data.count(b"\n", 0, 1 << 16) < dialect.skipped_line_count:
        data += b"\n"  # Arrow cannot skip a header that has no line ending
    with wrap_read_errors(path):
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(data), read_options, parse_options, convert_options
            )
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            row = invalid_rows[0]
            raise FieldCountError(
                f"{path}, row {row.number}: has {row.actual_columns} fields instead of {len(keys)}"
            ) from None

    first_row_number = dialect.skipped_line_count + 1
    row_numbers = first_row_number + np.arange(len(cells) + len(blank_row_numbers))
    row_numbers = np.delete(row_numbers, np.array(blank_row_numbers, int) - first_row_number)
    cells = cells.rename_columns([dialect.column_names[index] for index in column_indices])
    return Table(str(path), cells, row_numbers, dialect.separator)


def parse_adjacency_lists(path: Path, data: bytes, dialect: Dialect) -> Table | None:
    """Parse unquoted lines whose last column is a list of all remaining fields, as in LightGCN's.

    Returns None unless the lines vary in length. If nearly all have one length, the extra
    fields are unnamed columns or corrupt rows, and not items.
    """
    separator = dialect.separator
    scalar_count = len(dialect.column_names) - 1
    line_ending = "\n" if b"\n" in data else "\r"
    lines = pc.split_pattern(wrap_bytes(data).cast(pa.large_string()), line_ending).flatten()
    lines = pc.utf8_rtrim(lines, f"{separator} \r\x1a")
    row_indices = np.flatnonzero(pc.not_equal(lines, ""))
    row_indices = row_indices[row_indices >= dialect.skipped_line_count]
    fields = pc.split_pattern(lines.take(row_indices), separator)

    field_counts = np.asarray(pc.list_value_length(fields))
    line_count = len(field_counts)
    irregular_count = line_count - np.bincount(field_counts).max()
    tolerated_count = 0 if line_count < 10 else max(1, line_count // 100)
    has_extra_fields = field_counts.max() > scalar_count + 1
    if field_counts.min() < scalar_count or (
        has_extra_fields and irregular_count <= tolerated_count
    ):
        return None

    columns = [pc.list_element(fields, index) for index in range(scalar_count)]
    columns.append(pc.list_slice(fields, scalar_count))
    return Table(str(path), pa.table(columns, dialect.column_names), row_indices + 1, separator)
