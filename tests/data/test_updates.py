"""Updates and query histories are read like the run's log, and lose or duplicate no event."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import SECONDS_PER_DAY, START_TIMESTAMP, generate_shop_log
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import WEIGHTED_COLUMNS, WEIGHTED_ROWS, get_seen_ids, prepare_frame, prepare_rows

from pinsage.data.dataset import load_dataset
from pinsage.data.histories import Log
from pinsage.data.update_tables import read_events_file
from pinsage.data.updates import add_events, read_histories
from pinsage.io.table import Table
from pinsage.system.console import InputError
from process_interactions import prepare

APRIL_2 = 1_712_016_000  # 2024
TRAINING_NAMES = {"user": "customer", "item": "sku", "time": "ordered_at", "weight": "quantity"}
STANDARD_NAMES = {"user": "user_id", "item": "item_id"}


def add_frames(dataset, *frames):
    """Return `dataset` with the events of each of `frames` added in turn."""
    for frame in frames:
        table = frame if isinstance(frame, Table) else Table.from_frame(frame, "update")
        log, user_ids = add_events(dataset.log, table, dataset.users.ids, dataset.items.ids)
        dataset = replace(dataset, log=log, users=replace(dataset.users, ids=user_ids))
    return dataset


def list_events(dataset, *array_names):
    """Return each user's events in order, as tuples of the item id and the named arrays' values."""
    histories = dataset.log.histories
    arrays = [getattr(histories, name).tolist() for name in array_names]
    events = list(zip(dataset.items.ids[histories.items], *arrays, strict=True))
    ranges = zip(dataset.users.ids, histories.starts, histories.ends, strict=True)
    return {user_id: events[start:end] for user_id, start, end in ranges}


def make_update(**columns):
    return pd.DataFrame({"user_id": ["00042"], "item_id": "z", "time": APRIL_2} | columns)


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    """A dataset with its own column names, day-first dates and zero-padded user ids."""
    directory = tmp_path_factory.mktemp("orders")
    rows = [
        ("00042", "x", "13/01/2024", 1),
        ("00042", "y", "01/03/2024", 3),
        ("00007", "z", "01/04/2024", 3),
    ]
    prepare(pd.DataFrame(rows, columns=list(TRAINING_NAMES.values())), directory, **TRAINING_NAMES)
    return load_dataset(directory)


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    frame = pd.DataFrame({"user": "a", "item": list("xyz"), "kind": ["buy", "cart", "cart"]})
    directory = tmp_path_factory.mktemp("typed")
    flags = {"event_type": "kind", "target_events": "buy", "event_weights": "buy=5"}
    prepare(frame, directory, user="user", item="item", **flags)
    return load_dataset(directory)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"split": "last-event"},
        {"keep_row_order": True},
        {"split": "random"},
        {"test_from": START_TIMESTAMP + 50 * SECONDS_PER_DAY},
        {"target_events": "buy", "event_weights": "buy=2"},
    ],
)
def test_added_days_equal_preprocessing_entire_log(tmp_path, flags):
    frame = generate_shop_log(60, 40).drop(columns="title")
    repeats = frame[::2].assign(time=lambda rows: rows["time"] + 600)
    frame = pd.concat([frame, repeats]).sort_values("time", kind="stable")
    if "target_events" in flags:
        frame["event_type"] = np.random.default_rng(0).choice(["view", "buy"], len(frame))
    cutoffs = [
        START_TIMESTAMP + 70 * SECONDS_PER_DAY + 300,
        START_TIMESTAMP + 85 * SECONDS_PER_DAY + 300,
    ]  # within sessions
    old, first, second = (
        rows for _, rows in frame.groupby(np.searchsorted(cutoffs, frame["time"]))
    )
    # Adding nothing restores time order, in which a random split does not store its events.
    expected = add_frames(prepare_frame(tmp_path / "entire", frame, **flags), frame[:0])
    initial = prepare_frame(tmp_path / "initial", old, **flags)
    arrays = ["times"]
    if flags.get("split") != "last-event":  # that split drops weights around held-out events
        arrays.append("ratings")
    for updates in ([first, second], [first, first, second, second, first, frame]):
        assert list_events(add_frames(initial, *updates), *arrays) == list_events(expected, *arrays)


@pytest.mark.parametrize("split", ["last-event", "last-visit", "random"])
@settings(max_examples=12)
@given(WEIGHTED_ROWS, WEIGHTED_ROWS, st.integers(0, 3), st.booleans())
def test_adding_day_twice_changes_nothing(tmp_path, split, rows, new_rows, gap, has_times):
    dataset = prepare_rows(tmp_path, rows, split=split, visit_gap=gap)
    day = pd.DataFrame(new_rows, columns=WEIGHTED_COLUMNS)
    day = day.assign(time=day["time"] + 10, weight=(day["weight"] - 2) / 10)
    day = day if has_times else day.drop(columns="time")
    once = add_frames(dataset, day)
    twice = add_frames(once, day)
    assert list_events(twice, "times", "ratings") == list_events(once, "times", "ratings")
    np.testing.assert_equal(
        twice.log.histories.get_seen_pairs(), once.log.histories.get_seen_pairs()
    )


@pytest.mark.parametrize("has_times", [False, True])
def test_rows_follow_untimed_log_once(tmp_path, has_times):
    frame = generate_shop_log(60, 40).sort_values("time")[["user", "item"]]
    expected = prepare_frame(tmp_path / "entire", frame, split="last-event")
    initial = prepare_frame(tmp_path / "initial", frame[:800], split="last-event")
    day = frame[800:]
    if has_times:
        day = day.assign(time=START_TIMESTAMP + np.arange(len(day)))[::-1]
    assert list_events(add_frames(initial, day, day), "times") == list_events(expected, "times")


@pytest.fixture
def untimed(tmp_path):
    frame = pd.DataFrame({"user": list("aabbcc"), "item": list("xyyzzx")})
    return prepare_frame(tmp_path, frame, split="last-event")


def make_untimed_update(users, items):
    return pd.DataFrame({"user": list(users), "item": list(items)})


def join_item_ids(dataset):
    return ["".join(item for (item,) in events) for events in list_events(dataset).values()]


def test_untimed_day_is_skipped_after_later_day_and_reload(untimed, caplog):
    monday = make_untimed_update("aba", "zxx")
    updated = add_frames(untimed, monday, make_untimed_update("ab", "yy"))
    log = Log.from_state(updated.log.to_state(), updated.log.num_items)
    actual = add_frames(replace(updated, log=log), monday.sort_values("user", kind="stable"))
    assert join_item_ids(actual) == ["xyzxy", "yzxy", "zx"]
    assert "skipped 3 rows without times" in caplog.text


def test_untimed_repeat_of_latest_item_is_added_among_new_rows(untimed):
    actual = add_frames(untimed, make_untimed_update("abc", "yxy"))
    assert join_item_ids(actual) == ["xyy", "yzx", "zxy"]


def test_second_untimed_export_adds_only_its_late_rows(untimed):
    exports = [make_untimed_update("ab", "zx"), make_untimed_update("abc", "zxy")]
    assert join_item_ids(add_frames(untimed, *exports)) == ["xyz", "yzx", "zxy"]


@pytest.mark.parametrize("names", [STANDARD_NAMES, TRAINING_NAMES, TRAINING_NAMES | STANDARD_NAMES])
def test_training_and_standard_column_names_are_accepted(orders, names):
    times = [APRIL_2, APRIL_2 + SECONDS_PER_DAY]
    frame = pd.DataFrame({"user": "00042", "item": "z", "time": times, "weight": 2})
    table = Table.from_frame(frame.rename(columns=names), "update")
    actual = list_events(add_frames(orders, table), "times", "ratings")["00042"]
    assert actual[2:] == [("z", times[0], 2), ("z", times[1], 2)]
    histories, _ = read_histories(table, orders.log, orders.items.ids)
    assert histories.times.tolist() == times


def test_movielens_column_names_are_accepted(dataset):
    frame = pd.DataFrame({"userId": ["new"], "movieId": 1, "rating": 4, "timestamp": 1_200_000_000})
    actual = list_events(add_frames(dataset, frame), "times", "ratings")
    assert actual["new"] == [("1", 1_200_000_000, 4)]


def test_missing_id_column_error_lists_accepted_names(orders):
    with pytest.raises(InputError, match="has no column 'sku' or 'item_id'"):
        add_frames(orders, make_update().rename(columns={"item_id": "product"}))


@pytest.mark.parametrize("header", ["", "user_id,item_id,time\n"])
def test_file_uses_encoding_and_column_names_of_run(tmp_path, header):
    (tmp_path / "log.csv").write_text("Hélène,x,1\nHélène,y,2\n", encoding="cp1252")
    flags = {"columns": "u,i,t", "encoding": "cp1252"}
    prepare(tmp_path / "log.csv", tmp_path, user="u", item="i", time="t", **flags)
    dataset = load_dataset(tmp_path)
    (tmp_path / "day.csv").write_text(header + "Hélène,x,3\n", encoding="cp1252")
    updated = add_frames(dataset, read_events_file(tmp_path / "day.csv", dataset.log))
    assert list_events(updated, "times") == {"Hélène": [("x", 1), ("y", 2), ("x", 3)]}


@pytest.mark.parametrize("units_per_second", [1, 1000])
@pytest.mark.parametrize(
    "time", ["2024-04-02", 20240402, "20240402", 45384, APRIL_2, 1000 * APRIL_2]
)
def test_times_are_converted_to_unit_of_run(tmp_path, units_per_second, time):
    dataset = prepare_rows(
        tmp_path, [("a", "z", units_per_second * (APRIL_2 - SECONDS_PER_DAY), 1)]
    )
    actual = list_events(add_frames(dataset, make_update(time=time)), "times")
    assert actual["00042"] == [("z", units_per_second * APRIL_2)]


def test_ambiguous_date_uses_order_of_run(orders):
    actual = list_events(add_frames(orders, make_update(time="02/04/2024")), "times")
    assert actual["00042"][-1] == ("z", APRIL_2)


@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize("time", [1000 * APRIL_2, 45384, 20240402, 0, 7])
def test_row_in_another_unit_is_rejected(orders, has_schema, time):
    log = orders.log if has_schema else replace(orders.log, schema=None)
    frame = pd.DataFrame({"user_id": "00042", "item_id": "z", "time": [APRIL_2, APRIL_2, time]})
    with pytest.raises(InputError, match="row 3, column 'time'"):
        add_frames(replace(orders, log=log), frame)


@pytest.mark.parametrize("time", ["1970-01-01", "2999-01-01", 5])
def test_time_far_outside_run_is_rejected(orders, time):
    with pytest.raises(InputError, match="far outside .* 2024-01-13 to 2024-04-01"):
        add_frames(orders, make_update(time=time))


def test_date_is_rejected_by_run_with_plain_numbers(tmp_path):
    dataset = prepare_rows(tmp_path, [("a", "z", 1, 1), ("a", "y", 12, 1)])
    assert list_events(add_frames(dataset, make_update(time=13)), "times")["00042"] == [("z", 13)]
    with pytest.raises(InputError, match="far outside .* 1 to 12"):
        add_frames(dataset, make_update(time="2024-04-02"))


def test_missing_time_column_is_reported(orders, caplog):
    updated = add_frames(orders, make_update().drop(columns="time"))
    assert "update: has no time column ('ordered_at' or 'time')" in caplog.text
    assert list_events(updated)["00042"] == [("x",), ("y",), ("z",)]


def test_integer_id_matches_zero_padded_user(orders):
    assert list_events(add_frames(orders, make_update(user_id=[42]))) == {
        "00007": [("z",)],
        "00042": [("x",), ("y",), ("z",)],
    }


def test_additions_and_skipped_rows_are_reported(orders, caplog):
    add_frames(orders, make_update(user_id=["00042", "new", "new"], item_id=["z", "z", "gone"]))
    assert "adds 2 events and 1 new users" in caplog.text
    assert "skipped 1 rows with an unknown item ('gone')" in caplog.text


@pytest.mark.parametrize("user_id", ["00042", "new"])
def test_negative_weight_is_seen_and_not_an_event(orders, user_id):
    frame = make_update(user_id=[user_id], weight=-1)
    updated = add_frames(orders, frame, make_update(user_id=["other"]))
    seen_ids = get_seen_ids(updated.log.histories, orders.items.ids)
    assert "z" in seen_ids[updated.users.ids.get_loc(user_id)]
    assert ("z",) not in list_events(updated)[user_id]
    histories, _ = read_histories(Table.from_frame(frame, "carts"), orders.log, orders.items.ids)
    assert histories.lengths.tolist() == [0]
    assert get_seen_ids(histories, orders.items.ids) == [{"z"}]


@pytest.mark.parametrize("column", ["kind", "event_type"])
def test_updates_and_histories_carry_types(typed, column):
    frame = pd.DataFrame({"user": "a", "item": ["z", "y"], column: ["BUY", "cart"]})
    updated = add_frames(typed, frame)
    assert list_events(updated, "types", "ratings")["a"][3:] == [("z", 0, 5), ("y", 1, 1)]
    assert get_seen_ids(updated.log.histories, typed.items.ids) == [{"x", "z"}]
    histories, _ = read_histories(Table.from_frame(frame, "carts"), typed.log, typed.items.ids)
    assert histories.types.tolist() == [0, 1]
    assert get_seen_ids(histories, typed.items.ids) == [{"z"}]


def test_rows_without_type_are_reported_and_taken_as_targets(typed, caplog):
    updated = add_frames(typed, pd.DataFrame({"user": ["a"], "item": "z"}))
    assert "its rows are taken as 'buy' events" in caplog.text
    assert get_seen_ids(updated.log.histories, typed.items.ids) == [{"x", "z"}]


def test_unknown_event_type_is_rejected(typed):
    with pytest.raises(InputError, match="unknown event types 'share'; expected 'buy', 'cart'"):
        add_frames(typed, pd.DataFrame({"user": ["a"], "item": "z", "kind": "share"}))
