"""Precomputed embeddings from files and DataFrames."""

import numpy as np
import pandas as pd
import pytest

from pinsage.io.vectors import read_vectors
from pinsage.io.writers import write_table
from pinsage.system.console import InputError

IDS = ["007", "b"]
VECTORS = np.array([[1, 2.5], [3, 4]], np.float32)
EXPECTED = {"007": [1, 2.5], "b": [3, 4]}
FRAMES = {
    "index": pd.DataFrame(VECTORS, IDS),
    "first column": pd.DataFrame(VECTORS, IDS).reset_index(),
    "key column last": pd.DataFrame(VECTORS).assign(item=IDS),
    "list column": pd.DataFrame({"item": IDS, "embedding": list(VECTORS)}),
    "index and list column": pd.DataFrame({"embedding": VECTORS.tolist()}, IDS),
}


def read_as_dict(source):
    return read_vectors(source, "item").T.to_dict("list")


@pytest.mark.parametrize("layout", FRAMES)
def test_frame_and_parquet_layouts_give_same_vectors(tmp_path, layout):
    frame = FRAMES[layout]
    frame.rename(columns=str).to_parquet(tmp_path / "v.parquet")
    assert read_as_dict(frame) == EXPECTED
    assert read_as_dict(tmp_path / "v.parquet") == EXPECTED


def test_default_index_holds_ids_of_float_frame():
    assert read_as_dict(pd.DataFrame(VECTORS)) == {"0": [1, 2.5], "1": [3, 4]}


def test_written_csv_round_trips(tmp_path):
    write_table(tmp_path / "v.csv", [FRAMES["first column"]])
    assert read_as_dict(tmp_path / "v.csv") == EXPECTED


def test_npz_round_trips(tmp_path):
    np.savez(tmp_path / "v.npz", ids=IDS, vectors=VECTORS)
    assert read_as_dict(tmp_path / "v.npz") == EXPECTED


def test_npz_may_have_half_precision_and_missing_vectors(tmp_path):
    vectors = np.array([[1, 2.5], [np.nan, np.nan]], np.float16)
    np.savez(tmp_path / "v.npz", ids=[5.0, 6.0], vectors=vectors)
    np.testing.assert_equal(read_as_dict(tmp_path / "v.npz"), {"5": [1, 2.5], "6": [np.nan] * 2})


@pytest.mark.parametrize(
    "text",
    ['{"id": 5.0, "v": [1, 2.5]}\n', 'id,v\n5.0,"[1, 2.5]"\nNA,"[0, 0]"\n', "id a b\n5 1 2.5\n"],
)
def test_text_formats_give_same_vectors(tmp_path, text):
    (tmp_path / "v.txt").write_text(text)
    assert read_as_dict(tmp_path / "v.txt") == {"5": [1, 2.5]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5 0.1 0.2\n6 0.3 0.4\n", "needs a header"),
        ("id,a\n5,1\n5.0,2\n", "row 3, column 'id': '5.0' has a vector already"),
        ("id,v\n5,1|2\n6,1\n", "row 3, column 'v': '1' does not have 2 numbers"),
    ],
)
def test_invalid_vector_table_is_rejected(tmp_path, text, cause):
    (tmp_path / "v.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_vectors(tmp_path / "v.txt", "id")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": np.array(IDS, object), "vectors": VECTORS}, r"Python objects.*astype\(str\)"),
        ({"ids": IDS[:1], "vectors": VECTORS}, r"got \(1,\) and \(2, 2\)"),
        ({"embeddings": VECTORS}, "needs the arrays 'ids' and 'vectors', got 'embeddings'"),
    ],
)
def test_invalid_npz_is_rejected_with_its_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "v.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_vectors(tmp_path / "v.npz", "id")
