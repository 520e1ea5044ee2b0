"""Build a DGL heterograph from pandas tables: one table for each node type and each edge type."""

import numpy as np
import pandas as pd
import torch

from pinsage.system.console import InputError, format_preview
from pinsage.system.dgl_import import dgl


class PandasGraphBuilder:
    """Node `i` is row `i` of its entity table, and edge `j` is row `j` of its relation table.

    >>> builder = PandasGraphBuilder()
    >>> builder.add_entities(pd.DataFrame({"user_id": ["ann", "bo"]}), "user_id", "user")
    >>> builder.add_entities(pd.DataFrame({"game_id": [7, 3]}), "game_id", "game")
    >>> plays = pd.DataFrame({"user_id": ["bo", "ann"], "game_id": [7, 3]})
    >>> builder.add_binary_relations(plays, "user_id", "game_id", "plays")
    >>> builder.build().edges(etype="plays")
    (tensor([1, 0]), tensor([0, 1]))
    """

    def __init__(self) -> None:
        # A relation's columns are matched to node types by the names of the primary keys.
        self.node_type_per_key: dict[str, str] = {}
        self.ids_per_type: dict[str, pd.Index] = {}  # external ids, in node order
        self.num_nodes_per_type: dict[str, int] = {}
        self.edges_per_relation: dict[tuple[str, str, str], tuple[np.ndarray, np.ndarray]] = {}

    def add_entities(self, entity_table: pd.DataFrame, primary_key: str, name: str) -> None:
        """Add the node type `name`, with one node for each id in the column `primary_key`."""
        ids = pd.Index(_get_column(entity_table, primary_key, name))
        if isinstance(ids, pd.CategoricalIndex):
            ids = pd.Index(np.asarray(ids))
        location = f"table {name!r}, column {primary_key!r}"
        if ids.hasnans:
            raise InputError(f"{location}: a key is missing")
        if not ids.is_unique:
            duplicates = format_preview(ids[ids.duplicated()].unique())
            raise InputError(f"{location}: duplicated keys {duplicates}")
        node_type = self.node_type_per_key.setdefault(primary_key, name)
        if node_type != name:
            raise InputError(f"table {name!r}: {primary_key!r} is the key of {node_type!r} too")
        self.ids_per_type[name] = ids
        self.num_nodes_per_type[name] = len(ids)

    def add_binary_relations(
        self, relation_table: pd.DataFrame, source_key: str, destination_key: str, name: str
    ) -> None:
        """Add the edge type `name`, with one edge for each row of `relation_table`.

        `source_key` and `destination_key` are columns that are named like two primary keys.
        """
        src = self._find_nodes(relation_table, source_key, name)
        dst = self._find_nodes(relation_table, destination_key, name)
        src_type = self.node_type_per_key[source_key]
        dst_type = self.node_type_per_key[destination_key]
        self.edges_per_relation[src_type, name, dst_type] = (src, dst)

    def build(self) -> dgl.DGLGraph:
        edges = {
            relation: (torch.from_numpy(src), torch.from_numpy(dst))
            for relation, (src, dst) in self.edges_per_relation.items()
        }
        return dgl.heterograph(edges, self.num_nodes_per_type)

    def _find_nodes(self, table: pd.DataFrame, key: str, table_name: str) -> np.ndarray:
        """Return the node index of each id in the column `key`."""
        location = f"table {table_name!r}, column {key!r}"
        if key not in self.node_type_per_key:
            raise InputError(f"{location}: no entity table has this key; call add_entities first")
        node_type = self.node_type_per_key[key]
        column = _get_column(table, key, table_name)
        ids = column.astype("category").array  # so that each distinct id is looked up once
        node_per_category = self.ids_per_type[node_type].get_indexer(ids.categories)
        nodes = np.append(node_per_category, -1)[ids.codes]  # a missing id has the code -1
        if (nodes < 0).any():
            unknown_ids = format_preview(column[nodes < 0].unique())
            raise InputError(f"{location}: {unknown_ids} not found in table {node_type!r}")
        return nodes.astype(np.int64, copy=False)


def _get_column(table: pd.DataFrame, key: str, table_name: str) -> pd.Series:
    if key not in table:
        columns = format_preview(table.columns, 40)
        raise InputError(f"table {table_name!r}: has no column {key!r}; its columns are {columns}")
    return table[key]
