"""Read the id lists and catalogs of recommend.py, with the run's column names and encoding."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pinsage.data.columns import Column
from pinsage.data.histories import Log
from pinsage.data.movielens import LEGACY_ENCODING, MOVIE_FIELDS
from pinsage.data.update_tables import get_column_names
from pinsage.io.readers import read_fields, read_table
from pinsage.io.table import Table, get_column_index
from pinsage.io.vectors import read_vectors
from pinsage.system.console import InputError

MOVIELENS_FEATURES = [("year", "category"), ("genre", "tags"), ("title", "text")]


def has_movielens_features(columns: Sequence[Column]) -> bool:
    """Return whether process_movielens1m.py made `columns`. No other script puts a text last."""
    return [(column.name, column.kind) for column in columns] == MOVIELENS_FEATURES


def get_id_names(log: Log, role: str) -> tuple[str, ...]:
    """Return the accepted names of the id column of the "user" or the "item", by priority."""
    names = get_column_names(log, role)
    if role == "item" and log.schema and log.schema.item_key:
        return (*names, log.schema.item_key)
    return names


def get_catalog_id_names(log: Log, columns: Sequence[Column]) -> tuple[str, ...]:
    """Return the accepted names of a catalog's id column. That of the training catalog is first."""
    names = get_column_names(log, "item")
    if log.schema and log.schema.item_key:
        return (log.schema.item_key, *names)
    return (*names, MOVIE_FIELDS[0]) if has_movielens_features(columns) else names


def find_id_column(table: Table, accepted_names: tuple[str, ...]) -> str:
    """Return the first of `accepted_names` that `table` has, or raise `InputError`."""
    return table.column_names[get_column_index(table.source, table.column_names, accepted_names)]


def get_encoding(log: Log, encoding: str) -> str:
    """Return `encoding`, or else that of the training log."""
    return encoding or (log.schema.encoding if log.schema else "")


def read_id_file(path: Path, log: Log, roles: Sequence[str], encoding: str) -> Table:
    """Read a table that must have an id column for each of `roles`."""
    required_columns = [get_id_names(log, role) for role in roles]
    return read_table(
        path, required_columns, all_columns=True, encoding=get_encoding(log, encoding)
    )


def read_catalog_file(path: Path, log: Log, columns: Sequence[Column], encoding: str) -> Table:
    """Read a table of items that has a header, or else the layout of the training catalog."""
    encoding = get_encoding(log, encoding)
    if has_movielens_features(columns) and path.suffix.lower() == ".dat":
        return read_fields(path, MOVIE_FIELDS, "::", encoding or LEGACY_ENCODING)
    required_columns = [get_catalog_id_names(log, columns)]
    try:
        return read_table(path, required_columns, all_columns=True, encoding=encoding)
    except InputError:
        if not log.schema or not log.schema.item_names:
            raise
    return read_table(path, required_columns, True, log.schema.item_names, encoding)


def read_vector_file(path: Path, log: Log, encoding: str) -> pd.DataFrame:
    """Read item vectors whose ids are in the training catalog's id column, or in the first."""
    return read_vectors(path, get_catalog_id_names(log, ())[0], get_encoding(log, encoding))
