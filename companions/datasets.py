"""Read the companions' datasets into DGL graphs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from builder import PandasGraphBuilder
from pinsage.data.dataset import load_dataset
from pinsage.io.readers import read_fields
from pinsage.system.console import InputError, format_preview
from pinsage.system.dgl_import import dgl
from pinsage.system.safe_pickle import load_pickle
from pinsage.system.storage import wrap_content_errors

DEFAULT_ENCODING = "latin-1"  # of the metapath2vec authors' files
PLANETOID_VALIDATION_SIZE = 500


@dataclass(frozen=True)
class HeterogeneousGraph:
    """A graph with several node types, and every relation in both directions."""

    g: dgl.DGLGraph
    nodes: dict[str, pd.DataFrame]  # by type, in index order: `id`, `name` and optionally `label`
    default_metapath: str
    item_type: str | None = None  # set for a PinSAGE dataset


def _build_graph(nodes: dict[str, pd.DataFrame], relations: list[pd.DataFrame]) -> dgl.DGLGraph:
    """Build the graph of `relations`, each of which has two id columns named after node types."""
    builder = PandasGraphBuilder()
    for node_type, table in nodes.items():
        builder.add_entities(table.rename(columns={"id": node_type}), node_type, node_type)
    for table in relations:
        for source, destination in (table.columns, table.columns[::-1]):
            builder.add_binary_relations(table, source, destination, f"{source}_{destination}")
    return builder.build()


def read_bibliography(directory: Path, encoding: str = DEFAULT_ENCODING) -> HeterogeneousGraph:
    """Read authors, papers, venues and any terms, in the metapath2vec or DBLP four-area format."""

    def read_columns(file_name: str, *column_names: str) -> pd.DataFrame:
        table = read_fields(directory / file_name, list(column_names), "\t", encoding)
        return pd.DataFrame(
            {name: table.get_text(name).str.replace("\0", "") for name in column_names}
        )

    node_types = ["author", "conf"]
    if (directory / "paper_term.txt").exists():
        node_types.append("term")
    relations = [read_columns(f"paper_{name}.txt", "paper", name) for name in node_types]
    paper_ids = pd.concat(table["paper"] for table in relations).unique()
    nodes = {"paper": pd.DataFrame({"id": paper_ids, "name": paper_ids})}
    for node_type in node_types:
        if (directory / f"id_{node_type}.txt").exists():
            table = read_columns(f"id_{node_type}.txt", "id", "name")
            nodes[node_type] = table.assign(name=table["name"].str[1:])  # drop the type's letter
        else:
            nodes[node_type] = read_columns(f"{node_type}.txt", "id", "name")
    if (directory / "author_label.txt").exists():
        labels = read_columns("author_label.txt", "id", "label", "name").drop_duplicates("id")
        nodes["author"] = nodes["author"].merge(labels[["id", "label"]], how="left")
    try:
        return HeterogeneousGraph(_build_graph(nodes, relations), nodes, "APCPA")
    except InputError as error:  # the builder names the table, which is named after its file
        raise InputError(f"{directory}: {error}") from None


def read_interaction_graph(dataset_directory: Path) -> HeterogeneousGraph:
    """Read the training interactions of a PinSAGE dataset as a bipartite graph."""
    dataset = load_dataset(dataset_directory)
    users = dataset.users
    items = dataset.items
    nodes = {
        table.name: pd.DataFrame({"id": table.ids, "name": table.titles or table.ids})
        for table in (users, items)
    }
    histories = dataset.log.train
    event_indices, user_indices = histories.get_positions()
    interactions = pd.DataFrame(
        {
            users.name: pd.Categorical.from_codes(user_indices, users.ids),
            items.name: pd.Categorical.from_codes(histories.items[event_indices], items.ids),
        }
    )
    metapath = f"{items.name}-{users.name}-{items.name}"
    return HeterogeneousGraph(_build_graph(nodes, [interactions]), nodes, metapath, items.name)


def read_heterogeneous_graph(directory: Path, encoding: str) -> HeterogeneousGraph:
    """Read a bibliography or a PinSAGE dataset, whichever `directory` holds."""
    if (directory / "paper_author.txt").exists():
        return read_bibliography(directory, encoding)
    if (directory / "data.pkl").exists():
        return read_interaction_graph(directory)
    raise InputError(f"{directory}: has neither paper_author.txt nor a dataset's data.pkl")


@dataclass(frozen=True)
class LabeledGraph:
    """A graph for node classification, with a split of its nodes."""

    g: dgl.DGLGraph  # undirected, with no self-loops
    features: scipy.sparse.csr_matrix  # (nodes, features)
    labels: np.ndarray  # (nodes,)
    train_nodes: np.ndarray
    val_nodes: np.ndarray
    test_nodes: np.ndarray


def _build_undirected_graph(num_nodes: int, edges: list[tuple[int, int]]) -> dgl.DGLGraph:
    directed_edges = {edge for u, v in edges if u != v for edge in ((u, v), (v, u))}
    sources, destinations = np.array(sorted(directed_edges)).T
    return dgl.graph((sources, destinations), num_nodes=num_nodes)


def _find_planetoid_graph_file(path: Path) -> Path:
    if path.is_dir():
        graph_paths = sorted(path.glob("ind.*.graph"))
    else:
        graph_paths = sorted(path.parent.glob(f"{path.name}.graph"))
    if not graph_paths:
        raise InputError(f"{path}: has no Planetoid files, such as ind.cora.graph")
    if len(graph_paths) > 1:
        names = format_preview(graph_path.stem for graph_path in graph_paths)
        example = graph_paths[0].with_suffix("")
        raise InputError(f"{path}: holds several datasets ({names}); name one, as in {example}")
    return graph_paths[0]


def read_planetoid(path: Path) -> LabeledGraph:
    """Read a dataset in the Planetoid format, such as Cora, with its standard split.

    Args:
        path: A directory with one dataset, or a prefix such as `DIRECTORY/ind.cora`.
    """
    graph_path = _find_planetoid_graph_file(path)
    parts = {
        name: load_pickle(graph_path.with_suffix(f".{name}"))
        for name in ("y", "allx", "ally", "tx", "ty", "graph")
    }
    test_table = read_fields(graph_path.with_suffix(".test.index"), ["node"], "\t", "latin-1")
    test_nodes = np.array(test_table.get_numbers("node"))
    with wrap_content_errors(graph_path.parent):
        num_nodes = len(parts["graph"])
        num_train_nodes = len(parts["y"])
        num_non_test_nodes = len(parts["ally"])
        # The test nodes' rows come last, in the order of test.index. Some nodes may have no row.
        row_nodes = np.append(np.arange(num_non_test_nodes), test_nodes)
        row_count = len(row_nodes)
        rows_to_nodes = scipy.sparse.csr_matrix(
            (np.ones(row_count), (row_nodes, np.arange(row_count))), (num_nodes, row_count)
        )
        features = rows_to_nodes @ scipy.sparse.vstack([parts["allx"], parts["tx"]])
        one_hot_labels = rows_to_nodes @ np.vstack([parts["ally"], parts["ty"]])
        edges = [(u, v) for u, neighbors in parts["graph"].items() for v in neighbors]
        g = _build_undirected_graph(num_nodes, edges)
    val_end = min(num_train_nodes + PLANETOID_VALIDATION_SIZE, num_non_test_nodes)
    return LabeledGraph(
        g,
        features.tocsr(),
        labels=one_hot_labels.argmax(1),
        train_nodes=np.arange(num_train_nodes),
        val_nodes=np.arange(num_train_nodes, val_end),
        test_nodes=test_nodes,
    )


def load_karate_club() -> LabeledGraph:
    """Load Zachary's 34 club members, with one-hot features and only the two leaders labeled."""
    import networkx

    club = networkx.karate_club_graph()
    labels = np.array([club.nodes[member]["club"] == "Officer" for member in club], np.int64)
    return LabeledGraph(
        _build_undirected_graph(len(club), list(club.edges)),
        features=scipy.sparse.identity(len(club), format="csr"),
        labels=labels,
        train_nodes=np.array([0, 33]),
        val_nodes=np.arange(0),
        test_nodes=np.arange(1, 33),
    )
