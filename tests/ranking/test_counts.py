"""The item-item statistics and the decayed popularity, against plain loops."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import build_session_log, build_timed_histories, build_training_log
from hypothesis import given
from hypothesis import strategies as st

from pinsage.data.popularity import HALF_LIVES, SMOOTHING, DecayedPopularity
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import COMPONENTS, MIN_DECAY_WEIGHT
from pinsage.ranking.counts import OPTIONAL_TABLE_NAMES, Counts
from pinsage.ranking.event_tables import (
    DEGREE_EXPONENT,
    LAG_DECAY,
    MAX_LAG,
    compute_conversion_rates,
    select_cooccurrence_limits,
)
from pinsage.ranking.fitting import ORDERED_PRIOR_WEIGHTS, PRIOR_WEIGHTS, REPEAT_PRIOR_WEIGHTS
from pinsage.ranking.tables import LowRank

NUM_ITEMS = 12
SESSION = st.lists(st.integers(0, NUM_ITEMS - 1), min_size=1, max_size=3, unique=True)
USERS = st.lists(st.lists(SESSION, min_size=1, max_size=9), min_size=1, max_size=5)
NUMPY_TRANSFORMS = {None: np.positive, "sqrt": np.sqrt, "log1p": np.log1p, "sign": np.sign}


def build_counts(users, split="last-visit", likeness=None):
    log = build_session_log(*users, split=split)
    table_names = OPTIONAL_TABLE_NAMES
    return Counts.of(log.histories, NUM_ITEMS, log.question, likeness, table_names=table_names)


def score_component(counts, name, users):
    return Blend(None, counts, {name: 1.0})(build_session_log(*users).histories).numpy()


def drop_repeats(sessions):
    new_items = [
        [item for item in session if item not in sum(sessions[:index], [])]
        for index, session in enumerate(sessions)
    ]
    return [session for session in new_items if session]


@given(USERS)
def test_tables_equal_sums_over_event_pairs(users):
    counts = build_counts(users)
    users = [drop_repeats(sessions) for sessions in users]
    degrees = Counter(item for sessions in users for session in sessions for item in session)
    walks = np.zeros((NUM_ITEMS, NUM_ITEMS))
    forward = np.zeros((NUM_ITEMS, NUM_ITEMS))
    for sessions in users:
        events = [(item, time) for time, session in enumerate(sessions) for item in session]
        for (source, source_time), (target, target_time) in itertools.permutations(events, 2):
            weight = (degrees[source] * degrees[target]) ** -DEGREE_EXPONENT
            walks[source, target] += weight / len(events)
            lag = target_time - source_time
            if 0 <= lag <= MAX_LAG:
                sizes = len(sessions[source_time]) * len(sessions[target_time])
                forward[source, target] += weight * sizes**-0.5 * LAG_DECAY ** max(0, lag - 1)
    for name, expected in {"walks": walks, "forward": forward, "back": forward.T}.items():
        assert counts.table(name).toarray() == pytest.approx(expected, abs=1e-5), name


@pytest.mark.parametrize(
    "name", ["walks", "forward", "back", "likeness", "had", "had lately", "habit"]
)
@given(users=USERS)
def test_component_is_decayed_sum_of_table_rows(name, users):
    likeness = sp.random(NUM_ITEMS, NUM_ITEMS, 0.5, "csr", np.float32, 0)
    counts = build_counts(users, likeness=likeness)
    component = COMPONENTS[name]
    table = counts.table(component.table).toarray()
    for sessions, actual in zip(users, score_component(counts, name, users), strict=True):
        events = [
            (item, component.decay**lag)
            for lag, session in enumerate(reversed(sessions))
            for item in session
            if component.decay**lag >= MIN_DECAY_WEIGHT
        ]
        total = sum(weight * table[item] for item, weight in events)
        total /= sum(weight for _, weight in events) ** component.length_exponent
        assert actual == pytest.approx(NUMPY_TRANSFORMS[component.transform](total), abs=1e-5)


@pytest.mark.parametrize("split", ["last-event", "last-visit", "random"])
def test_order_within_timestep_changes_no_component(split):
    users = [[[0, 1, 2], [3, 4], [1, 5, 6]], [[4, 2], [6, 0, 7]], [[3], [7, 1]]]
    mirrored = [[session[::-1] for session in sessions] for sessions in users]
    if split == "random":
        mirrored = [sessions[::-1] for sessions in mirrored]

    def score_all_components(users):
        counts = build_counts(users, split)
        return np.stack(
            [
                score_component(counts, name, users)
                for name in PRIOR_WEIGHTS | ORDERED_PRIOR_WEIGHTS | REPEAT_PRIOR_WEIGHTS
                if name in COMPONENTS
            ]
        )

    expected = score_all_components(users)
    assert expected.any()
    assert score_all_components(mirrored) == pytest.approx(expected, abs=1e-6)


def test_repeat_rate_is_high_only_for_repeated_item():
    rates = build_counts([[[0, 1], [0], [0, 2], [0]]] * 20).table("habit").diagonal()
    assert rates[0] > 1.5
    assert rates[1] < 0.5
    assert rates[5] == 1  # item 5 has no event


@pytest.mark.parametrize("name", ["walks", "forward", "back"])
def test_repeats_count_once_in_item_item_tables(name):
    once, repeated = (
        build_counts([[[0], [1]], [[0], [2]], [[0], *[[3]] * count]]) for count in (1, 10_000)
    )
    assert (once.table(name) != repeated.table(name)).nnz == 0


def test_state_round_trips_every_kind_of_table():
    rng = np.random.default_rng(0)
    counts = build_counts([[[0, 1], [2]], [[1], [3]]])
    dense = rng.random((NUM_ITEMS, NUM_ITEMS), np.float32)
    extra_tables = {
        "sparse": sp.csr_matrix(dense.round()),
        "dense": dense,
        "low rank": LowRank(*rng.random((2, NUM_ITEMS, 3), np.float32)),
    }
    counts = replace(counts, tables=extra_tables | counts.tables)
    loaded = Counts.from_state(counts.to_state(), NUM_ITEMS, counts.question)

    def to_arrays(tables):
        return {name: t.toarray() if sp.issparse(t) else t for name, t in tables.items()}

    np.testing.assert_equal(to_arrays(loaded.tables), to_arrays(counts.tables))
    np.testing.assert_equal(loaded.trend.log_popularity, counts.trend.log_popularity)


@pytest.mark.parametrize("query_time", [1, 77, 199, np.inf])
def test_decayed_popularity_equals_formula(query_time):
    items = np.random.default_rng(0).integers(np.arange(200) // 20 + 1)  # event n has the time n
    trend = DecayedPopularity.from_histories(build_training_log([items]).histories, NUM_ITEMS)
    snapshot = trend.get_snapshot_indices(np.array([query_time]))[0]
    past_items = items[: int(min(query_time, 200))]
    ages = (np.arange(len(past_items))[::-1] + 0.5) / 200
    counts = np.bincount(past_items, minlength=NUM_ITEMS) + 0.5
    for actual, half_life in zip(trend.log_popularity, HALF_LIVES.values(), strict=True):
        decayed = np.bincount(past_items, 0.5 ** (ages / half_life), NUM_ITEMS)
        shares = decayed / decayed.sum() + SMOOTHING * counts / counts.sum()
        assert actual[snapshot] == pytest.approx(np.log(NUM_ITEMS * shares), abs=1e-4)


@pytest.mark.parametrize(("num_times", "num_items"), [(5, 12), (5000, 12), (5000, 100_000)])
def test_decayed_popularity_ignores_events_from_query_time_on(num_times, num_items):
    rng = np.random.default_rng(0)
    events = build_timed_histories(*rng.integers([NUM_ITEMS, num_times], size=(30, 100, 2)))
    trend = DecayedPopularity.from_histories(events, num_items)
    for query_time in np.unique(events.times)[:, None][:: 1 + num_times // 5]:
        changed_events = replace(
            events, items=np.where(events.times >= query_time, 0, events.items)
        )
        changed = DecayedPopularity.from_histories(changed_events, num_items)
        expected = trend.log_popularity[:, trend.get_snapshot_indices(query_time)]
        actual = changed.log_popularity[:, changed.get_snapshot_indices(query_time)]
        assert np.array_equal(actual, expected)
        assert not np.array_equal(trend.log_popularity[:, -1], changed.log_popularity[:, -1])


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (SplitConfig(), [5, np.inf]),
        (SplitConfig("last-visit"), [np.inf, np.inf]),
        (SplitConfig("random"), [np.inf, np.inf]),
        (SplitConfig(split_timestamps=(6, 7)), [np.inf, np.inf]),
        (SplitConfig(test_file=True), [np.inf, np.inf]),
    ],
)
def test_query_time_is_latest_event_only_for_next_event(question, expected):
    histories = build_timed_histories([(0, 3), (1, 5)], [(0, np.nan)])
    assert histories.get_query_times(question).tolist() == expected


@given(users=USERS)
def test_whole_history_walks_read_each_distinct_item_once(users):
    counts = build_counts(users)
    item_sets = [set(sum(sessions, [])) for sessions in users]
    degrees = np.bincount([item for items in item_sets for item in items], minlength=NUM_ITEMS)
    relative_degrees = degrees.clip(min=1) / degrees[degrees > 0].mean()
    table = counts.table("walks").toarray() * np.outer(
        relative_degrees**-0.25, relative_degrees**0.15
    )
    expected = [np.sqrt(table[list(items)].sum(0) / len(items) ** 0.5) for items in item_sets]
    actual = score_component(counts, "whole-history walks", users)
    assert actual == pytest.approx(np.stack(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("length", "expected"), [(5, (300, 1024)), (40, (200, 1024)), (500, (100, 128))]
)
def test_cooccurrence_limits_shrink_for_long_histories(length, expected):
    assert select_cooccurrence_limits(np.full(10_000, length)) == expected


def test_conversion_rate_is_high_only_for_item_with_target_events():
    histories = build_timed_histories(*[[(0, 0), (1, 1), (0, 2)]] * 50)
    rates = compute_conversion_rates(replace(histories, is_target=histories.times == 2), 3)
    assert rates == pytest.approx([55 / (100 / 3 + 5), 5 / (50 / 3 + 5), 1])
