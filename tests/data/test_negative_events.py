"""An event with a negative weight is not trained on, and counts as seen from its time on."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from split_helpers import (
    ITEMS,
    TIMES,
    USERS,
    WEIGHTED_COLUMNS,
    WEIGHTED_ROWS,
    get_item_parts,
    get_parts,
    get_seen_ids,
    prepare_frame,
    prepare_rows,
)

from pinsage.data.protocol import SPLITS

# User a has v and w for training, x for validation and y for the test.
PURCHASES = [("a", item, 10 * index, 1) for index, item in enumerate("vwxy")] + [("b", "z", 0, 1)]
NEGATIVE_ROWS = st.lists(st.tuples(USERS, ITEMS, TIMES, st.just(-1)), min_size=1, max_size=10)


def get_seen_by_stage(dataset):
    """Return user a's seen items at validation, at the test and in serving, as sorted strings."""
    log = dataset.log
    stages = [log.get_held_out("val")[0], log.get_held_out("test")[0], log.histories]
    return ["".join(sorted(get_seen_ids(stage, dataset.items.ids)[0])) for stage in stages]


@pytest.mark.parametrize("split", ["last-event", "last-visit"])
@pytest.mark.parametrize(
    ("item", "time", "expected"),
    [
        pytest.param("z", 15, ["vwz", "vwxz", "vwxyz"], id="before validation"),
        pytest.param("z", 25, ["vw", "vwxz", "vwxyz"], id="before the test"),
        pytest.param("z", 30, ["vw", "vwx", "vwxyz"], id="tied with the test"),
        pytest.param("y", 35, ["vw", "vwx", "vwxy"], id="return of the test item"),
        pytest.param("y", 5, ["vwy", "vwxy", "vwxy"], id="purchase after a return"),
    ],
)
def test_negative_event_is_seen_from_its_time_on(tmp_path, split, item, time, expected):
    dataset = prepare_rows(tmp_path, [*PURCHASES, ("a", item, time, -1)], split=split)
    assert get_seen_by_stage(dataset) == expected


def test_negative_event_in_test_period_is_hidden(tmp_path):
    dataset = prepare_rows(tmp_path, [*PURCHASES, ("a", "z", 27, -1)], test_from=25)
    assert get_seen_by_stage(dataset) == ["vw", "vwx", "vwxyz"]


def test_untimed_negative_event_is_seen_from_its_row_on(tmp_path):
    rows = [*PURCHASES[:3], ("a", "z", 0, -1), *PURCHASES[3:]]
    dataset = prepare_frame(
        tmp_path, pd.DataFrame(rows, columns=WEIGHTED_COLUMNS).drop(columns="time")
    )
    assert get_seen_by_stage(dataset) == ["vw", "vwxz", "vwxyz"]


def test_random_split_hides_returns_of_held_out_items(tmp_path):
    returns = [("a", item, 50, -1) for item in "vwxyz"]
    dataset = prepare_rows(tmp_path, PURCHASES + returns, split="random")
    train, val, _ = get_item_parts(dataset, "a")
    expected = ["".join(sorted(items)) for items in (train + "z", train + val + "z", "vwxyz")]
    assert get_seen_by_stage(dataset) == expected


@pytest.mark.parametrize("split", SPLITS)
@settings(max_examples=12)
@given(WEIGHTED_ROWS, NEGATIVE_ROWS)
def test_negative_events_change_no_other_event(tmp_path, split, rows, negative_rows):
    expected = get_parts(prepare_rows(tmp_path, rows, split=split))
    dataset = prepare_rows(tmp_path, rows + negative_rows, split=split)
    actual = get_parts(dataset)
    assert {user: parts for user, parts in actual.items() if any(parts)} == expected
    assert dataset.log.train.negatives is None

    catalog = {row[1] for row in rows}
    seen_ids = get_seen_ids(dataset.log.histories, dataset.items.ids)
    for user, actual_seen in zip(dataset.users.ids, seen_ids, strict=True):
        assert actual_seen == {row[1] for row in rows + negative_rows if row[0] == user} & catalog


def test_user_with_only_negative_events_has_empty_history(tmp_path):
    dataset = prepare_rows(tmp_path, [*PURCHASES, ("c", "z", 1, -1)])
    history = dataset.log.histories[np.array([dataset.users.ids.get_loc("c")])]
    assert history.lengths.tolist() == [0]
    assert get_seen_ids(history, dataset.items.ids) == [{"z"}]
