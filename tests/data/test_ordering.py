"""Catalog order and random order are not taken for sequences, and real sequences are."""

import numpy as np
import pandas as pd
import pytest
from helpers import START_TIMESTAMP
from split_helpers import prepare_frame

from benchmarks.generate import generate_interactions
from pinsage.data.protocol import SplitConfig

ITEM_COUNT = 300
CATALOGS = {
    "ascending": np.arange(ITEM_COUNT),
    "descending": np.arange(ITEM_COUNT)[::-1],
    "text": np.array(sorted(range(ITEM_COUNT), key=str)),
    "arbitrary": np.random.default_rng(1).permutation(ITEM_COUNT),
}


def generate_orders(user_count, order_count, order_size, catalog="ascending"):
    """Random items, with the lines of each order in the order of a catalog."""
    rng = np.random.default_rng(0)
    keys = rng.random((user_count * order_count, ITEM_COUNT))
    catalog_indices = np.sort(keys.argsort(axis=1)[:, :order_size], axis=1)
    users = np.arange(user_count).repeat(order_count * order_size)
    return pd.DataFrame({"user": users, "item": CATALOGS[catalog][catalog_indices.ravel()]})


def generate_walks(max_step):
    """Real sequences: the next item is up to `max_step` ids ahead, four times in five."""
    rng = np.random.default_rng(2)
    jumps = rng.integers(100, size=8000)
    steps = np.where(rng.random(8000) < 0.8, rng.integers(1, max_step + 1, 8000), jumps)
    return pd.DataFrame({"user": np.arange(8000) // 20, "item": steps.cumsum() % 100})


def count_test_item_ranks(dataset, order_size, catalog):
    """Count how often the test item is the first, second, ... of its order in the catalog."""
    items = dataset.items.ids[dataset.log.histories.items].astype(int)
    catalog_indices = CATALOGS[catalog].argsort()[items].reshape(-1, order_size)
    return np.bincount(np.sum(catalog_indices < catalog_indices[:, -1:], axis=1))


@pytest.mark.parametrize("catalog", CATALOGS)
@pytest.mark.parametrize(("order_count", "order_size"), [(1, 6), (3, 8), (10, 5), (5, 3)])
def test_untimed_sorted_orders_default_to_random(tmp_path, catalog, order_count, order_size):
    log = prepare_frame(tmp_path, generate_orders(800, order_count, order_size, catalog)).log
    assert log.question == SplitConfig("random", row_order=False)
    assert not log.histories.times.any()


def test_few_reversed_orders_do_not_hide_catalog_order(tmp_path):
    frame = generate_orders(500, 1, 6, "arbitrary")
    frame = pd.concat([frame[:2940], frame[2940:][::-1]])
    assert prepare_frame(tmp_path, frame).log.question.split == "random"


def test_untimed_shuffled_rows_default_to_random(tmp_path):
    frame = generate_interactions(8000, 200).drop(columns="time").sample(frac=1, random_state=0)
    assert prepare_frame(tmp_path, frame).log.question.split == "random"


def test_random_split_holds_out_any_line_of_sorted_order(tmp_path):
    dataset = prepare_frame(tmp_path, generate_orders(1000, 1, 5))
    assert count_test_item_ranks(dataset, 5, "ascending") == pytest.approx([200] * 5, abs=45)


@pytest.mark.parametrize("catalog", ["ascending", "descending", "arbitrary"])
@pytest.mark.parametrize(
    ("start", "line_gap"),
    [
        (START_TIMESTAMP, 0),
        (START_TIMESTAMP, 0.001),
        (1000 * START_TIMESTAMP, 1),
        (START_TIMESTAMP, 3),
        (START_TIMESTAMP, 60),
        (0, 1),
    ],
)
def test_last_event_holds_out_any_line_of_sorted_order(tmp_path, catalog, start, line_gap):
    frame = generate_orders(1000, 1, 5, catalog)
    frame["time"] = start + 600 * frame["user"] + line_gap * (frame.index % 5)
    dataset = prepare_frame(tmp_path, frame)
    assert dataset.log.question.split == "last-event"
    assert not dataset.log.question.row_order
    assert count_test_item_ranks(dataset, 5, catalog) == pytest.approx([200] * 5, abs=45)


def test_each_sorted_order_of_a_session_keeps_its_own_time(tmp_path):
    frame = generate_orders(300, 3, 5)
    order_times = START_TIMESTAMP + 300 * (frame.index // 5)
    dataset = prepare_frame(tmp_path, frame.assign(time=order_times + frame.index % 5))
    assert set(dataset.log.histories.times) == set(order_times)


def test_keep_row_order_overrides_detection(tmp_path):
    frame = generate_orders(500, 1, 6)
    assert prepare_frame(tmp_path, frame, keep_row_order=True).log.question == SplitConfig()
    frame["time"] = START_TIMESTAMP + frame.index
    log = prepare_frame(tmp_path, frame, keep_row_order=True).log
    assert log.histories.times.tolist() == frame["time"].tolist()


REAL_SEQUENCES = {
    "fixed successor": lambda: generate_walks(1),
    "near successor": lambda: generate_walks(5),
    "topic sessions": lambda: generate_interactions(5000, 200).sort_values("user", kind="stable"),
}


@pytest.mark.parametrize("name", REAL_SEQUENCES)
def test_untimed_real_sequence_defaults_to_last_event(tmp_path, name):
    frame = REAL_SEQUENCES[name]()[["user", "item"]]
    assert prepare_frame(tmp_path, frame).log.question == SplitConfig()


@pytest.mark.parametrize("name", REAL_SEQUENCES)
@pytest.mark.parametrize("gap_seconds", [1, 60])
def test_timed_real_sequence_keeps_its_times(tmp_path, name, gap_seconds):
    frame = REAL_SEQUENCES[name]().drop_duplicates(["user", "item"])
    frame["time"] = START_TIMESTAMP + gap_seconds * np.arange(len(frame))
    assert prepare_frame(tmp_path, frame).log.histories.times.tolist() == frame["time"].tolist()
