"""Which events each split holds out, against reference implementations in plain Python."""

import numpy as np
import pandas as pd
import pytest
from helpers import SECONDS_PER_DAY, call_script, get_error_message, read_dataset_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import (
    TIMES,
    WEIGHTED_ROWS,
    compute_reference_sessions,
    get_item_parts,
    get_parts,
    merge_reference_sessions,
    prepare_frame,
    prepare_rows,
)

import process_interactions
from pinsage.data.protocol import SPLITS, SplitConfig
from pinsage.system.safe_pickle import load_pickle


def hold_out_last_two(timesteps):
    train = list(timesteps)
    test = [train.pop()] if len(train) > 1 else []
    val = [train.pop()] if len(train) > 1 else []
    return [train, val, test]


def generate_baskets(user_count, size):
    """One basket of `size` random items for each user."""
    rng = np.random.default_rng(0)
    items = [rng.choice(100, size, replace=False) for _ in range(user_count)]
    return pd.DataFrame({"user": np.arange(user_count).repeat(size), "item": np.ravel(items)})


@given(WEIGHTED_ROWS, st.integers(0, 3))
def test_last_visit_holds_out_complete_sessions(tmp_path, rows, gap):
    dataset = prepare_rows(tmp_path, rows, split="last-visit", visit_gap=gap, keep_row_order=True)
    expected = {
        user: [merge_reference_sessions(part) for part in hold_out_last_two(sessions)]
        for user, sessions in compute_reference_sessions(rows, gap).items()
    }
    assert get_parts(dataset) == expected


@settings(max_examples=60)
@given(WEIGHTED_ROWS, TIMES)
def test_last_event_moves_no_weight_before_held_out_event(tmp_path, rows, gap):
    dataset = prepare_rows(tmp_path, rows, split="last-event", visit_gap=gap, keep_row_order=True)
    actual = get_parts(dataset)
    for user, sessions in compute_reference_sessions(rows, gap).items():
        event_count = len(merge_reference_sessions(sessions))
        events = []
        for session in sessions:
            item_indices = {}
            for item, time, weight in session:
                if item not in item_indices:
                    item_indices[item] = len(events)
                    events.append([item, time, weight])
                elif len(events) <= event_count - 2 or item_indices[item] == len(events) - 1:
                    events[item_indices[item]][2] += weight
        assert actual[user] == hold_out_last_two(map(tuple, events))


def test_last_event_keeps_one_training_event(tmp_path):
    log = prepare_frame(
        tmp_path, pd.DataFrame({"user": list("abbccc"), "item": list("112123")})
    ).log
    assert log.train.lengths.tolist() == [1, 1, 1]
    assert log.num_val.tolist() == [0, 0, 1]
    assert log.num_test.tolist() == [0, 1, 1]


def test_keep_row_order_breaks_ties_in_histories_and_queries(tmp_path):
    frame = pd.DataFrame({"user": "a", "item": list("zmbyc"), "time": [5, 5, 1, 5, 5]})
    dataset = prepare_frame(tmp_path, frame, split="last-event", keep_row_order=True)
    assert get_item_parts(dataset, "a") == ["bzm", "y", "c"]
    for split, expected_latest, expected_target in [("val", "m", "y"), ("test", "y", "c")]:
        histories, targets = dataset.log.get_held_out(split)
        assert dataset.items.ids[int(histories.recent(1).items)] == expected_latest
        assert dataset.items.ids[targets.items[targets.starts[0]]] == expected_target


@given(WEIGHTED_ROWS)
def test_random_holds_out_distinct_items_regardless_of_time(tmp_path, rows):
    actual = get_parts(prepare_rows(tmp_path, rows, split="random"))
    reversed_rows = [(user, item, -time, weight) for user, item, time, weight in rows]
    reversed_dataset = prepare_rows(tmp_path, reversed_rows, split="random")
    for user, sessions in compute_reference_sessions(rows, np.inf).items():
        events = merge_reference_sessions(sessions)
        assert sorted(sum(actual[user], [])) == sorted(events)
        assert list(map(len, actual[user])) == list(map(len, hold_out_last_two(events)))
        held_out_items = ["".join(event[0] for event in part) for part in actual[user][1:]]
        assert held_out_items == get_item_parts(reversed_dataset, user)[1:]


@given(WEIGHTED_ROWS, TIMES)
def test_test_from_cuts_sessions_and_keeps_every_event(tmp_path, rows, gap):
    rows = [*rows, *[("a", "w", 0, 1)] * 5, ("b", "x", 12, 1)]
    dataset = prepare_rows(tmp_path, rows, test_from=9, visit_gap=gap, keep_row_order=True)
    val_start, test_start = dataset.log.question.split_timestamps
    if any(6 <= row[2] < 9 for row in rows):
        assert (val_start, test_start) == (6, 9)
    periods = [(0, val_start), (val_start, test_start), (test_start, 13)]
    actual = get_parts(dataset)
    for user, sessions in compute_reference_sessions(rows, gap, (val_start, test_start)).items():
        events = merge_reference_sessions(sessions)
        expected = [
            [event for event in events if start <= event[1] < end] for start, end in periods
        ]
        assert actual[user] == expected


