"""Write and read a dataset directory: `train_g.bin` and `data.pkl`, as in the DGL example."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pinsage.data.arrays import argsort_by_user_and_time
from pinsage.data.columns import Column
from pinsage.data.histories import Histories, Log
from pinsage.data.protocol import SplitConfig
from pinsage.data.schema import ColumnSchema
from pinsage.system.capacity import require_memory
from pinsage.system.checksums import compute_checksum
from pinsage.system.console import InputError, logger
from pinsage.system.dgl_import import dgl
from pinsage.system.safe_pickle import load_pickle
from pinsage.system.storage import (
    get_committed_paths,
    wrap_content_errors,
    wrap_read_errors,
    write_files_atomically,
)
from pinsage.system.upgrade import FORMAT_VERSION, check_version, upgrade_dataset

GRAPH_FILE = "train_g.bin"
DATA_FILE = "data.pkl"
EDGE_FEATURES = ("event_type", "rating", "timestamp", "weight")

# The layout of a file that `dgl.save_graphs` writes.
GRAPH_HEADER_PADDING = range(32, 4096)
GRAPH_INDEX_BYTES = 32


@dataclass(frozen=True)
class NodeTable:
    """The users or the items, in node order."""

    name: str  # the node type
    ids: pd.Index  # external ids, as text
    columns: list[Column] = field(default_factory=list)
    values: dict[str, np.ndarray] = field(default_factory=dict)  # by column name
    titles: list[str] | None = None

    def get_texts(self) -> dict[str, np.ndarray]:
        """Return the text columns, which a graph cannot hold."""
        names = [column.name for column in self.columns if column.kind == "text"]
        return {name: self.values[name] for name in names}


@dataclass(frozen=True)
class Dataset:
    """The content of a dataset directory."""

    users: NodeTable
    items: NodeTable
    log: Log
    checksum: int  # of the events and the split; a checkpoint stores it


def attach_features(
    g: dgl.DGLGraph, users: NodeTable, items: NodeTable, events: pd.DataFrame
) -> None:
    """Assign the node tables' non-text columns to the nodes of `g`, and `events` to its edges."""
    for nodes in (users, items):
        for column in nodes.columns:
            if column.kind != "text":
                g.nodes[nodes.name].data[column.name] = torch.from_numpy(nodes.values[column.name])
    for name in EDGE_FEATURES:
        if name in events:
            values = torch.tensor(events[name].to_numpy())
            for edge_type in g.etypes:
                g.edges[edge_type].data[name] = values


def build_metadata(
    g: dgl.DGLGraph,
    val_indices: np.ndarray,
    test_indices: np.ndarray,
    users: NodeTable,
    items: NodeTable,
    question: SplitConfig,
    schema: ColumnSchema | None = None,
) -> dict[str, Any]:
    """Return the entries that `data.pkl` has beyond those of the DGL example.

    Args:
        g: The graph of all events, with its edge features.
        val_indices: The edge ids in `g` of the validation events.
        test_indices: The edge ids in `g` of the test events.
        schema: How the log was read, so that updates can be read in the same way.
    """
    edge_type = g[users.name, :, items.name].etypes[0]
    edges = _get_edge_arrays(g, edge_type)
    metadata = {
        "user-ids": users.ids.tolist(),
        "item-ids": items.ids.tolist(),
        "item-titles": items.titles,
        "user-columns": [asdict(column) for column in users.columns],
        "item-columns": [asdict(column) for column in items.columns],
        "question": question.to_state(),
        "schema": None if schema is None else schema.to_state(),
    }
    for key, indices in {"val-events": val_indices, "test-events": test_indices}.items():
        metadata[key] = {"row": indices} | {name: array[indices] for name, array in edges.items()}
    return metadata


