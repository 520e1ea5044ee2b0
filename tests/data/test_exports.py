"""Logs and items tables as other programs export them."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_item_sequences, preprocess_log

from pinsage.data.columns import Column
from pinsage.data.dataset import load_dataset
from pinsage.data.items import build_item_frame, extract_catalog
from pinsage.io.table import Table
from pinsage.system.console import InputError
from process_interactions import prepare

LOG = "user,item\n1,10\n1,11\n2,11\n2,12\n"
EVENTS = pd.DataFrame({"user": [1, 1, 2, 2], "item": [10, 11, 11, 12]})
SEQUENCES = {"1": ["10", "11"], "2": ["11", "12"]}


def build_dataset(events, directory, **options):
    prepare(events, directory / "out", user="user", item="item", split="last-event", **options)
    return load_dataset(directory / "out")


def test_float_ids_match_across_tables(tmp_path, capsys):
    events = pd.DataFrame(
        {"user": ["1.0", "1", "NULL", "2", "2"], "item": [10, 11, 11, np.nan, 11]}
    )
    (tmp_path / "items.csv").write_text("item,title\n10.0,a\n11,b\n12.0,c\nNA,x\nNA,y\n")
    (tmp_path / "vectors.csv").write_text("item,x\n10,1\n11.0,2\n12.0,3\n")
    (tmp_path / "test.csv").write_text("user,item\n2.0,12.0\n")
    paths = {name: tmp_path / f"{name}.csv" for name in ("items", "vectors", "test")}
    dataset = build_dataset(events, tmp_path, text="title", **paths)
    assert get_item_sequences(dataset) == SEQUENCES
    assert "2 with no user or item" in capsys.readouterr().out
    assert dataset.items.titles == ["a", "b", "c"]
    assert dataset.items.values["vectors"].tolist() == [[1], [2], [3]]


def test_hidden_subdirectories_are_skipped(tmp_path):
    texts = {"day=1/a.csv": LOG, "_temporary/0/a.csv": LOG + "3,3\n", ".copies/a.csv": LOG}
    for name, text in texts.items():
        (tmp_path / ".log" / name).parent.mkdir(parents=True)
        (tmp_path / ".log" / name).write_text(text)
    assert get_item_sequences(build_dataset(tmp_path / ".log", tmp_path)) == SEQUENCES


def test_columns_name_a_log_without_header(tmp_path):
    (tmp_path / "log.txt").write_text("1 10\n1 11\n2 11\n2 12\n")
    assert (
        get_item_sequences(build_dataset(tmp_path / "log.txt", tmp_path, columns="user,item"))
        == SEQUENCES
    )


def test_columns_never_turn_header_into_event(tmp_path):
    (tmp_path / "log.txt").write_text(LOG.replace("user", "customer"))
    with pytest.raises(InputError, match="row 1: looks like a header"):
        build_dataset(tmp_path / "log.txt", tmp_path, columns="user,item")


def test_log_and_test_file_may_be_adjacency_lists(tmp_path):
    (tmp_path / "train.txt").write_text("1 10\n2 11 12\n3 10 11 12\n4\n")
    (tmp_path / "test.txt").write_text("1 11 12\n2 10\n3 \n")
    options = {"columns": "user,item", "test": tmp_path / "test.txt"}
    dataset = build_dataset(tmp_path / "train.txt", tmp_path, **options)
    item_sets = {user: set(items) for user, items in get_item_sequences(dataset).items()}
    assert item_sets == {user: {"10", "11", "12"} for user in "123"}
    assert dataset.log.num_test.tolist() == [2, 1, 0]


def test_unused_frame_columns_are_ignored(tmp_path):
    class Unprintable:
        def __str__(self):
            raise AssertionError("an unused column was converted")

    events = EVENTS.assign(extra=Unprintable())
    items = pd.DataFrame({"item": [10], "title": "a", "extra": Unprintable()})
    assert (
        get_item_sequences(build_dataset(events, tmp_path, items=items, text="title")) == SEQUENCES
    )


def test_labels_are_collected_from_all_rows_of_item(tmp_path, capsys):
    text = "item;genre\n10;Мир, War\n11;['War']\n10;Drama\n12;\n"
    (tmp_path / "items.csv").write_text(text, "koi8-r")
    flags = ["--category", "genre", "--label-separator", ",", "--encoding", "koi8-r"]
    items = preprocess_log(tmp_path, LOG, "--items", tmp_path / "items.csv", *flags).items
    assert items.columns == [Column("genre", "tags", ["Drama", "War", "Мир"], ",")]
    assert items.values["genre"].tolist() == [[1, 1, 1], [0, 1, 0], [0, 0, 0]]
    assert "items.csv: read as koi8-r" in capsys.readouterr().out


VARIANTS = pd.DataFrame(
    {
        "item": [10, 10, 11, 11],
        "title": ["Mug", None, None, "Pot"],
        "price": [4.5, 6.5, 2, 2],
        "color": ["red", "blue", "red", "red"],
    }
)


def test_first_value_of_variant_rows_is_used_and_conflicts_are_reported(tmp_path, capsys):
    items = build_dataset(EVENTS, tmp_path, items=VARIANTS, text="title", numeric="price").items
    assert items.titles == ["Mug", "Pot", ""]
    np.testing.assert_equal(items.values["price"], [4.5, 2, np.nan])
    assert "1 items have conflicting values of 'price' ('10')" in capsys.readouterr().out


def test_extract_catalog_merges_variant_rows():
    columns = [Column("title", "text"), Column("price", "number"), Column("color", "tags")]
    catalog = extract_catalog(Table.from_frame(VARIANTS, "catalog"), "item", columns)
    assert catalog.to_dict("index") == {
        "10": {"title": "Mug", "price": 4.5, "color": "red|blue"},
        "11": {"title": "Pot", "price": 2, "color": "red"},
    }


def test_item_columns_name_an_items_table_without_header(tmp_path):
    (tmp_path / "items.tsv").write_text("10\tRed mug\n11\tOak tray\n12\tHat\n")
    flags = ["--items", tmp_path / "items.tsv", "--text", "title", "--item-columns", "item,title"]
    assert preprocess_log(tmp_path, LOG, *flags).items.titles == ["Red mug", "Oak tray", "Hat"]


def test_items_table_without_header_error_names_item_columns(tmp_path):
    (tmp_path / "items.tsv").write_text("10\tRed mug\n")
    with pytest.raises(InputError, match="no header needs --item-columns"):
        build_dataset(EVENTS, tmp_path, items=tmp_path / "items.tsv", text="title")


def test_each_vectors_flag_adds_a_feature(tmp_path):
    np.savez(tmp_path / "image.npz", ids=[12, 10, 11], vectors=[[5, 6], [1, 2], [3, 4]])
    (tmp_path / "text.csv").write_text("item,x\n11,7\n")
    flags = ["--vectors", tmp_path / "image.npz", "--vectors", tmp_path / "text.csv"]
    expected = {"vectors": [[1, 2], [3, 4], [5, 6]], "vectors_2": [[np.nan], [7], [np.nan]]}
    np.testing.assert_equal(preprocess_log(tmp_path, LOG, *flags).items.values, expected)


def test_vectors_may_be_frame_with_escaped_ids(tmp_path):
    events = EVENTS.assign(item=["-a", "b", "b", "=c"])
    vectors = pd.DataFrame([[1.0], [2], [3]], ["'-a", "b", "'=c"])
    items = build_dataset(events, tmp_path, vectors=vectors).items
    assert dict(zip(items.ids, items.values["vectors"][:, 0], strict=True)) == {
        "-a": 1,
        "b": 2,
        "=c": 3,
    }


def test_item_frame_has_readable_features(tmp_path):
    items = pd.DataFrame({"item": [10, 11], "name": ["Mug", "Pot"], "price": [4.5, None]})
    items = items.assign(title=["Mr", ""], tags=["b|a", "a"])
    options = {"text": "name", "category": ["title", "tags"], "numeric": "price"}
    vectors = pd.DataFrame([[1.0]], [10])
    dataset = build_dataset(EVENTS, tmp_path, items=items, vectors=vectors, **options)
    expected = {
        "item_id": ["10", "11", "12"],
        "title": ["Mug", "Pot", ""],
        "name": ["Mug", "Pot", ""],
        "title_feature": ["Mr", None, None],
        "tags": ["a|b", "a", None],
        "price": [4.5, None, None],
    }
    pd.testing.assert_frame_equal(build_item_frame(dataset.items), pd.DataFrame(expected))
