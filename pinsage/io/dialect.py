"""Detect the dialect of delimited text: its header row, its separator and its quoting."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.io.table import ColumnName, match_columns
from pinsage.system.console import InputError

SEPARATORS = "\t;|,"  # a line that has none of these is separated by spaces
MAX_HEADER_LINE = 50  # the header must be among this many leading lines
_SAMPLE_BYTES = 1 << 22
_SAMPLE_ROW_COUNT = 20

csv.field_size_limit(1 << 30)


@dataclass(frozen=True)
class Dialect:
    separator: str
    column_names: list[str]  # one for each field of a row, and empty for an unnamed field
    skipped_line_count: int = 0  # lines before the first data row, including the header
    is_quoted: bool = True  # False if a quotation mark is an ordinary character


def detect_dialect(data: bytes, columns: Sequence[ColumnName], names: Sequence[str]) -> Dialect:
    """Detect the dialect of UTF-8 `data`.

    Args:
        columns: the requested columns. The line that contains most of them is the header.
        names: the names of all columns if there is no header, and otherwise empty.
    """
    byte_lines = data[:_SAMPLE_BYTES].splitlines()[: 2 * MAX_HEADER_LINE]
    lines = [line.decode(errors="replace").strip(" ") for line in byte_lines]
    dialect = _detect_headerless(lines, names) if names else _detect_header(lines, columns)
    column_names = _add_unnamed_columns(lines, dialect, has_header=not names)
    # The cells of a single column may contain spaces.
    separator = dialect.separator if len(column_names) > 1 else ","
    return Dialect(separator, column_names, dialect.skipped_line_count)


def _split_lines(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _list_separators(line: str) -> list[str]:
    return [separator for separator in SEPARATORS if separator in line] or [" "]


def _detect_header(lines: list[str], columns: Sequence[ColumnName]) -> Dialect:
    def score_header(dialect: Dialect) -> tuple[int, bool, int]:
        match_count = sum(bool(match_columns(dialect.column_names, name)) for name in columns)
        return match_count, dialect.separator != " ", sum(map(bool, dialect.column_names))

    candidates = [
        Dialect(separator, next(_split_lines(lines[index:], separator)), index + 1)
        for index, line in enumerate(lines[:MAX_HEADER_LINE])
        for separator in _list_separators(line)
    ]
    return max(candidates, key=score_header)


def _detect_headerless(lines: list[str], names: Sequence[str]) -> Dialect:
    """Start at the first line that is not a comment. Prefer a separator that fits `names`."""
    data_indices = [index for index, line in enumerate(lines) if not re.match("[#%] |$", line)]
    first_index = data_indices[0] if data_indices else 0
    # A user without items has a line without a separator.
    index = next((i for i in data_indices if re.search(f"[{SEPARATORS} ]", lines[i])), first_index)

    def matches_names(separator: str) -> bool:
        return len(next(_split_lines(lines[index:], separator))) == len(names)

    separator = max(_list_separators(lines[index]), key=matches_names)
    return Dialect(separator, list(names), first_index)


def _add_unnamed_columns(lines: list[str], dialect: Dialect, has_header: bool) -> list[str]:
    """Account for a separator at the end of each row, or for R's row names at the start."""
    names = dialect.column_names
    data_lines = lines[dialect.skipped_line_count :]
    rows = [row for row in _split_lines(data_lines, dialect.separator) if any(row)]
    rows = rows[:_SAMPLE_ROW_COUNT]
    if not rows or any(len(row) != len(names) + 1 for row in rows):
        return names
    if not any(row[-1] for row in rows):
        return [*names, ""]
    first_fields = [row[0] for row in rows]
    is_numbered = first_fields == [str(number) for number in range(1, len(rows) + 1)]
    is_quoted_and_unique = data_lines[0].startswith('"') and len(set(first_fields)) == len(rows)
    if has_header and (is_numbered or is_quoted_and_unique):
        return ["", *names]
    return names


def collapse_spaces(data: bytes) -> bytes:
    """Reduce each unquoted run of spaces to one space, and remove those at either end of a line."""
    has_extra_spaces = any(pair in data for pair in (b"  ", b" \n", b" \r", b"\n ", b"\r "))
    if not has_extra_spaces and not data.startswith(b" ") and not data.endswith(b" "):
        return data
    return re.sub(rb'("[^"]*")|(?<![^ \r\n]) +| ++(?![^\r\n])', rb"\1", data)


