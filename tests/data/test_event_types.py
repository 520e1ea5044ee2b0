"""Event types: only target events are scored, and nothing that reveals them is known."""

import numpy as np
import pandas as pd
import pytest
from helpers import SECONDS_PER_DAY, START_TIMESTAMP, get_error_message, preprocess_log
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import ITEMS, TIMES, USERS, get_parts, get_seen_ids, prepare_frame

import process_interactions
from pinsage.data.protocol import SPLITS
from pinsage.system.safe_pickle import load_pickle

COLUMNS = ["user", "item", "time", "event_type"]
TYPED_ROWS = st.lists(
    st.tuples(USERS, ITEMS, TIMES, st.sampled_from(["view", "cart", "buy"])), max_size=40
).map(lambda rows: [*rows, ("a", "w", 5, "buy")])
SHOP_ROWS = [
    ("a", "v", 0, "view"),
    ("a", "w", 1, "buy"),
    ("a", "x", 10, "cart"),
    ("a", "v", 11, "buy"),
    ("a", "z", 20, "cart"),
    ("a", "x", 30, "view"),
    ("a", "y", 31, "cart"),
    ("a", "y", 32, "buy"),
    ("a", "z", 40, "view"),
]


def prepare_typed_rows(directory, rows, **flags):
    return prepare_frame(
        directory, pd.DataFrame(rows, columns=COLUMNS), target_events="buy", **flags
    )


def get_part_times(dataset, user_id="a"):
    return [[event[1] for event in part] for part in get_parts(dataset)[user_id]]


def get_target_ids(dataset, split):
    _, targets = dataset.log.get_held_out(split)
    return list(dataset.items.ids[targets.compact().items])


def test_last_visit_hides_last_purchase_session_and_later_events(tmp_path):
    dataset = prepare_typed_rows(tmp_path, SHOP_ROWS, visit_gap=2)
    assert get_part_times(dataset) == [[0, 1], [10, 11, 20], [30, 31, 32, 40]]
    assert get_target_ids(dataset, "val") == ["v"]
    assert get_target_ids(dataset, "test") == ["y"]
    assert dataset.log.get_held_out("test")[0].query_times.tolist() == [30]
    assert load_pickle(tmp_path / "data.pkl")["test-matrix"].nnz == 1


def test_last_event_hides_cart_of_held_out_purchase(tmp_path):
    dataset = prepare_typed_rows(tmp_path, SHOP_ROWS, visit_gap=2, split="last-event")
    assert get_part_times(dataset) == [[0, 1, 10], [11, 20, 30], [31, 32, 40]]


def test_test_from_scores_only_target_events(tmp_path):
    dataset = prepare_typed_rows(tmp_path, SHOP_ROWS, test_from=25)
    assert get_part_times(dataset) == [[0, 1], [10, 11, 20], [30, 31, 32, 40]]
    assert get_target_ids(dataset, "test") == ["y"]


def test_test_file_without_types_holds_target_events(tmp_path):
    test = pd.DataFrame({"user": "a", "item": ["y", "z"]})
    dataset = prepare_typed_rows(tmp_path, SHOP_ROWS, visit_gap=2, test=test)
    assert sorted(get_target_ids(dataset, "test")) == ["y", "z"]
    # The purchase of y is the test event itself, and its cart goes with it. The cart of z stays.
    assert get_part_times(dataset)[:2] == [[0, 1], [10, 11, 20, 30, 40]]


def test_only_target_events_count_as_seen(tmp_path):
    dataset = prepare_typed_rows(tmp_path, SHOP_ROWS, visit_gap=2)
    assert get_seen_ids(dataset.log.histories, dataset.items.ids) == [{"v", "w", "y"}]
    assert get_seen_ids(dataset.log.get_history("val"), dataset.items.ids) == [{"w"}]


@pytest.mark.parametrize("split", SPLITS)
@settings(max_examples=12)
@given(TYPED_ROWS, st.integers(0, 3))
def test_split_keeps_types_apart_and_starts_held_out_parts_with_targets(tmp_path, split, rows, gap):
    dataset = prepare_typed_rows(tmp_path, rows, split=split, visit_gap=gap)
    for user, (train, val, test) in get_parts(dataset).items():
        expected = {(item, event_type) for user_id, item, _, event_type in rows if user_id == user}
        assert {(item, event_type) for item, _, event_type in train + val + test} == expected
        assert train
        for part in filter(None, (val, test)):
            assert "buy" in [event[2] for event in part]


