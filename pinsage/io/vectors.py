"""Read precomputed item embeddings from a file or a DataFrame."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.io.cells import is_list_type, is_string_type
from pinsage.io.files import check_expanded_size, get_expansion_limit
from pinsage.io.readers import read_table
from pinsage.io.table import Table, get_column_index, match_columns
from pinsage.system.console import InputError, format_preview
from pinsage.system.storage import wrap_read_errors

_PANDAS_INDEX_PREFIX = "__index_level"  # of the Parquet column that stores an unnamed index


def read_vectors(source: Path | str | pd.DataFrame, key: str, encoding: str = "") -> pd.DataFrame:
    """Return `(num_items, dimension)` float32 embeddings, indexed by external id.

    Args:
        source: an `.npz` file with the arrays `ids` and `vectors`, or a table or DataFrame with
            ids and either numeric columns or a list column.
        key: the id column. Without such a column, the ids are a DataFrame's index or the first
            column.
    """
    table = _open_vector_table(source, key, encoding)
    names = table.column_names
    if len(names) < 2 or not len(table) or re.fullmatch(r"-?\d*\.\d+(e-?\d+)?", names[-1]):
        raise InputError(
            f"{table.source}: needs a header, and below it a column of ids and columns of numbers"
        )
    key = _find_id_column(table, key)
    table = table.filter_rows((table.get_ids(key) != "").to_numpy(bool))
    ids = table.get_ids(key)
    if ids.empty:
        raise InputError(f"{table.source}: column {key!r} has no ids")
    table.raise_for_invalid_rows(key, ids.duplicated(), "has a vector already")
    blocks = [
        _read_vector_column(table, name)
        for name in names
        if name != key and not name.startswith(_PANDAS_INDEX_PREFIX)
    ]
    return pd.DataFrame(np.hstack(blocks), index=pd.Index(ids))


def _open_vector_table(source: Path | str | pd.DataFrame, key: str, encoding: str) -> Table:
    if isinstance(source, pd.DataFrame):
        return _convert_vector_frame(source, key)
    path = Path(source)
    if path.suffix.lower() == ".npz":
        return _read_npz(path, key)
    if path.suffix.lower() == ".npy":
        raise InputError(
            f"{path}: has no ids; save it with numpy.savez(file, ids=..., vectors=...)"
        )
    return read_table(path, [], all_columns=True, encoding=encoding)


def _convert_vector_frame(frame: pd.DataFrame, key: str) -> Table:
    """Convert `frame`, with its index as the id column if the index holds the ids."""
    names = [str(name) for name in frame.columns]
    if names and len(frame) and not match_columns(names, key):
        first_cell = frame.iloc[0, 0]
        is_default_index = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
        starts_with_ids = isinstance(first_cell, str) or (
            is_default_index and isinstance(first_cell, int | np.integer)
        )
        if not starts_with_ids:
            frame = frame.rename_axis(key).reset_index()
    # Lists of numbers are converted directly, and not through text.
    for name in frame.columns[frame.dtypes.map(pd.api.types.is_object_dtype).to_numpy(bool)]:
        if len(frame) and isinstance(frame[name].iloc[0], list | tuple | np.ndarray):
            frame = frame.copy(deep=False)
            frame[name] = _convert_number_lists(frame[name])
    return Table.from_frame(frame, "the vectors DataFrame")


def _convert_number_lists(cells: pd.Series) -> pd.api.extensions.ExtensionArray:
    try:
        return pd.arrays.ArrowExtensionArray(pa.array(cells))
    except pa.ArrowException as error:
        raise InputError(
            f"the vectors DataFrame, column {cells.name!r}: expected lists of numbers ({error})"
        ) from None


def _read_npz(path: Path, key: str) -> Table:
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        expanded_size = sum(member.file_size for member in archive.infolist())
    check_expanded_size(path, expanded_size, get_expansion_limit(path.stat().st_size))
    with wrap_read_errors(path), np.load(path, allow_pickle=False) as arrays:
        if not {"ids", "vectors"} <= set(arrays):
            raise InputError(
                f"{path}: needs the arrays 'ids' and 'vectors', got {format_preview(arrays)}"
            )
        ids = arrays["ids"]
        vectors = arrays["vectors"]
    if vectors.ndim == 1:
        vectors = vectors[:, None]
    is_matrix = vectors.ndim == 2 and vectors.size > 0 and vectors.dtype.kind in "biuf"
    if not is_matrix or ids.shape != vectors.shape[:1]:
        raise InputError(
            f"{path}: expected 'ids' of shape (n,) and numeric 'vectors' of shape (n, dimension), "
            f"got {ids.shape} and {vectors.shape} of type {vectors.dtype}"
        )
    lists = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), vectors.shape[1])
    return Table.from_arrow(pa.table([ids.tolist(), lists], [key, f"{key} vectors"]), str(path))


def _find_id_column(table: Table, key: str) -> str:
    names = table.column_names
    if table.has_column(key):
        return names[get_column_index(table.source, names, key)]
    # pandas writes a DataFrame's index as the last column of a Parquet file.
    first_type = table.cells.schema.types[0]
    starts_with_values = pa.types.is_floating(first_type) or is_list_type(first_type)
    last_type = table.cells.schema.types[-1]
    ends_with_values = pa.types.is_floating(last_type) or is_list_type(last_type)
    return names[-1] if starts_with_values and not ends_with_values else names[0]


def _read_vector_column(table: Table, name: str) -> np.ndarray:
    """Return `(num_rows, width)` float32 values of a column of numbers, or of lists of numbers."""
    cells = table.get_column(name)
    if is_string_type(cells.type) and re.search(r"[\[|]", str(cells[0])):
        cells = pc.split_pattern_regex(pc.utf8_trim(cells, "[] "), r"[\s,|]+")
    if not is_list_type(cells.type):
        return table.get_numbers(name).astype(np.float32)[:, None]
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    cause = f"does not have {lengths[0]} numbers like the first vector"
    table.raise_for_invalid_rows(name, lengths != lengths[0], cause)
    entries = pa.table({name: pc.list_flatten(cells)})
    entry_table = Table(table.source, entries, table.row_numbers.repeat(lengths))
    values = entry_table.get_numbers(name, required=False)
    return values.astype(np.float32).reshape(len(table), -1)
