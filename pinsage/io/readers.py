"""Read CSV, JSON Lines and Parquet files, and directories of them, as a `Table`."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from pinsage.io.cells import convert_objects, is_string_type
from pinsage.io.delimited import FieldCountError, parse_adjacency_lists, parse_rows
from pinsage.io.dialect import Dialect, collapse_spaces, detect_dialect, normalize_quotes
from pinsage.io.files import (
    check_encoding,
    check_expanded_size,
    convert_to_utf8,
    get_expansion_limit,
    list_parts,
    parse_partition_values,
    read_bytes,
)
from pinsage.io.table import ColumnName, Table, get_column_index, match_columns
from pinsage.system.console import InputError
from pinsage.system.storage import wrap_read_errors

# Called with a file's column names and a hint for the error about a missing column.
# Returns the indices of the columns to read.
_SelectColumns = Callable[[list[str], str], list[int]]

_UNIT_SEPARATOR = "\x1f"


def read_table(
    path: Path,
    columns: Sequence[ColumnName],
    all_columns: bool = False,
    names: Sequence[str] = (),
    encoding: str = "",
    *,
    names_flag: str | None = None,
    list_column: str | None = None,
    root: Path | None = None,
) -> Table:
    """Read a file, or all files of a directory.

    Args:
        columns: the required columns, in any letter case. A tuple lists alternative names.
        all_columns: whether to read the other columns too.
        names: the names of all columns, for delimited text without a header.
        encoding: the encoding of a file that is not Unicode.
        names_flag: the command's flag for `names`, if it has one, for error messages.
        list_column: if this is the last of `names`, it takes the rest of each line as a list.
        root: the directory of which `path` is a part. Its Hive partitions become columns.
    """
    check_encoding(encoding)
    if path.is_dir():
        options: dict[str, Any] = {"names_flag": names_flag, "list_column": list_column}
        parts = [
            read_table(part, columns, all_columns, names, encoding, root=path, **options)
            for part in list_parts(path)
        ]
        return _concatenate_tables(path, parts)

    partition_values = parse_partition_values(path, root) if root else {}

    def select_columns(header: list[str], hint: str) -> list[int]:
        available = [*header, *_omit_names(list(partition_values), header)]
        required = {get_column_index(path, available, column, hint) for column in columns}
        return [
            index
            for index, name in enumerate(header)
            if index in required or (all_columns and name.strip())
        ]

    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        table = _parse_parquet(path, data, select_columns)
    else:
        data = convert_to_utf8(path, data, encoding)
        if re.match(rb"\[?\s*{\s*u?[\"']", data):
            table = _parse_json_lines(path, data, columns, select_columns)
        else:
            dialect = detect_dialect(data, columns, names)
            hint = f". A file with no header needs {names_flag}" if names_flag and not names else ""
            column_indices = select_columns(dialect.column_names, hint)
            allow_lists = bool(list_column and match_columns(names[-1:], list_column))
            table = _parse_delimited(path, data, dialect, column_indices, allow_lists)

    cells = table.cells
    for name in _omit_names(list(partition_values), table.column_names):
        cells = cells.append_column(name, pa.repeat(partition_values[name], len(table)))
    return replace(table, cells=cells)


def read_fields(path: Path, names: list[str], separator: str, encoding: str = "") -> Table:
    """Read a file that has no header and no quoting, such as MovieLens's `a::b::c`."""
    check_encoding(encoding)
    data = convert_to_utf8(path, read_bytes(path), encoding)
    # Arrow's separator is a single character.
    data = data.replace(separator.encode(), _UNIT_SEPARATOR.encode())
    dialect = Dialect(_UNIT_SEPARATOR, names, is_quoted=False)
    return parse_rows(path, data, dialect, list(range(len(names))))


def _omit_names(names: list[str], omitted_names: list[str]) -> list[str]:
    return [name for name in names if not match_columns(omitted_names, name)]


def _concatenate_tables(directory: Path, parts: list[Table]) -> Table:
    """Join the parts of `directory`. The rows are numbered consecutively."""
    with wrap_read_errors(directory):
        cells = pa.concat_tables([part.cells for part in parts], promote_options="permissive")
    return replace(Table.from_arrow(cells, str(directory)), separator=parts[0].separator)