def wrap_bytes(data: bytes) -> pa.Array:
    """Return an Arrow array whose only element is `data`, without copying it."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def normalize_quotes(path: Path, data: bytes, dialect: Dialect) -> bytes:
    """Rewrite backslash escapes and stray quotation marks as in RFC 4180.

    Returns `data` itself if it is valid already and no cell contains a line break.

    Raises:
        InputError: if a quotation mark would merge several rows into one cell.
    """
    separator = dialect.separator
    if b'"' not in data or _all_fields_match(data, separator, r'"([^"\r\n]|"")*"'):
        return data

    if b'\\"' in data and not _all_fields_match(data, separator, ' *"([^"]|"")*" *'):
        content_pattern = r'(?:[^"\\]++|\\.|"")*+'
        escape_pattern = rb'\\(["\\])|"(")'
    else:
        content_pattern = '(?:[^"]++|"")*+'
        escape_pattern = rb'()"(")'
    # By byte offset, how many rows each unclosed or multiline field may have merged.
    merged_row_counts: dict[int, int] = {}

    def quote_text(text: bytes) -> bytes:
        unescaped = re.sub(escape_pattern, rb"\1\2", text)
        return b'"' + unescaped.replace(b'"', b'""') + b'"'

    def rewrite_field(field: re.Match[bytes]) -> bytes:
        is_quoted = field[1] is not None
        merged_row_count = _count_merged_rows(data, field, dialect)
        if separator != "\t" and re.search(rb'[\r\n]|^ *"[^"]*$', field[0]):
            merged_row_counts[field.start()] = merged_row_count if is_quoted else 1
        # Many programs write tab-separated files without any quoting.
        if not is_quoted or (merged_row_count and separator == "\t"):
            return re.sub(rb"[^\t\r\n]+", lambda cell: quote_text(cell[0]), field[0])
        return quote_text(field[1])

    delimiters = rf"{separator}\r\n"
    padding = "" if separator == " " else " *"
    quoted_field = f'{padding}"({content_pattern})"{padding}(?![^{delimiters}])'
    stray_quote_field = f'[^"{delimiters}]*+"[^{delimiters}]*'
    field_pattern = f"(?s)(?<![^{delimiters}])(?:{quoted_field}|{stray_quote_field})"
    normalized = re.sub(field_pattern.encode(), rewrite_field, data)
    _reject_merged_rows(path, data, merged_row_counts)
    return normalized


def _all_fields_match(data: bytes, separator: str, quoted_pattern: str) -> bool:
    """Return whether each field either matches `quoted_pattern` or has no quotation mark."""
    delimiters = rf"{separator}\r\n"
    field = f'({quoted_pattern}|[^"{delimiters}]*)'
    matches = pc.match_substring_regex(wrap_bytes(data), f"^{field}([{delimiters}]{field})*$")
    return bool(matches[0].as_py())


def _count_merged_rows(data: bytes, field: re.Match[bytes], dialect: Dialect) -> int:
    """Count the continuation lines of a quoted field if they resemble rows, or else return 0."""
    lines = [line for line in field[0].splitlines()[1:] if line]
    if not lines:
        return 0
    separator = dialect.separator.encode()
    separators_per_row = len(dialect.column_names) - 1
    complete_row_count = sum(line.count(separator) == separators_per_row for line in lines[:-1])
    has_separators_of_rows = field[0].count(separator) == len(lines) * separators_per_row
    if 2 * complete_row_count <= len(lines) and not has_separators_of_rows:
        return 0
    # If one row starts with a number or a quotation mark, all rows are expected to.
    row_start_pattern = re.compile(rb'"|\d+' + re.escape(separator))
    row_prefix = data[data.rfind(b"\n", 0, field.start()) + 1 : field.start()]
    if row_start_pattern.match(row_prefix) and not any(map(row_start_pattern.match, lines)):
        return 0
    return len(lines)


def _reject_merged_rows(path: Path, data: bytes, merged_row_counts: dict[int, int]) -> None:
    """Tolerate a few short matches, since multiline text occasionally resembles a row."""
    counts = list(merged_row_counts.values())
    if counts and (max(counts) > 2 or np.mean(counts) >= 0.5):
        offset = max(merged_row_counts, key=merged_row_counts.__getitem__)
        row_number = len(data[: offset + 1].splitlines())
        raise InputError(
            f"{path}, row {row_number}: has a quotation mark that is never closed, or only in a "
            "later row; remove it or double it"
        )
