"""Split events by time, and turn the parts into a training graph and two sparse matrices."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from pinsage.data.arrays import argsort_by_user_and_time

if TYPE_CHECKING:
    import dask.dataframe

    from pinsage.system.dgl_import import dgl

MASK_COLUMNS = ("train_mask", "val_mask", "test_mask")


def train_test_split_by_time(
    df: "pd.DataFrame | dask.dataframe.DataFrame", timestamp: str, user: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row positions of the training, validation and test events.

    This is leave-one-out: a user's last event is for the test and the one before it for
    validation, provided that one remains for training. Among equal times, the later row is the
    later event.

    Args:
        df: One row for each event. Its index is ignored.
        timestamp: The name of the time column.
        user: The name of the user column.
    """
    events = df[[user, timestamp]].rename(columns={user: "user", timestamp: "time"})
    if isinstance(events, pd.DataFrame):
        masks = add_split_masks(events.assign(row=np.arange(len(events))))
    else:
        masks = _compute_dask_split_masks(events)
    train_indices, val_indices, test_indices = (
        np.flatnonzero(masks[name]) for name in MASK_COLUMNS
    )
    return train_indices, val_indices, test_indices


def add_split_masks(events: pd.DataFrame) -> pd.DataFrame:
    """Add `MASK_COLUMNS` to `events`, which has `user`, `time` and `row` of complete histories."""
    if not events["row"].is_monotonic_increasing:
        events = events.sort_values("row")
    users, _ = pd.factorize(events["user"])
    order = _argsort_events(users, events["time"].to_numpy())
    event_counts = np.bincount(users)
    last_indices = event_counts.cumsum() - 1  # of each user's last event in `order`

    test_mask = np.zeros(len(events), bool)
    test_mask[order[last_indices[event_counts > 1]]] = True
    val_mask = np.zeros(len(events), bool)
    val_mask[order[last_indices[event_counts > 2] - 1]] = True
    train_mask = ~(val_mask | test_mask)
    return events.assign(train_mask=train_mask, val_mask=val_mask, test_mask=test_mask)


def _argsort_events(users: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Order events by user and time. The scripts pass sorted events, which need no sort."""
    is_same_user = users[1:] == users[:-1]
    is_in_order = np.where(is_same_user, times[1:] >= times[:-1], users[1:] > users[:-1])
    if is_in_order.all():
        return np.arange(len(users))
    return argsort_by_user_and_time(users, times)


def _compute_dask_split_masks(events: "dask.dataframe.DataFrame") -> pd.DataFrame:
    """Number the rows, move each user's rows to one partition, and split the partitions."""
    events = events.map_partitions(pd.DataFrame.reset_index, drop=True).assign(row=1)
    offsets = np.cumsum([0, *events.map_partitions(len).compute()])
    events = events.map_partitions(_number_rows, offsets, meta=events)
    masks = events.shuffle("user").map_partitions(add_split_masks)
    return masks[["row", *MASK_COLUMNS]].compute().sort_values("row")


def _number_rows(
    partition: pd.DataFrame, offsets: np.ndarray, partition_info: dict[str, int] | None = None
) -> pd.DataFrame:
    offset = offsets[partition_info["number"]] if partition_info else 0
    return partition.assign(row=offset + np.arange(len(partition)))


def build_train_graph(
    g: "dgl.DGLGraph", train_indices: np.ndarray, utype: str, itype: str, etype: str, etype_rev: str
) -> "dgl.DGLGraph":
    """Keep the training edges in both directions, and every node with its id and features.

    Args:
        train_indices: Edge ids, which are the same for `etype` and `etype_rev`.
        utype: The user node type.
        itype: The item node type.
        etype: The edge type from users to items.
        etype_rev: The edge type from items to users.
    """
    edge_ids = torch.as_tensor(train_indices, dtype=g.idtype)
    edges = {(utype, etype, itype): edge_ids, (itype, etype_rev, utype): edge_ids}
    return g.edge_subgraph(edges, relabel_nodes=False)


def build_val_test_matrix(
    g: "dgl.DGLGraph",
    val_indices: np.ndarray,
    test_indices: np.ndarray,
    utype: str,
    itype: str,
    etype: str,
) -> tuple[scipy.sparse.coo_matrix, scipy.sparse.coo_matrix]:
    """Return two `(users, items)` matrices with a one for each validation pair and test pair.

    `val_indices` and `test_indices` are ids of `etype` edges in `g`.
    """
    users, items = g.edges(etype=etype)
    shape = (g.num_nodes(utype), g.num_nodes(itype))

    def build_matrix(edge_ids: np.ndarray) -> scipy.sparse.coo_matrix:
        values = np.ones(len(edge_ids), bool)  # booleans, so that a repeated pair sums to one
        coordinates = (users.numpy()[edge_ids], items.numpy()[edge_ids])
        return scipy.sparse.csr_matrix((values, coordinates), shape).astype(np.int64).tocoo()

    return build_matrix(val_indices), build_matrix(test_indices)