@pytest.mark.parametrize("split", ["last-event", "last-visit"])
@settings(max_examples=12)
@given(TYPED_ROWS, st.integers(0, 3))
def test_ordered_split_hides_same_session_events_of_target(tmp_path, split, rows, gap):
    dataset = prepare_typed_rows(tmp_path, rows, split=split, visit_gap=gap)
    for train, val, test in get_parts(dataset).values():
        for known, held_out in [(train, val), (train + val, test)]:
            for item, time, event_type in held_out:
                assert time > max(event[1] for event in known)
                if event_type == "buy":
                    recent = [event for event in known if time - event[1] <= gap]
                    assert item not in [event[0] for event in recent]


@given(TYPED_ROWS)
def test_random_split_hides_all_events_of_target_item(tmp_path, rows):
    for parts in get_parts(prepare_typed_rows(tmp_path, rows, split="random")).values():
        item_sets = [{event[0] for event in part} for part in parts]
        assert sum(map(len, item_sets)) == len(set.union(*item_sets))
        assert max(map(len, item_sets[1:])) <= 1


def test_untimed_log_hides_cart_of_held_out_purchase(tmp_path):
    frame = pd.DataFrame(SHOP_ROWS, columns=COLUMNS).drop(columns="time")
    dataset = prepare_frame(tmp_path, frame, target_events="buy")
    assert get_part_times(dataset)[2] == [6, 7, 8]


def test_users_with_one_purchase_session_provide_validation_or_test(tmp_path):
    rows = [
        (user, (user + day) % 7, START_TIMESTAMP + day * SECONDS_PER_DAY, event_type)
        for user in range(50)
        for day, event_type in enumerate(["view", "view", "buy"])
    ]
    log = prepare_typed_rows(tmp_path, rows).log
    assert (log.num_val.sum(), log.num_test.sum()) == (10, 40)


@pytest.mark.parametrize("event_weights", ["Cart=3, buy=5", {"cart": 3, "buy": 5}])
def test_event_weights_multiply_row_weights(tmp_path, event_weights):
    frame = pd.DataFrame(SHOP_ROWS[:3], columns=COLUMNS).assign(weight=[2, 1, 2])
    log = prepare_frame(tmp_path, frame, target_events="buy", event_weights=event_weights).log
    assert log.weighted
    assert log.histories.ratings.tolist() == [2, 5, 6]


def test_type_with_negative_weight_is_seen_and_not_trained_on(tmp_path):
    rows = [*SHOP_ROWS, ("a", "z", 41, "dislike")]
    dataset = prepare_typed_rows(tmp_path, rows, event_weights="dislike=-1")
    assert len(dataset.log.histories.items) == len(SHOP_ROWS)
    assert get_seen_ids(dataset.log.histories, dataset.items.ids) == [{"v", "w", "y", "z"}]


@pytest.mark.parametrize("targets", [["cart,buy"], ["Cart", "BUY"]])
def test_several_target_types_are_accepted(tmp_path, targets):
    frame = pd.DataFrame(SHOP_ROWS, columns=COLUMNS)
    log = preprocess_log(
        tmp_path, frame, "--event-type", "event_type", "--target-events", *targets
    ).log
    assert log.event_types == ("buy", "cart", "view")
    np.testing.assert_array_equal(log.histories.is_target, frame["event_type"] != "view")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--target-events buy", "--target-events requires --event-type"),
        ("--event-weights buy=1", "--event-weights requires --event-type"),
        ("--event-type e", "requires --target-events; the log's event types are 'buy', 'view'"),
        ("--event-type e --target-events order", "--target-events: no event has the type 'order'"),
        ("--event-type e --target-events buy --event-weights cart=2", "the type 'cart'"),
        ("--event-type e --target-events buy --event-weights buy", "got 'buy'"),
        ("--event-type e --target-events buy --event-weights buy=x", "got 'buy=x'"),
        ("--event-type e --target-events buy --event-weights buy=1,buy=2", "each type once"),
        ("--event-type e --target-events buy --event-weights buy=-1", "negative weight"),
    ],
)
def test_invalid_event_flags_are_rejected(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("user,item,e\na,x,view\na,y,buy\n")
    arguments = f"log.csv out --user user --item item {flags}".split()
    assert expected in get_error_message(process_interactions, *arguments)
    assert not (tmp_path / "out").exists()
