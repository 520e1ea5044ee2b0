"""What `read_log` returns and rejects, before any split."""

import json

import numpy as np
import pandas as pd
import pytest

from pinsage.data.interactions import read_log
from pinsage.data.schema import ColumnSchema
from pinsage.system.console import InputError

SCHEMA = ColumnSchema("user", "item")
TIMED_SCHEMA = ColumnSchema("user", "item", "time")


def write_parts(directory, header, *texts):
    for index, text in enumerate(texts):
        (directory / f"part-{index}.csv").write_text(f"{header}\n{text}\n")
    return directory


def generate_events(user_count=100, item_count=60):
    items = np.random.default_rng(0).integers(item_count, size=5 * user_count)
    return pd.DataFrame({"user": np.arange(1, user_count + 1).repeat(5), "item": items})


def test_schema_round_trips_through_json():
    schema = ColumnSchema("a", "b", "c", labels=("d",), names=("a", "b"), time_unit=1e-3)
    assert ColumnSchema.from_state(json.loads(json.dumps(schema.to_state()))) == schema


def test_negative_events_keep_their_time_and_position_across_parts(tmp_path):
    write_parts(tmp_path, "user,item,time,qty", "a,1,5,1\na,2,6,-1\nb,1,7,2", "b,3,8,-2\nb,2,9,0")
    parsed = read_log(tmp_path, ColumnSchema("user", "item", "time", "qty"))
    assert parsed.events["timestamp"].tolist() == [5, 7, 9]
    assert parsed.negative_events.to_dict("list") == {
        "user": ["a", "b"],
        "item": ["2", "3"],
        "timestamp": [6, 8],
        "weight": [-1, -2],
        "position": [1, 2],
    }


def test_event_types_share_categories_across_parts(tmp_path):
    write_parts(tmp_path, "user,item,kind", "a,1,view\na,2, cart", "b,1,buy")
    event_types = read_log(tmp_path, ColumnSchema("user", "item", event_type="kind")).events[
        "event_type"
    ]
    assert event_types.tolist() == ["view", "cart", "buy"]
    assert event_types.cat.categories.tolist() == ["buy", "cart", "view"]


def test_event_types_match_in_any_letter_case(tmp_path):
    write_parts(tmp_path, "user,item,kind", "a,1,BUY", "b,1,buy\nb,2,buy")
    events = read_log(tmp_path, ColumnSchema("user", "item", event_type="kind")).events
    assert events["event_type"].tolist() == ["buy"] * 3


def test_missing_event_type_is_rejected(tmp_path):
    write_parts(tmp_path, "user,item,kind", "a,1,view\na,2,")
    with pytest.raises(InputError, match="row 3, column 'kind'.*needs an event type"):
        read_log(tmp_path, ColumnSchema("user", "item", event_type="kind"))


def test_date_order_of_one_part_is_reported(tmp_path):
    write_parts(tmp_path, "user,item,time", "a,1,2024-01-30", "a,2,31/01/2024")
    schema = read_log(tmp_path, TIMED_SCHEMA).schema
    assert schema == ColumnSchema("user", "item", "time", date_order="dmy", time_unit=1)


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (("31/01/2024", "01/31/2024"), "date order is dmy in .*part-0.csv and mdy in .*part-1.csv"),
        (
            (1706659200, 1706659200000),
            "part-1.csv: .* milliseconds, but .*part-0.csv are in seconds",
        ),
        ((45322, "2024-01-31"), "part-0.csv: times such as 45322 are in another unit"),
    ],
)
def test_parts_must_agree_on_date_order_and_time_unit(tmp_path, times, cause):
    write_parts(tmp_path, "user,item,time", *(f"a,1,{time}" for time in times))
    with pytest.raises(InputError, match=cause):
        read_log(tmp_path, TIMED_SCHEMA)


def test_part_before_1985_has_the_unit_of_the_others(tmp_path):
    write_parts(tmp_path, "user,item,time", "a,1,400000000", "a,2,600000000")
    assert read_log(tmp_path, TIMED_SCHEMA).schema.time_unit == 1


def test_test_pairs_must_have_time_unit_of_log():
    events = pd.DataFrame({"user": ["a"], "item": [1], "time": [1706659200]})
    schema = read_log(events, TIMED_SCHEMA).schema
    with pytest.raises(InputError, match="milliseconds, but those of the log are in seconds"):
        read_log(events.assign(time=1706659200000), schema, is_test=True)


def test_test_pairs_keep_plain_numbers_if_log_has_them():
    events = pd.DataFrame({"user": "a", "item": [1, 2], "time": [20240001, 20240099]})
    schema = read_log(events, TIMED_SCHEMA).schema
    test_events = read_log(events.assign(time=20240101), schema, is_test=True).events
    assert test_events["timestamp"].tolist() == [20240101] * 2
    with pytest.raises(InputError, match="has dates, but the log's times are plain numbers"):
        read_log(events.assign(time="2024-01-01"), schema, is_test=True)


def test_list_cells_are_events_with_their_own_times():
    rows = pd.DataFrame({"user": ["a", "b"], "item": [[4, 7], [7]], "time": [[1, 2], [3]]})
    events = read_log(rows, TIMED_SCHEMA).events
    assert events.to_dict("list") == {
        "user": list("aab"),
        "item": list("477"),
        "timestamp": [1, 2, 3],
    }


def join_items(events, lengths):
    """Return one row for each user, with the user's first items joined by spaces."""
    item_lists = events.astype(str).groupby("user")["item"].agg(list)
    cells = [" ".join(items[: lengths[i % len(lengths)]]) for i, items in enumerate(item_lists)]
    return pd.DataFrame({"user": item_lists.index, "item": cells})


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (generate_events().assign(item=range(500)), "0 of 500 items.*--item may be a row id"),
        (generate_events().assign(user="shop"), "--user may be the wrong column"),
        (generate_events().assign(item=lambda rows: rows["user"] + 900), "an order or session id"),
        (join_items(generate_events(5), [3, 4]), "lists of items"),
        (join_items(generate_events(600), [1, 3, 4]), "lists of items"),
    ],
    ids=["row ids", "one user", "order ids", "joined ids", "joined and single ids"],
)
def test_log_without_shared_items_is_rejected_with_likely_cause(events, cause):
    with pytest.raises(InputError, match=cause):
        read_log(events, SCHEMA)


def test_two_percent_of_shared_items_is_the_minimum():
    events = pd.DataFrame({"user": [*range(100), 100, 101], "item": [*range(100), 0, 1]})
    assert len(read_log(events, SCHEMA).events) == 102
    with pytest.raises(InputError, match="1 of 100 items have two users"):
        read_log(events[:-1], SCHEMA)


def test_titles_with_spaces_are_valid_item_ids():
    events = generate_events()
    events["item"] = [
        f"Toy Story {item}" if item % 2 else f"Alien {item}" for item in events["item"]
    ]
    assert read_log(events, SCHEMA).events["item"].tolist() == events["item"].tolist()


@pytest.mark.parametrize("role", ["user", "item"])
def test_dominant_id_is_named(role, capsys):
    events = generate_events()
    read_log(events, SCHEMA)
    assert "of the rows" not in capsys.readouterr().out
    events.loc[:149, role] = 999
    read_log(events, SCHEMA)
    assert f"{role} '999' has 30% of the rows" in capsys.readouterr().out