@pytest.mark.parametrize(
    ("units_per_second", "test_from"),
    [
        (None, "2024-01-09"),
        (None, "9 Jan 2024"),
        (None, "20240109"),
        (1, "1704758400"),
        (1000, "2024-01-09"),
        (1000, "1704758400"),
    ],
)
def test_test_from_accepts_dates_and_numbers(tmp_path, capsys, units_per_second, test_from):
    seconds = 1704067200 + SECONDS_PER_DAY * np.array([0, 1, 5, 6, 7, 8, 9, 9, 10])
    times = seconds * units_per_second if units_per_second else pd.to_datetime(seconds, unit="s")
    frame = pd.DataFrame({"user": list("aaaaaaaba"), "item": list("vwxyzvnvv"), "time": times})
    dataset = prepare_frame(tmp_path, frame, test_from=test_from)
    assert get_item_parts(dataset, "a") == ["vwx", "yz", "vnv"]
    assert load_pickle(tmp_path / "data.pkl")["test-matrix"].data.tolist() == [1, 1, 1]
    summary = capsys.readouterr().out
    assert "; 1 test users" in summary
    assert "25.0% have an unknown user and 25.0% an unknown item" in summary


@pytest.mark.parametrize(("test_start", "val_start"), [(12, 11), (5, 3), (2, 2)])
def test_validation_period_leaves_training_events(tmp_path, test_start, val_start):
    rows = [("a", "x", month, 1) for month in range(1, 13)]
    config = prepare_rows(tmp_path, rows, test_from=test_start).log.question
    assert config.split_timestamps == (val_start, test_start)


@pytest.mark.parametrize(
    "split_flags",
    [
        "",
        "--split last-event",
        "--split random",
        "--test-from 7",
        "--event-type kind --target-events 1",
    ],
)
def test_output_is_independent_of_row_and_file_order(tmp_path, split_flags):
    rng = np.random.default_rng(0)
    values = rng.integers([20, 15, 9, 4, 3], size=(3000, 5))
    frame = pd.DataFrame(values, columns=["user", "item", "time", "name", "kind"])
    frame["weight"] = (rng.random(len(frame)) - 0.05) * 10.0 ** rng.integers(-8, 8, len(frame))
    flags = f"--user user --item item --time time --weight weight --text name {split_flags}".split()
    for file_count in (1, 3):
        log_directory = tmp_path / f"log{file_count}"
        log_directory.mkdir()
        shuffled = frame.sample(frac=1, random_state=file_count)
        for index in range(file_count):
            shuffled[index::file_count].to_csv(log_directory / f"{index}.csv")
        call_script(process_interactions, log_directory, tmp_path / f"out{file_count}", *flags)
    assert read_dataset_bytes(tmp_path / "out1") == read_dataset_bytes(tmp_path / "out3")


@pytest.mark.parametrize(
    ("times", "expected_gap", "expected_sizes"),
    [
        (
            ["1975-01-01 10:00", "1975-01-01 10:31", "1975-01-02 10:00", "1975-01-02 10:30"],
            1800,
            [1, 1, 2],
        ),
        (
            1_700_000_000 + np.array([0, 1801, SECONDS_PER_DAY, SECONDS_PER_DAY + 1800]),
            1800,
            [1, 1, 2],
        ),
        (
            1000 * (1_700_000_000 + np.array([0, 1801, SECONDS_PER_DAY, SECONDS_PER_DAY + 1800])),
            1_800_000,
            [1, 1, 2],
        ),
        (["2023-01-01", "2023-02-01", "2023-02-01", "2023-03-01"], 1800, [1, 2, 1]),
        ([1, 1, 2, 3], 0, [2, 1, 1]),
        ([2024010109, 2024010110, 2024010111, 2024010111], 1800, [1, 1, 2]),
    ],
)
def test_session_gap_follows_time_unit(tmp_path, times, expected_gap, expected_sizes):
    dataset = prepare_frame(
        tmp_path, pd.DataFrame({"user": "a", "item": list("wxyz"), "time": times})
    )
    assert dataset.log.question == SplitConfig("last-visit", expected_gap, row_order=False)
    assert list(map(len, get_parts(dataset)["a"])) == expected_sizes


@pytest.mark.parametrize(("returning_count", "expected"), [(9, "last-event"), (10, "last-visit")])
def test_last_visit_is_default_if_a_third_of_users_return(tmp_path, returning_count, expected):
    frame = generate_baskets(30, 4)
    frame["time"] = np.where(frame["user"] < returning_count, frame.index % 2, 0)
    assert prepare_frame(tmp_path, frame).log.question.split == expected


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("size", [2, 3])
def test_short_histories_are_held_out_from_two_fifths_of_users(tmp_path, split, size):
    frame = generate_baskets(100, size)
    log = prepare_frame(tmp_path, frame.assign(time=frame.index), split=split).log
    assert (log.num_val.sum(), log.num_test.sum()) == (20, 20)
    assert np.sum(log.train.lengths == size) == 60


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--split last-visit", "--split last-visit requires --time"),
        ("--test-from 2", "--test-from requires --time"),
        ("--visit-gap 2", "--visit-gap requires --time"),
        ("--time t --test-from 9", "runs from 1 to 3"),
        ("--time t --test-from 2024-01-01", "runs from 1 to 3"),
        ("--time t --test-from soon", "--test-from"),
        ("--time t --test-from 2 --split random", "cannot be combined with --split random"),
        ("--time t --test-from 2 --test log.csv", "cannot be combined with --test"),
        ("--time t --visit-gap -1", "0 or more, got -1"),
        ("--time t --test log.csv", "nothing to train on"),
    ],
)
def test_invalid_split_flags_are_rejected(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("user,item,t\na,x,1\na,y,3\n")
    arguments = f"log.csv out --user user --item item {flags}".split()
    assert expected in get_error_message(process_interactions, *arguments)
    assert not (tmp_path / "out").exists()
