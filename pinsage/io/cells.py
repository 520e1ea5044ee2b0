"""Convert cells of any type to text, and text that encodes a list to its entries."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.io.parsing import MISSING_VALUES

_SEQUENCE_TYPES = (list, tuple, np.ndarray)
_LIST_PATTERN = re.compile(r"""(?s)\[.*]|{.*}|\(['"].*\)""")
# A quoted or unquoted entry. A trailing colon marks a dictionary key.
_ENTRY_PATTERN = re.compile(
    r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,:()[\]{}][^,[\]{}]*)(:?)"""
)


def format_cell(cell: object) -> str:
    """Convert any value to text. The values of a list or a record are joined by `|`."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, dict):
        return format_cell(list(cell.values()))
    if isinstance(cell, _SEQUENCE_TYPES):
        return "|".join(map(format_cell, cell))
    if isinstance(cell, set | frozenset):
        return "|".join(sorted(map(format_cell, cell)))
    if isinstance(cell, bytes):
        is_text = cell.decode(errors="surrogateescape").isprintable()
        return cell.decode() if is_text else cell.hex()
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    if isinstance(cell, Decimal):  # a column's scale pads every value with zeros
        text = f"{cell:f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def convert_objects(cells: Sequence[object]) -> pa.Array:
    """Convert Python objects to strings, or to lists of strings if any of them is a sequence."""
    if not any(isinstance(cell, _SEQUENCE_TYPES) for cell in cells):
        return pa.array(map(format_cell, cells), pa.string())
    sequences = (cell if isinstance(cell, _SEQUENCE_TYPES) else [cell] for cell in cells)
    return pa.array(
        [[format_cell(entry) for entry in sequence] for sequence in sequences],
        pa.list_(pa.string()),
    )


def convert_series(series: pd.Series) -> pa.Array | pa.ChunkedArray:
    """Convert a DataFrame column. A type that Arrow lacks is converted to text."""
    if series.dtype != object:
        with suppress(pa.ArrowException, TypeError):
            cells = pa.array(series)
            if not isinstance(cells.type, pa.ExtensionType):  # such as pandas' Period
                return cells
    return convert_objects(series.tolist())


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string())


def is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def convert_to_strings(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column of any type to stripped strings. A null becomes the empty string."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_floating(cells.type):  # pandas stores integers with missing values as floats
        codes, distinct_values = pd.factorize(cells.to_numpy(), use_na_sentinel=False)
        cells = pa.chunked_array([map(format_cell, distinct_values)], pa.string()).take(codes)
    elif pa.types.is_decimal(cells.type):
        distinct_values = cells.unique()
        codes = pc.index_in(cells, distinct_values)
        cells = pc.take(pa.array(map(format_cell, distinct_values.to_pylist()), pa.string()), codes)
    elif re.search("list|struct|map|binary|extension", str(cells.type)):
        cells = pa.chunked_array([map(format_cell, cells.to_pylist())], pa.string())
    return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))


def parse_list(text: str) -> list[str] | None:
    """Return the entries of a list as Python, JSON, NumPy or SQL writes it, or None for other text.

    Nested lists are flattened. Missing values and dictionary keys are omitted.
    """
    if not _LIST_PATTERN.fullmatch(text):
        return None
    return [
        _unquote_entry(entry)
        for entry, key_colon in _ENTRY_PATTERN.findall(text)
        if not key_colon and entry not in MISSING_VALUES
    ]


def _unquote_entry(entry: str) -> str:
    with suppress(ValueError, SyntaxError):
        if entry.startswith("'"):
            return str(ast.literal_eval(entry))
        return str(json.loads(entry, parse_float=str))
    return entry


def convert_to_lists(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return a column of lists, or None unless the cells are lists or text such as `[4, 7]`."""
    if is_list_type(cells.type):
        return cells
    if not is_string_type(cells.type):
        return None
    list_pattern = r"(?s)^\s*(\[.*\])?\s*$"
    for sample in (cells[:100], cells):  # the first pass excludes an ordinary column quickly
        if not pc.all(pc.match_substring_regex(sample, list_pattern)).as_py():
            return None
    lists = [_parse_bracketed_list(text) for text in convert_to_strings(cells).to_pylist()]
    if all(len(entries) < 2 for entries in lists):  # the brackets may be part of the ids
        return None
    return pa.chunked_array([lists], pa.list_(pa.string()))


def _parse_bracketed_list(text: str) -> list[str]:
    if re.fullmatch(r"\[[-\d\s.,]*]", text):  # NumPy separates numbers by spaces only
        return re.findall(r"[-\d.]*\d", text)
    return parse_list(text) or []
