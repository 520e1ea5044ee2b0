"""`--test FILE`: its pairs are the test, and no copy of a test event is trained on."""

import numpy as np
import pandas as pd
import pytest
from helpers import SECONDS_PER_DAY, START_TIMESTAMP
from hypothesis import given
from split_helpers import (
    WEIGHTED_COLUMNS,
    WEIGHTED_ROWS,
    compute_reference_sessions,
    get_item_parts,
    get_parts,
    merge_reference_sessions,
    prepare_frame,
    prepare_rows,
)

USER_COUNT = 200
PAIR_COLUMNS = ["user", "item"]


def generate_log(has_repeats=False):
    """Ten events for each user, at noon on consecutive days."""
    rng = np.random.default_rng(0)
    item_count = 12 if has_repeats else 100
    items = [rng.choice(item_count, 10, replace=has_repeats) for _ in range(USER_COUNT)]
    times = (
        START_TIMESTAMP // SECONDS_PER_DAY * SECONDS_PER_DAY
        + SECONDS_PER_DAY // 2
        + SECONDS_PER_DAY * np.tile(np.arange(10), USER_COUNT)
    )
    return pd.DataFrame(
        {"user": np.arange(USER_COUNT).repeat(10), "item": np.ravel(items), "time": times}
    )


def count_leaked_pairs(dataset):
    """Count the test targets that are in their user's history."""
    histories, targets = dataset.log.get_held_out("test")
    return np.isin(targets.get_pair_keys(), histories.get_pair_keys()).sum()


def count_known_events(dataset):
    return dataset.log.get_history("test").lengths.sum()


@given(WEIGHTED_ROWS, WEIGHTED_ROWS)
def test_file_gives_test_pairs_and_last_session_validates(tmp_path, rows, test_rows):
    # The test events are older than the log, and must still come last.
    test_rows = [(user, item, time - 20, weight) for user, item, time, weight in test_rows]
    test = pd.DataFrame(test_rows, columns=WEIGHTED_COLUMNS)
    dataset = prepare_rows(tmp_path, rows, test=test, split="last-visit", keep_row_order=True)
    log_sessions = compute_reference_sessions(rows, 0)
    test_sessions = compute_reference_sessions(test_rows, np.inf)
    assert dataset.log.question.test_file
    assert set(dataset.users.ids) == {*log_sessions, *test_sessions}
    for user, actual in get_parts(dataset).items():
        sessions = log_sessions.get(user, [])
        expected = [sessions[:-1] or sessions, sessions[1:][-1:], test_sessions.get(user, [])]
        assert actual == [merge_reference_sessions(part) for part in expected]


def test_log_row_with_test_pair_is_removed(tmp_path):
    frame = pd.DataFrame({"user": list("aaab"), "item": list("xyzx"), "time": [1, 2, 3, 1]})
    test = pd.DataFrame({"item": ["x", "n"], "user": "a"})
    dataset = prepare_frame(tmp_path, frame, test=test, keep_row_order=True)
    assert get_item_parts(dataset, "a") == ["y", "z", "xn"]
    assert get_item_parts(dataset, "b") == ["x", "", ""]


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("test_stride", [1, 5])
@pytest.mark.parametrize(
    "get_extra_rows",
    [
        pytest.param(lambda log: log[:1], id="one duplicate"),
        pytest.param(
            lambda log: log[:1].assign(
                time=START_TIMESTAMP + 99 * SECONDS_PER_DAY, item=log["item"][3]
            ),
            id="one repeat",
        ),
        pytest.param(
            lambda log: log.groupby("user").tail(1).assign(time=lambda rows: rows["time"] + 2),
            id="double clicks",
        ),
        pytest.param(lambda log: log, id="all rows twice"),
    ],
)
def test_duplicate_rows_do_not_leak_test_pairs(tmp_path, get_extra_rows, test_stride, is_timed):
    """One in `test_stride` test pairs is a row of the log, and the others are not in it."""
    frame = generate_log()
    test = frame.groupby("user").tail(1)
    frame = frame.drop(test.index[test["user"] % test_stride > 0])
    frame = pd.concat([frame, get_extra_rows(frame)])
    frame = frame if is_timed else frame.drop(columns="time")
    dataset = prepare_frame(tmp_path, frame, test=test[PAIR_COLUMNS], split="last-event")
    assert count_leaked_pairs(dataset) == 0


@pytest.mark.parametrize("time_offset", [0, 3, -3, -SECONDS_PER_DAY // 2])
def test_timed_test_event_matches_rounded_or_shifted_time(tmp_path, time_offset):
    frame = generate_log()
    test = frame.groupby("user").tail(1)
    dataset = prepare_frame(tmp_path, frame, test=test.assign(time=test["time"] + time_offset))
    assert count_leaked_pairs(dataset) == 0


@pytest.mark.parametrize("test_columns", [PAIR_COLUMNS, [*PAIR_COLUMNS, "time"]])
@pytest.mark.parametrize("is_test_in_log", [False, True])
def test_earlier_purchases_of_test_item_are_kept(tmp_path, test_columns, is_test_in_log):
    frame = generate_log(has_repeats=True)
    test = frame.groupby("user").tail(1)
    frame = frame if is_test_in_log else frame.drop(test.index)
    dataset = prepare_frame(tmp_path, frame, test=test[test_columns])
    assert count_known_events(dataset) == 9 * USER_COUNT


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("copied_user_count", [0, USER_COUNT * 3 // 10])
def test_partial_overlap_with_log_of_repeats_is_removed(tmp_path, copied_user_count, is_timed):
    """The log has the test rows of the first `copied_user_count` users, and of no others."""
    frame = generate_log(has_repeats=True)
    test = frame.groupby("user").tail(1)
    frame = frame.drop(test.index[copied_user_count:])
    frame = frame if is_timed else frame.drop(columns="time")
    dataset = prepare_frame(tmp_path, frame, test=test[PAIR_COLUMNS], split="last-event")
    lengths = dataset.log.get_history("test").lengths
    assert lengths.max() == 9
    if not copied_user_count:
        assert lengths.min() == 9


def test_refit_under_random_split_trains_on_entire_log(tmp_path):
    frame = generate_log()[PAIR_COLUMNS]
    test = frame.groupby("user").tail(2)
    frame = frame.drop(test.index)
    dataset = prepare_frame(tmp_path, frame, test=test, split="random")
    assert set(dataset.log.num_val) == {1}
    refit_log = dataset.log.with_validation_as_training()
    histories, targets = refit_log.get_held_out("test")
    for actual, expected in [(refit_log.train, frame), (histories, frame), (targets, test)]:
        positions, users = actual.get_positions()
        items = dataset.items.ids[actual.items[positions]].astype(int)
        assert set(zip(users, items, strict=True)) == set(expected.itertuples(index=False))
