"""An in-memory table whose errors name the source, the row and the column."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.io.cells import convert_series, convert_to_lists, convert_to_strings, is_string_type
from pinsage.io.dates import (
    ParsedTimes,
    parse_numeric_times,
    parse_text_times,
)
from pinsage.io.parsing import (
    DATE_ORDERS,
    MISSING_VALUE_CAUSE,
    MISSING_VALUES,
    parse_ids,
    parse_numbers,
)
from pinsage.system.console import InputError, format_preview, logger

# A column name, or a tuple of alternative names of which the first existing one is used.
ColumnName: TypeAlias = str | tuple[str, ...]

# Arrow cannot filter a column of a view type.
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class Table:
    """Columns of a file or a DataFrame. Column names are matched case-insensitively."""

    source: str  # the path, or a description, for error messages
    cells: pa.Table
    row_numbers: np.ndarray  # (num_rows,) one-based, as a spreadsheet shows them
    separator: str = ","  # between the fields of the source

    @classmethod
    def from_arrow(cls, cells: pa.Table, source: str) -> "Table":
        for index, field in enumerate(cells.schema):
            if field.type in _VIEW_REPLACEMENTS:
                column = cells.column(index).cast(_VIEW_REPLACEMENTS[field.type])
                cells = cells.set_column(index, field.name, column)
        return cls(source, cells, np.arange(1, len(cells) + 1))

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, source: str, columns: Iterable[ColumnName] | None = None
    ) -> "Table":
        """Convert `frame`, or only those of `columns` that it has. The index is ignored."""
        names = [str(name) for name in frame.columns]
        indices = list(range(len(names)))
        if columns is not None:
            indices = sorted({index for name in columns for index in match_columns(names, name)})
        arrays = [convert_series(frame.iloc[:, index]) for index in indices]
        table = cls.from_arrow(pa.table(arrays, [names[index] for index in indices]), source)
        return replace(table, row_numbers=np.arange(1, len(frame) + 1))

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def column_names(self) -> list[str]:
        return list(self.cells.column_names)

    def has_column(self, column: str) -> bool:
        return bool(match_columns(self.column_names, column))

    def find_column(self, *names: str | None) -> str | None:
        """Return the first of `names` that is a column of this table, or None."""
        return next((name for name in names if name and self.has_column(name)), None)

    def get_column(self, column: str) -> pa.ChunkedArray:
        return self.cells.column(self._get_column_index(column))

    def filter_rows(self, mask: np.ndarray) -> "Table":
        if mask.all():
            return self
        return replace(self, cells=self.cells.filter(mask), row_numbers=self.row_numbers[mask])

    def expand_lists(self, column: str, parallel_columns: Iterable[str] = ()) -> "Table":
        """If `column` holds lists, return one row for each entry, and otherwise this table.

        Those of `parallel_columns` that hold lists are expanded with it, and must have the same
        lengths. Other cells are repeated. An empty list becomes one row with a missing value.
        """
        lists = convert_to_lists(self.get_column(column))
        if lists is None:
            return self
        lengths = _get_list_lengths(lists)
        row_indices = np.repeat(np.arange(len(self)), np.maximum(lengths, 1))
        is_empty = lengths[row_indices] == 0
        entry_indices = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty)

        entries = {self._get_column_index(column): pc.list_flatten(lists)}
        for name in parallel_columns:
            parallel_lists = convert_to_lists(self.get_column(name))
            if parallel_lists is not None:
                has_other_length = (_get_list_lengths(parallel_lists) != lengths) & (lengths > 0)
                cause = f"does not have one entry for each entry of {column!r}"
                self.raise_for_invalid_rows(name, has_other_length, cause)
                entries[self._get_column_index(name)] = pc.list_flatten(
                    parallel_lists.filter(lengths > 0)
                )
        arrays = [
            entries[index].take(entry_indices) if index in entries else cells.take(row_indices)
            for index, cells in enumerate(self.cells.columns)
        ]
        cells = pa.table(arrays, self.column_names)
        return replace(self, cells=cells, row_numbers=self.row_numbers[row_indices])

    def get_text(self, column: str) -> pd.Series:
        """Return the cells without surrounding whitespace. A missing cell is the empty string."""
        return convert_to_strings(self.get_column(column)).to_pandas()

    def get_ids(self, column: str) -> pd.Series:
        """Return ids in their stored form. To look ids up, pass `get_text` to `find_ids`."""
        return parse_ids(self.get_text(column))

    def encode_ids(self, column: str) -> pd.Categorical:
        """Return `get_ids` as categories in order of appearance, normalizing each id only once."""
        cells = self.get_column(column)
        if not is_string_type(cells.type) and not pa.types.is_integer(cells.type):
            cells = convert_to_strings(cells)
        encoded = cells.dictionary_encode(null_encoding="encode").combine_chunks()
        distinct_cells = convert_to_strings(pa.chunked_array([encoded.dictionary]))
        codes, ids = pd.factorize(parse_ids(distinct_cells.to_pandas()))
        row_codes = codes.astype(np.int32)[encoded.indices.to_numpy()]
        return pd.Categorical.from_codes(row_codes, ids, validate=False)

    def get_numbers(self, column: str, required: bool = True) -> np.ndarray:
        """Return int64 or float64 values.

        Unless `required`, a missing cell is NaN, and so is a word such as `Unknown` as long as
        words do not outnumber the numbers.
        """
        reject_rows = partial(self.raise_for_invalid_rows, column)
        cells = self.get_column(column)
        values = _cast_to_numbers(cells)
        if values is None:
            values = parse_numbers(convert_to_strings(cells), reject_rows, self.separator)
        reject_rows(np.isinf(values), "is not finite")
        is_missing = np.isnan(values)
        if not is_missing.any():
            return values
        if required:
            reject_rows(is_missing, MISSING_VALUE_CAUSE)
        is_word = is_missing & ~self.get_text(column).isin(MISSING_VALUES).to_numpy()
        word_count = is_word.sum()
        if word_count > (~is_missing).sum():
            reject_rows(is_word, "is not a number, and neither are most cells of the column")
        if word_count:
            logger.warning(
                f"{self.source}: {word_count:,} words in {column!r} count as missing numbers"
            )
        return values

    def parse_times(
        self, column: str, date_order: str | None = None, allow_digit_dates: bool = True
    ) -> ParsedTimes:
        """Parse dates as Unix seconds, and other numbers as they are.

        Args:
            date_order: one of `DATE_ORDERS`, for dates that do not determine their own order.
            allow_digit_dates: whether numbers such as 20240131 are dates.
        """
        if date_order not in (None, *DATE_ORDERS):
            raise InputError(f"date_order must be one of {DATE_ORDERS}, got {date_order!r}")
        reject_rows = partial(self.raise_for_invalid_rows, column)
        cells = self.get_column(column)
        values = _cast_to_numbers(cells)
        if values is None:
            strings = convert_to_strings(cells)
            return parse_text_times(strings, reject_rows, date_order, allow_digit_dates)
        if _is_date_type(cells.type):
            reject_rows(np.isnan(values), MISSING_VALUE_CAUSE)
            return ParsedTimes(values, True, date_order)
        return parse_numeric_times(values, reject_rows, date_order, allow_digit_dates)

    def get_times(self, column: str, date_order: str | None = None) -> np.ndarray:
        return self.parse_times(column, date_order).values

    def raise_for_invalid_rows(
        self, column: str, is_invalid: np.ndarray | pd.Series, cause: str
    ) -> None:
        """Raise InputError for the first row where `is_invalid` is true, if there is one."""
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            value = str(self.get_column(column)[index].as_py())
            location = f"{self.source}, row {self.row_numbers[index]}, column {column!r}"
            raise InputError(f"{location}: {value[:80]!r} {cause}")

    def _get_column_index(self, column: str) -> int:
        index: int = self.cells.schema.get_field_index(column)  # constant time, for wide tables
        return index if index >= 0 else get_column_index(self.source, self.column_names, column)


def _get_list_lengths(lists: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _is_date_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def _cast_to_numbers(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Convert numbers, dates or plain digits to int64 or float64. Return None for other cells."""
    if is_string_type(cells.type) and pc.all(pc.ascii_is_decimal(cells[:100])).as_py():
        with suppress(pa.ArrowInvalid):  # skips the copy that stripping whitespace makes
            return np.asarray(cells.cast(pa.int64()))
    if _is_date_type(cells.type):
        return cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy() / 1e6
    if pa.types.is_floating(cells.type):
        return cells.to_numpy().astype(np.float64, copy=False)
    if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
        return np.asarray(cells.cast(pa.int64(), safe=False))  # float64 if there are nulls
    return None


def match_columns(names: Sequence[str], column: ColumnName) -> list[int]:
    """Return the indices of the names that equal `column`, exactly or else case-insensitively."""
    for alternative in (column,) if isinstance(column, str) else column:
        indices = [index for index, name in enumerate(names) if name == alternative]
        normalized = alternative.strip().casefold()
        indices = indices or [
            index for index, name in enumerate(names) if name.strip().casefold() == normalized
        ]
        if indices:
            return indices
    return []


def get_column_index(
    source: object, names: Sequence[str], column: ColumnName, hint: str = ""
) -> int:
    """Return the index of the only name that matches `column`.

    `hint` ends the error message if no name matches.
    """
    indices = match_columns(names, column)
    if len(indices) == 1:
        return indices[0]
    alternatives = (column,) if isinstance(column, str) else dict.fromkeys(column)
    expected = " or ".join(map(repr, alternatives))
    actual = f"its columns are {format_preview(names, 40)}"
    if indices:
        raise InputError(f"{source}: has more than one column {expected}; {actual}")
    raise InputError(f"{source}: has no column {expected}; {actual}{hint}")
