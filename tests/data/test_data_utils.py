"""The DGL example's preprocessing calls: the graph builder, the time split and the matrices."""

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builder import PandasGraphBuilder
from data_utils import build_train_graph, build_val_test_matrix, train_test_split_by_time
from pinsage.system.console import InputError

USER_TIME_ROWS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=30)


def compute_reference_split(rows):
    train, val, test = [], [], []
    for user in {user for user, _ in rows}:
        indices = [index for index, row in enumerate(rows) if row[0] == user]
        indices.sort(key=lambda index: rows[index][1])
        for part in (test, val):
            if len(indices) > 1:
                part.append(indices.pop())
        train += indices
    return [sorted(part) for part in (train, val, test)]


def split_frame(frame):
    return [part.tolist() for part in train_test_split_by_time(frame, "time", "user")]


def build_graph(user_ids, item_ids, pairs):
    events = pd.DataFrame(pairs, columns=["u", "i"])
    builder = PandasGraphBuilder()
    builder.add_entities(pd.DataFrame({"u": user_ids}), "u", "user")
    builder.add_entities(pd.DataFrame({"i": item_ids}), "i", "item")
    builder.add_binary_relations(events, "u", "i", "met")
    builder.add_binary_relations(events, "i", "u", "met-by")
    return builder.build()


@pytest.mark.parametrize(
    "keys", [[7, 90, 3], ["7", "b", "a"], pd.Categorical([7, 90, 3], categories=[3, 5, 7, 90])]
)
def test_builder_numbers_nodes_by_row(keys):
    g = build_graph(keys, keys[::-1], [(keys[0], keys[0]), (keys[2], keys[1])])
    assert [nodes.tolist() for nodes in g.edges(etype="met")] == [[0, 2], [2, 1]]
    assert (g.num_nodes("user"), g.num_nodes("item")) == (3, 3)


def test_builder_error_names_duplicate_keys():
    with pytest.raises(InputError, match="table 'user', column 'u': duplicate.* '4'"):
        build_graph([4, 5, 4], [1], [(4, 1)])


def test_builder_error_names_unknown_entities():
    expected = "table 'met', column 'i': '8', '9' not found in table 'item'"
    with pytest.raises(InputError, match=expected):
        build_graph([4], [1], [(4, 1), (4, 8), (4, 9)])


@given(USER_TIME_ROWS, st.randoms())
def test_time_split_orders_by_time_then_row_and_ignores_index(rows, random):
    index = random.sample(range(100), len(rows))
    frame = pd.DataFrame(rows, columns=["user", "time"], index=index)
    original = frame.copy()
    assert split_frame(frame) == compute_reference_split(rows)
    pd.testing.assert_frame_equal(frame, original)


def test_time_split_accepts_dask_frame():
    rows = np.random.default_rng(0).integers([40, 4], size=(200, 2)).tolist()
    frame = dask.dataframe.from_pandas(pd.DataFrame(rows, columns=["user", "time"]), npartitions=5)
    assert split_frame(frame) == compute_reference_split(rows)


def test_train_graph_drops_held_out_edges_and_keeps_nodes():
    g = build_graph([0], [0, 1, 2], [(0, 0), (0, 2), (0, 1)])
    g.nodes["item"].data["year"] = torch.tensor([5, 6, 7])
    train_g = build_train_graph(g, np.array([0]), "user", "item", "met", "met-by")
    assert (train_g.num_edges("met"), train_g.num_edges("met-by")) == (1, 1)
    assert train_g.nodes["item"].data["year"].tolist() == [5, 6, 7]


def test_held_out_matrices_have_one_entry_for_each_pair():
    g = build_graph([0], [0, 1, 2], [(0, 0), (0, 2), (0, 1), (0, 1)])
    val, test = build_val_test_matrix(g, np.array([1]), np.array([2, 3]), "user", "item", "met")
    assert val.toarray().tolist() == [[0, 0, 1]]
    assert test.toarray().tolist() == [[0, 1, 0]]
