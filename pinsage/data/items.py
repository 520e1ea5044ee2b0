"""The item table of a dataset: attributes from the log or an items table, and embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pinsage.data.columns import Column, split_labels
from pinsage.data.dataset import NodeTable
from pinsage.data.interactions import (
    ItemAttributes,
    TableSource,
    describe_source,
    extract_item_attributes,
    open_table,
)
from pinsage.data.item_decoding import get_frame_name
from pinsage.data.schema import ColumnSchema
from pinsage.io.parsing import find_ids
from pinsage.io.table import Table
from pinsage.io.vectors import read_vectors
from pinsage.system.console import InputError, format_preview, logger


def read_items(
    source: TableSource, schema: ColumnSchema, category: Sequence[str], separator: str
) -> tuple[pd.Index, ItemAttributes]:
    """Read an items table, in which an item may have several rows.

    Args:
        schema: `item` is the id column, and `names` are those of a table without a header.
        category: the columns whose labels are collected from all rows of an item.
        separator: between the labels of one cell.

    Returns:
        The distinct item ids in file order, and their attributes.
    """
    columns = [schema.item, *schema.labels, *schema.numbers]
    table = open_table(source, columns, schema, role="items")
    return _parse_item_rows(table, schema, dict.fromkeys(category, separator))


def _parse_item_rows(
    table: Table, schema: ColumnSchema, label_separators: dict[str, str]
) -> tuple[pd.Index, ItemAttributes]:
    """`label_separators` has an entry for each column whose rows are merged into one label set."""
    table = table.filter_rows((table.get_ids(schema.item) != "").to_numpy(bool))
    attributes = extract_item_attributes(table, schema, table.row_numbers)
    for name, separator in label_separators.items():
        attribute = attributes[name]
        if attribute["item"].duplicated().any():
            labels = ["|".join(split_labels(cell, separator)) for cell in attribute["value"]]
            groups = attribute.assign(value=labels).groupby("item", as_index=False)
            attributes[name] = groups["value"].agg("|".join)
    return pd.Index(table.get_ids(schema.item).unique()), attributes


def extract_catalog(table: Table, key: str, columns: Sequence[Column]) -> pd.DataFrame:
    """Return one row of cells for each item of `table`, merged as during preprocessing.

    The result is indexed by the ids in the column `key`. It has a float column for each numeric
    feature in `columns`, and a text column for each other one except the vectors.
    """
    columns = [column for column in columns if column.kind != "vectors"]
    numbers = tuple(column.name for column in columns if column.kind == "number")
    labels = tuple(column.name for column in columns if column.kind != "number")
    separators = {column.name: column.separator for column in columns if column.kind == "tags"}
    schema = ColumnSchema(user="", item=key, labels=labels, numbers=numbers)
    ids, attributes = _parse_item_rows(table, schema, separators)
    cells = {name: _select_cells(attributes, name, ids, name in numbers) for name in attributes}
    return pd.DataFrame(cells, index=ids)


def merge_item_attributes(logs: list[ItemAttributes], row_order: bool) -> ItemAttributes:
    """Concatenate the attributes of `logs`, each in time order or, with `row_order`, as it is."""
    sort_keys = [] if row_order else ["first", "value", "item"]
    merged = {}
    for name in logs[0]:
        attribute = pd.concat(log[name].sort_values(sort_keys) for log in logs if name in log)
        merged[name] = attribute.drop_duplicates(["item", "value"])
    return merged


def report_missing_items(ids: pd.Index, listed_ids: pd.Index, source: TableSource) -> None:
    """Log how many of the log's `ids` are not listed in `source`, and raise if none is listed."""
    source_name = describe_source(source, "items")
    missing_count = (listed_ids.get_indexer(ids) < 0).sum()
    if missing_count == len(ids):
        raise InputError(
            f"{source_name}: has none of the log's items ({format_preview(ids, 3)}); "
            f"its ids are {format_preview(listed_ids, 3)}"
        )
    if missing_count:
        logger.info(f"{missing_count:,} items are not in {source_name}; they keep their events")


def build_items(
    ids: pd.Index,
    attributes: ItemAttributes,
    text: Sequence[str],
    numeric: Sequence[str],
    separator: str,
) -> NodeTable:
    """Encode the attributes of the items `ids`. A column in neither list holds labels."""
    columns = []
    values = {}
    for name in attributes:
        cells = _select_cells(attributes, name, ids, name in numeric)
        if name in numeric:
            column = Column(name, "number")
        elif name in text:
            column = Column(name, "text")
        else:
            column = Column.from_labels(name, cells, separator)
        columns.append(column)
        values[name] = column.to_array(cells)
    titles = values[text[0]].tolist() if text else None
    return NodeTable("item", ids, columns, values, titles)


def _select_cells(
    attributes: ItemAttributes, name: str, ids: pd.Index, is_numeric: bool
) -> pd.Series:
    """Return each item's first value of the attribute `name`, and report conflicting values."""
    attribute = attributes[name]
    is_conflict = attribute["item"].duplicated()
    if is_conflict.any():
        conflicting_ids = attribute["item"][is_conflict].unique()
        logger.warning(
            f"{len(conflicting_ids):,} items have conflicting values of {name!r} "
            f"({format_preview(conflicting_ids, 3)}); the first value is used"
        )
    cells = attribute[~is_conflict].set_index("item")["value"].reindex(ids)
    return cells.astype(np.float64) if is_numeric else cells.fillna("").astype(str)


def list_vector_sources(vectors: TableSource | Sequence[TableSource] | None) -> list[TableSource]:
    """Convert no source, one source or several to a list."""
    if vectors is None:
        return []
    if isinstance(vectors, Path | str | pd.DataFrame):
        return [vectors]
    return list(vectors)


def get_vector_feature_names(count: int) -> list[str]:
    """Return the names of `count` vector features: `vectors`, `vectors_2`, and so on."""
    return ["vectors" if index == 0 else f"vectors_{index + 1}" for index in range(count)]


def add_vectors(
    items: NodeTable, sources: TableSource | Sequence[TableSource] | None, key: str, encoding: str
) -> NodeTable:
    """Add one feature for each source of embeddings. An item without an embedding gets NaN."""
    sources = list_vector_sources(sources)
    columns = list(items.columns)
    values = dict(items.values)
    for name, source in zip(get_vector_feature_names(len(sources)), sources, strict=True):
        vectors = read_vectors(source, key, encoding)
        item_indices = find_ids(items.ids, vectors.index)
        is_known = item_indices >= 0
        listed_ids = items.ids[np.unique(item_indices[is_known])].append(vectors.index[~is_known])
        report_missing_items(items.ids, listed_ids, describe_source(source, "vectors"))
        values[name] = np.full((len(items.ids), vectors.shape[1]), np.nan, np.float32)
        values[name][item_indices[is_known]] = vectors.to_numpy()[is_known]
        columns.append(Column(name, "vectors"))
    return replace(items, columns=columns, values=values)


def build_item_frame(items: NodeTable) -> pd.DataFrame:
    """Return `item_id`, any `title`, and the readable features, with one row for each item.

    A category is its label, tags are joined by `|`, and vectors are omitted. A feature that is
    named `item_id`, or `title` without being the title, gets the suffix `_feature`.
    """
    cells = {"item_id": items.ids}
    if items.titles is not None:
        cells["title"] = pd.array(items.titles, dtype="str")
    for column in items.columns:
        name = get_frame_name(column, items.columns)
        if column.kind != "vectors" and name != "title":
            cells[name] = column.to_cells(items.values[column.name])
    return pd.DataFrame(cells)
