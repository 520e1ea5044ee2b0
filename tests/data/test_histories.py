"""`Histories` and `Log` carry event types and negative events through every operation."""

from dataclasses import replace

import numpy as np
import pytest

from pinsage.data.histories import Histories, Log
from pinsage.data.protocol import SplitConfig
from pinsage.data.schema import ColumnSchema
from pinsage.system.storage import load_tensors, save_tensors


@pytest.fixture
def log():
    """Two users with five items each. Odd items are purchases, and user 1 dislikes item 0."""
    items = np.arange(10)
    histories = Histories.from_events(2, items // 5, items, items, None, items % 2, items % 2 == 1)
    negatives = Histories.from_events(2, np.array([1]), np.array([0]), np.array([6]))
    return Log(
        replace(histories, negatives=negatives),
        num_val=np.array([0, 0]),
        num_test=np.array([2, 0]),
        num_items=10,
        weighted=False,
        question=SplitConfig("last-visit", 5.0, False, (1.0, 3.0)),
        schema=ColumnSchema("customer", "sku", "day", names=("customer", "sku", "day")),
        event_types=("view", "buy"),
        target_events=("buy",),
        event_weights=(1.0, 5.0),
        end_time=12.0,
    )


def list_seen_pairs(histories):
    return sorted(zip(*histories.get_seen_pairs(), strict=True))


@pytest.mark.parametrize(
    "transform",
    [
        lambda histories: histories.compact(),
        lambda histories: histories.sample(100),
        lambda histories: histories.filter_targets(),
        lambda histories: histories.shuffle(np.random.default_rng(0), 1),
        lambda histories: histories.shuffle(np.random.default_rng(0), 0.5, ties=True),
    ],
)
def test_copies_keep_types_and_seen_pairs(log, transform):
    histories = transform(log.histories)
    assert histories.types.tolist() == (histories.items % 2).tolist()
    assert list_seen_pairs(histories) == [(0, 1), (0, 3), (1, 0), (1, 5), (1, 7), (1, 9)]


def test_indexing_selects_negative_events_too(log):
    row_indices, items = log.histories[np.array([1, 0])].get_seen_pairs()
    assert row_indices.tolist() == [0, 0, 0, 0, 1, 1]
    assert sorted(items[:4]) == [0, 5, 7, 9]


def test_window_has_types(log):
    assert log.histories.recent(2).types.tolist() == [[1, 0], [0, 1]]
    assert Histories.from_items(np.array([3, 4])).recent(2).types.tolist() == [[0, 0]]


def test_build_history_appends_target_events_to_user(log):
    history = log.build_history(np.array([2]), user=1)
    assert history.items.tolist() == [5, 6, 7, 8, 9, 2]
    assert history.types.tolist() == [1, 0, 1, 0, 1, 1]
    assert [item for _, item in list_seen_pairs(history)] == [0, 2, 5, 7, 9]


def test_log_survives_storage(log, tmp_path):
    save_tensors(tmp_path / "log.pt", log.to_state())
    restored = Log.from_state(load_tensors(tmp_path / "log.pt"), log.num_items)
    assert list_seen_pairs(restored.histories) == list_seen_pairs(log.histories)
    assert restored.histories.types.tolist() == log.histories.types.tolist()
    assert restored.num_test.tolist() == [2, 0]
    no_arrays = {"histories": None, "num_val": None, "num_test": None}
    assert replace(restored, **no_arrays) == replace(log, **no_arrays)