def write_dataset(output_directory: Path, train_g: dgl.DGLGraph, dataset: dict[str, Any]) -> None:
    """Replace both files of `output_directory` atomically.

    Args:
        dataset: The DGL example's dict, merged with the result of `build_metadata`.
    """
    edge_type = dataset["user-to-item-type"]
    checksum = _compute_graph_checksum(train_g, edge_type)
    data: dict[str, Any] = dataset | {"format-version": FORMAT_VERSION, "graph-checksum": checksum}
    graph_path = output_directory / GRAPH_FILE
    data_path = output_directory / DATA_FILE
    with write_files_atomically(graph_path, data_path) as (new_graph_path, new_data_path):
        new_data_path.write_bytes(pickle.dumps(data, protocol=4))
        new_graph_path.touch()  # DGL reports an unwritable directory less clearly
        with suppress(dgl.DGLError):  # DGL reports only some failed writes, so check the file
            dgl.save_graphs(str(new_graph_path), train_g)
        if not _is_complete(new_graph_path, train_g.etypes):
            raise InputError(f"{graph_path}: could not be written; check the free disk space")
        with new_graph_path.open("rb+") as file:  # DGL leaves the padding uninitialized
            file.seek(GRAPH_HEADER_PADDING.start)
            file.write(bytes(len(GRAPH_HEADER_PADDING)))

    user_count, item_count = data["test-matrix"].shape
    held_out_count = len(data["val-events"]["row"]) + len(data["test-events"]["row"])
    event_count = train_g.num_edges(edge_type) + held_out_count
    features = [f"{column['name']} ({column['kind']})" for column in data["item-columns"]]
    logger.info(f"{user_count:,} users, {item_count:,} items, {event_count:,} events")
    logger.info(f"item features: {', '.join(features) or 'none'}")
    logger.info(f"wrote {graph_path} and {data_path}")


def load_example_dataset(directory: Path) -> dict[str, Any]:
    """Return the DGL example's `dataset`: the content of `data.pkl`, and the key "train-graph".

    Args:
        directory: Written by `write_dataset` or by the DGL example. Its `data.pkl` will do too.
    """
    if directory.name == DATA_FILE:
        directory = directory.parent
    graph_path, data_path = get_committed_paths(directory / GRAPH_FILE, directory / DATA_FILE)
    if not data_path.exists():
        raise InputError(
            f"{directory}: has no {DATA_FILE}; "
            "create it with process_movielens1m.py or process_interactions.py"
        )
    graph_bytes = graph_path.stat().st_size
    require_memory(1.5 * graph_bytes, f"loading {graph_path}", "the graph must fit one machine")

    data = load_pickle(data_path)
    with wrap_content_errors(data_path):
        check_version(data_path, data.get("format-version", 0))
        edge_types = [data["user-to-item-type"], data["item-to-user-type"]]
    with wrap_read_errors(graph_path):
        if not _is_complete(graph_path, edge_types):  # DGL's reader could crash the process
            raise InputError(
                f"{graph_path}: cannot be read; truncated file or mismatched edge types "
                f"(expected {edge_types}); rerun preprocessing"
            )
        (g,), _ = dgl.load_graphs(str(graph_path))

    with wrap_content_errors(data_path):
        data = upgrade_dataset(data)
        has_same_edges = data["graph-checksum"] in (None, _compute_graph_checksum(g, edge_types[0]))
        node_counts = (g.num_nodes(data["user-type"]), g.num_nodes(data["item-type"]))
    if not has_same_edges or data["test-matrix"].shape != node_counts:
        raise InputError(
            f"{directory}: {GRAPH_FILE} and {DATA_FILE} are from different data; "
            "rerun preprocessing"
        )
    return data | {"train-graph": g}


def load_dataset(directory: Path) -> Dataset:
    """Read the node tables and the log of a directory that `load_example_dataset` accepts."""
    data = load_example_dataset(directory)
    g = data["train-graph"]
    with wrap_content_errors(directory):
        users = _build_node_table(g, data, "user")
        items = _build_node_table(g, data, "item")
        log = build_log(g, data)
    return Dataset(users, items, log, _compute_log_checksum(log, bool(data["question"])))