def _parse_delimited(
    path: Path, data: bytes, dialect: Dialect, column_indices: list[int], allow_lists: bool
) -> Table:
    normalized = normalize_quotes(path, data, dialect)
    is_multiline = normalized is not data
    if dialect.separator == " ":
        normalized = collapse_spaces(normalized)
    try:
        return parse_rows(path, normalized, dialect, column_indices, is_multiline)
    except FieldCountError as error:
        if not allow_lists or b'"' in data:
            raise
        table = parse_adjacency_lists(path, normalized, dialect)
        if table is None:
            raise InputError(
                f"{error}; name every column. The last one is a list of items only if the lines "
                "vary in length"
            ) from None
        return table


def _parse_parquet(path: Path, data: bytes, select_columns: _SelectColumns) -> Table:
    with wrap_read_errors(path):
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        schema = file.schema_arrow
    has_records = any("struct" in str(data_type) for data_type in schema.types)
    hint = ". A nested field must be saved as a column of its own" if has_records else ""
    names = [schema.names[index] for index in select_columns(schema.names, hint)]

    limit = get_expansion_limit(len(data))
    chunks = _list_column_chunks(file.metadata, names)
    expanded_size = sum(map(_estimate_chunk_size, chunks))
    check_expanded_size(path, expanded_size, limit)

    # The metadata counts a dictionary's strings once, so these columns are measured before they
    # are decoded.
    dictionary_paths = {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    }
    with wrap_read_errors(path):
        file = pyarrow.parquet.ParquetFile(
            pa.BufferReader(data), read_dictionary=dictionary_paths.intersection(names)
        )
        cells = file.read(names)
    for index, column in enumerate(cells.columns):
        if pa.types.is_dictionary(column.type):
            expanded_size += sum(map(_get_decoded_size, column.chunks))
            check_expanded_size(path, expanded_size, limit)
            cells = cells.set_column(index, names[index], column.cast(column.type.value_type))
    return Table.from_arrow(cells, str(path))


def _list_column_chunks(
    metadata: pyarrow.parquet.FileMetaData, names: list[str]
) -> list[pyarrow.parquet.ColumnChunkMetaData]:
    """Return the metadata of the named columns and their nested fields, in all row groups."""
    name_set = set(names)
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    indices = [i for i, path in enumerate(paths) if {path, path.partition(".")[0]} & name_set]
    return [
        metadata.row_group(row_group).column(index)
        for row_group in range(metadata.num_row_groups)
        for index in indices
    ]


def _estimate_chunk_size(chunk: pyarrow.parquet.ColumnChunkMetaData) -> int:
    """The uncompressed size is still run-length encoded, so each value is counted as well."""
    bytes_per_value = 8 if chunk.physical_type in ("INT64", "INT96", "DOUBLE") else 4
    return int(max(chunk.total_uncompressed_size, bytes_per_value * chunk.num_values))


def _get_decoded_size(array: pa.DictionaryArray) -> int:
    if not is_string_type(array.dictionary.type) and array.dictionary.type != pa.binary():
        return 0
    lengths = pc.binary_length(array.dictionary).take(array.indices)
    return int(pc.sum(lengths, min_count=0).as_py())


def _parse_json_lines(
    path: Path, data: bytes, columns: Sequence[ColumnName], select_columns: _SelectColumns
) -> Table:
    decoder = json.JSONDecoder(parse_float=str)  # 1.10 may be an id
    records = {}
    for row_number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line.decode())
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, row {row_number}: is not one JSON object; save the file as JSON Lines, "
                "and not as one array or as Python dictionaries"
            )
        records[row_number] = record

    header = _list_keys(list(records.values()))
    if not all(match_columns(header, column) for column in columns):
        records = {number: _add_nested_fields(record) for number, record in records.items()}
        header = _list_keys(list(records.values()))
    names = [header[index] for index in select_columns(header, "")]
    arrays = [convert_objects([record.get(name) for record in records.values()]) for name in names]
    return Table(str(path), pa.table(arrays, names), np.array(list(records)))


def _list_keys(records: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record))


def _add_nested_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Expose each field of a list of records as a list under the field's own name."""
    nested_fields = {}
    for value in record.values():
        if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
            for key in _list_keys(value):
                nested_fields[key] = [entry.get(key) for entry in value]
    return nested_fields | record
