"""Write results as CSV, TSV or Parquet, one batch at a time."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from pinsage.io.cells import is_string_type
from pinsage.io.parsing import FORMULA_PREFIX_PATTERN
from pinsage.system.console import InputError
from pinsage.system.storage import write_atomically

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_table(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    """Write `frames` atomically as one table, in the format that the suffix of `path` names."""
    suffix = path.suffix.lower()
    if suffix not in (*_SEPARATORS, ".parquet"):
        raise InputError(f"{path}: the name must end in .csv, .tsv or .parquet")
    tables = (
        pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False) for frame in frames
    )
    if suffix in _SEPARATORS:
        tables = (_escape_formulas(table) for table in tables)
    first_table = next(tables)
    with (
        write_atomically(path) as temporary_path,
        _open_writer(temporary_path, first_table.schema, suffix) as writer,
    ):
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)


def _open_writer(
    path: Path, schema: pa.Schema, suffix: str
) -> pyarrow.parquet.ParquetWriter | pyarrow.csv.CSVWriter:
    if suffix == ".parquet":
        return pyarrow.parquet.ParquetWriter(path, schema)
    options = pyarrow.csv.WriteOptions(delimiter=_SEPARATORS[suffix], quoting_header="none")
    return pyarrow.csv.CSVWriter(path, schema, write_options=options)


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. `find_ids` reverses this."""
    return pa.table([_escape_column(column) for column in table.columns], table.column_names)


def _escape_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if not is_string_type(cells.type):
        return cells
    is_formula = pc.match_substring_regex(cells, f"^{FORMULA_PREFIX_PATTERN}")
    if not pc.any(is_formula).as_py():
        return cells
    is_signed_number = pc.match_substring_regex(cells, r"^[-+]\d*\.?\d*$")
    is_formula = pc.and_not(is_formula, is_signed_number)
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