def build_log(g: dgl.DGLGraph, data: dict[str, Any]) -> Log:
    """Join the edges of the training graph `g` and the held-out events of a `data.pkl` dict.

    `data` may come from `write_dataset` or from the DGL example.
    """
    data = upgrade_dataset(data)
    train_events = _get_edge_arrays(g, data["user-to-item-type"])
    parts = [train_events, data["val-events"], data["test-events"]]

    def concatenate_column(name: str) -> np.ndarray:
        unknown = np.float32(np.nan)
        return np.concatenate(
            [p.get(name, np.broadcast_to(unknown, len(p["user"]))) for p in parts]
        )

    # Sort by user, then by part, then by time.
    num_users, num_items = data["test-matrix"].shape
    group_ids = [len(parts) * part["user"].astype(np.int64) + i for i, part in enumerate(parts)]
    times = concatenate_column(data["timestamp-edge-column"])
    order = argsort_by_user_and_time(np.concatenate(group_ids), times)
    num_train, num_val, num_test = (np.bincount(p["user"], minlength=num_users) for p in parts)
    weighted = "weight" in train_events
    histories = Histories.from_lengths(
        num_train + num_val + num_test,
        items=concatenate_column("item").astype(np.int32)[order],
        times=times.astype(np.float64)[order],
        ratings=concatenate_column("weight" if weighted else "rating").astype(np.float32)[order],
    )
    if data["event-types"]:
        types = concatenate_column("event_type")[order]
        is_target_type = np.isin(data["event-types"], data["target-events"])
        histories = replace(histories, types=types, is_target=is_target_type[types])
    if events := data["negative-events"]:
        negatives = Histories.from_events(
            num_users, events["user"], events["item"], events["timestamp"]
        )
        histories = replace(histories, negatives=negatives)
    return Log(histories, num_val, num_test, num_items, weighted).with_metadata(data)


def _get_edge_arrays(g: dgl.DGLGraph, edge_type: str) -> dict[str, np.ndarray]:
    """Return the features of the user-to-item edges, and their `user` and `item` indices."""
    users, items = g.edges(etype=edge_type)
    tensors = dict(g.edges[edge_type].data) | {"user": users, "item": items}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _build_node_table(g: dgl.DGLGraph, data: dict[str, Any], role: str) -> NodeTable:
    """Collect the ids and features of `role`, which is "user" or "item"."""
    node_type = data[f"{role}-type"]
    tensors = g.nodes[node_type].data
    values = {name: tensor.numpy() for name, tensor in tensors.items() if name != dgl.NID}
    values |= {name: np.asarray(cells, object) for name, cells in data[f"{role}-texts"].items()}
    columns = {column["name"]: Column(**column) for column in data[f"{role}-columns"]}
    for name in sorted(values.keys() - columns.keys()):
        columns[name] = _infer_column(name, values[name])
    ids = pd.Index(data[f"{role}-ids"]).astype(str)
    return NodeTable(node_type, ids, list(columns.values()), values, data[f"{role}-titles"])


def _infer_column(name: str, values: np.ndarray) -> Column:
    """Describe a feature that `data.pkl` does not list, such as one of the DGL example's."""
    if values.dtype == object:
        return Column(name, "text")
    return Column(name, "number" if values.ndim == 1 else "vectors")


def _is_complete(graph_path: Path, edge_types: Sequence[str]) -> bool:
    """A complete graph file ends with the length-prefixed edge type names and then an index."""
    names = [len(name).to_bytes(8, "little") + name for name in map(str.encode, edge_types)]
    with graph_path.open("rb") as file:
        file.seek(max(0, graph_path.stat().st_size - 1000))
        tail = file.read()[:-GRAPH_INDEX_BYTES]
    return tail.endswith((b"".join(names), b"".join(reversed(names))))


def _compute_graph_checksum(g: dgl.DGLGraph, edge_type: str) -> int:
    users, items = g.edges(etype=edge_type)
    return compute_checksum(users.numpy(), items.numpy())


def _compute_log_checksum(log: Log, include_split: bool) -> int:
    """Compute `Dataset.checksum`. Checkpoints store it, so its value must not change.

    Args:
        include_split: False for a dataset that stores no split, since its events determine it.
    """
    histories = log.histories
    arrays = [histories.ends, histories.items, histories.times, histories.ratings]
    if include_split:
        split_parameters = [log.question.max_time_gap, *(log.question.split_timestamps or ())]
        arrays += [log.num_val, log.num_test, np.array(split_parameters)]
    if histories.types is not None and histories.is_target is not None:
        arrays += [histories.types, histories.is_target]
    return compute_checksum(*arrays)
