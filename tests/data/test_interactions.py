"""process_interactions.py, from a log to a dataset directory."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SMALL_CONFIG,
    call_script,
    get_dataset_contents,
    get_error_message,
    get_item_sequences,
    preprocess_log,
    read_dataset_bytes,
)

import process_interactions
from benchmarks.generate import generate_interactions
from pinsage.data.dataset import load_dataset
from pinsage.system import capacity
from recommender import Recommender
from train import train

ID_FLAGS = ["--user", "user", "--item", "item"]
AUDIO_FEATURES = [
    *("instrumentalness", "liveness", "speechiness", "danceability", "valence", "loudness"),
    *("tempo", "acousticness", "energy"),
]


def test_untimed_rows_are_events_and_dropped_rows_are_counted(tmp_path, capsys):
    log = "user,item,w\na,7,1\na,007,2\n,7,1\nb,,1\na,7,-1\na,7,0\na,85123A,3\n"
    dataset = preprocess_log(tmp_path, log, "--weight", "w")
    assert get_item_sequences(dataset) == {"a": ["7", "007", "7", "85123A"]}
    assert dataset.log.histories.ratings.tolist() == [1, 2, 0, 3]
    summary = capsys.readouterr().out
    assert "7 rows: dropped 1 with a negative weight, 2 with no user or item" in summary
    assert "the first row is taken as the oldest" in summary


def test_timed_log_uses_earliest_attribute_value(tmp_path):
    log = "user,item,t,name\na,1,5,Cup\nb,1,2,Mug\nc,1,9,Mug\n"
    assert preprocess_log(tmp_path, log, "--time", "t", "--text", "name").items.titles == ["Mug"]


def test_untimed_log_uses_first_attribute_value_and_reports_conflicts(tmp_path, capsys):
    log = "user,item,name\na,1,\nb,1,Mug\nc,1,Cup\nc,2,Pot\n"
    assert preprocess_log(tmp_path, log, "--text", "name").items.titles == ["Mug", "Pot"]
    assert "1 items have conflicting values of 'name' ('1')" in capsys.readouterr().out


def test_frames_give_same_dataset_as_files(tmp_path):
    log = generate_interactions(600, 100)
    items = pd.DataFrame({"item": range(100), "name": [f"n{index}" for index in range(100)]})
    frames = {"events": log[:500], "items": items, "test": log[500:]}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    flags = [*ID_FLAGS, "--time", "time", "--text", "name"]
    flags += ["--items", tmp_path / "items.csv", "--test", tmp_path / "test.csv"]
    call_script(process_interactions, tmp_path / "events.csv", tmp_path / "files", *flags)

    columns = {"user": "user", "item": "item", "time": "time", "text": "name"}
    process_interactions.prepare(out=tmp_path / "frames", **columns, **frames)
    assert read_dataset_bytes(tmp_path / "frames") == read_dataset_bytes(tmp_path / "files")


def test_labels_match_in_any_case_and_unicode_form(tmp_path):
    log = "user,item,c\na,1,Café\na,2,CAFE\u0301\na,3,Café\na,4,bar\n"
    items = preprocess_log(tmp_path, log, "--category", "c").items
    assert items.columns[0].vocabulary == ["bar", "Café"]
    assert items.values["c"].tolist() == [1, 1, 1, 0]


def test_item_missing_from_item_files_keeps_its_events(tmp_path):
    (tmp_path / "items.csv").write_text("sku,price,kind\nz,3,big\nunsold,1,big\nx,,small\n")
    np.savez(tmp_path / "v.npz", ids=["y", "z"], vectors=[[1.0, 2], [3, 4]])
    flags = [
        "--items",
        tmp_path / "items.csv",
        "--item-key",
        "sku",
        "--vectors",
        tmp_path / "v.npz",
    ]
    flags += ["--numeric", "price", "--category", "kind"]
    dataset = preprocess_log(tmp_path, "user,item\na,x\na,y\na,z\n", *flags)
    assert get_item_sequences(dataset) == {"a": ["x", "y", "z"]}
    assert list(dataset.items.ids) == ["z", "x", "y"]
    expected = {
        "kind": [0, 1, -1],
        "price": [3, np.nan, np.nan],
        "vectors": [[3, 4], [np.nan, np.nan], [1, 2]],
    }
    np.testing.assert_equal(dataset.items.values, expected)


def write_parquet(log, path):
    log.assign(time=pd.to_datetime(log["time"], unit="s"), item=log["item"] * 1.0).to_parquet(path)


def write_zipped_parts(log, path):
    path.mkdir()
    for index, start in enumerate(range(0, len(log), 50)):
        log[start : start + 50].to_csv(path / f"part.{index}.csv.zip", index=False)


def write_hive_partitions(log, path):
    log.to_parquet(path, partition_cols=["user"])


@pytest.mark.parametrize("write_log", [write_parquet, write_zipped_parts, write_hive_partitions])
def test_other_formats_give_same_dataset_as_csv(tmp_path, write_log):
    log = generate_interactions(600, 100)
    expected = get_dataset_contents(preprocess_log(tmp_path, log, "--time", "time"))
    write_log(log, tmp_path / "source")
    call_script(
        process_interactions, tmp_path / "source", tmp_path / "out", *ID_FLAGS, "--time", "time"
    )
    assert get_dataset_contents(load_dataset(tmp_path / "out")) == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--time", "when"], "no column 'when'; its columns are 'user', 'item', 'w', 't'"),
        (["--time", "t"], "log.csv, row 2, column 't': '' is missing"),
        (["--text", "w", "--numeric", "w"], "'w' is used twice"),
        (["--encoding", "cp1525"], "--encoding must name a text encoding"),
    ],
)
def test_invalid_input_is_named_and_writes_nothing(tmp_path, flags, cause):
    (tmp_path / "log.csv").write_text("user,item,w,t\na,1,1,\na,2,-1,5\n")
    arguments = [tmp_path / "log.csv", tmp_path / "out", *ID_FLAGS, *flags]
    assert cause in get_error_message(process_interactions, *arguments)
    assert not (tmp_path / "out").exists()


def test_log_that_exceeds_memory_is_rejected_with_estimate(tmp_path, monkeypatch):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(10**9)
    monkeypatch.setattr(capacity, "get_memory_limit", lambda: 10**9)
    message = get_error_message(process_interactions, tmp_path / "log.csv", tmp_path, *ID_FLAGS)
    assert "needs at least 3.0 GB" in message


def test_nowplaying_command_works_on_generated_file(tmp_path):
    log = generate_interactions(2000, 100)
    items = log["item"]
    rows = pd.DataFrame(
        {
            "coordinates": "",
            **{name: np.sin(items + index) for index, name in enumerate(AUDIO_FEATURES)},
            "mode": items % 2 * 1.0,
            "key": items % 12 * 1.0,
            "artist_id": items // 10,
            "place": "{'name': 'A, B'}",
            "track_id": items.map("{:032x}".format),
            "user_id": log["user"],
            "created_at": pd.to_datetime(log["time"], unit="s"),
        }
    )
    rows.to_csv(tmp_path / "features.csv", index=False)
    flags = ["--user", "user_id", "--item", "track_id", "--time", "created_at"]
    flags += ["--category", "artist_id", "mode", "key", "--numeric", *AUDIO_FEATURES]
    call_script(process_interactions, tmp_path / "features.csv", tmp_path, *flags)

    recommender = Recommender.load(train(tmp_path, **SMALL_CONFIG))
    assert len(recommender.run.features) == 12
    assert set(recommender.recommend(user=1)["item_id"]) < set(rows["track_id"])
