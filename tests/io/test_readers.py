"""JSON Lines, Parquet, directories of parts, DataFrames and list cells."""

import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from table_helpers import build_table, get_rows, round_trip_file

from pinsage.io import files
from pinsage.io.readers import read_table
from pinsage.io.table import Table
from pinsage.system.console import InputError


def encode_parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


def test_json_lines_keep_ids_unchanged(tmp_path):
    text = (
        '{"id": 18446744073709551615}\n\n'
        '{"id": 1.10, "tags": ["a", "b"]}\n'
        '{"id": {"$oid": "x"}, "tags": null}\n'
    )
    rows = round_trip_file(tmp_path, text, ["id", "tags"])
    assert rows == [["18446744073709551615", ""], ["1.10", "a|b"], ["x", ""]]


@pytest.mark.parametrize(
    ("text", "row_number"),
    [('{"id": 1}\n\n{"id": ', 3), ("{u'id': 1}\n", 1), ('[{"id": 1}]', 1), ('{"id": 1}\n7', 2)],
)
def test_invalid_json_line_is_named(tmp_path, text, row_number):
    with pytest.raises(InputError, match=f"row {row_number}: is not one JSON object"):
        round_trip_file(tmp_path, text, ["id"])


def test_fields_of_nested_json_events_are_list_columns(tmp_path):
    text = '{"user": 1, "events": [{"item": 7, "time": 1}, {"item": 8, "time": 2}]}'
    assert round_trip_file(tmp_path, text, ["user", "item", "time"]) == [["1", "7|8", "1|2"]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), "00000000-0000-0000-0000-000000000005"),
        ([b"\xff\x00"], "ff00"),
        ([b"abc"], "abc"),
        ([{"x": "y"}], "y"),
        ([1e15], "1000000000000000"),
        (pa.array([Decimal(100)], pa.decimal128(38, 9)), "100"),
        (pa.array([Decimal(0)], pa.decimal128(38, 9)), "0"),
        (pa.array([Decimal(10**30)], pa.decimal128(38, 0)), str(10**30)),
        (pa.array([None], pa.decimal128(38, 9)), ""),
        (pa.array(["007"], pa.string_view()), "007"),
        (pa.array([b"007"], pa.binary_view()), "007"),
        (pa.array(["007"], pa.large_string()), "007"),
        (pa.array(["007"]).dictionary_encode(), "007"),
    ],
)
def test_parquet_ids_of_any_type_are_text(tmp_path, cells, expected):
    (tmp_path / "a").write_bytes(encode_parquet({"id": pa.concat_arrays([pa.array(cells)] * 2)}))
    table = read_table(tmp_path / "a", ["id"]).filter_rows(np.array([False, True]))
    assert table.get_ids("id").tolist() == [expected]


@pytest.mark.parametrize(
    "cells",
    [pa.repeat(7, 200_000), pa.repeat("x" * 5000, 1000), [[7] * 200_000]],
    ids=["integers", "dictionary of strings", "list"],
)
def test_parquet_expansion_is_checked_for_requested_columns(tmp_path, monkeypatch, cells):
    monkeypatch.setattr(files, "get_memory_limit", lambda: 3_000_000)
    data = encode_parquet({"large": cells, "small": np.zeros(len(cells), bool)})
    with pytest.raises(InputError, match="expands to over"):
        round_trip_file(tmp_path, data, ["large"])
    assert len(read_table(tmp_path / "a.csv", ["small"])) == len(cells)


def test_hive_partitions_are_columns(tmp_path):
    for directory_name, item in {"shop=a%2Fb": 1, "shop=__HIVE_DEFAULT_PARTITION__": 2}.items():
        directory = tmp_path / "root=1" / "day=2024-01-31" / directory_name
        directory.mkdir(parents=True)
        (directory / "part-0.parquet").write_bytes(encode_parquet({"item": [item]}))
    table = read_table(tmp_path / "root=1", ["item", "day"], all_columns=True)
    assert table.column_names == ["item", "day", "shop"]
    assert get_rows(table, table.column_names) == [
        ["2", "2024-01-31", ""],
        ["1", "2024-01-31", "a/b"],
    ]


def test_file_column_overrides_hive_partition(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1" / "a.csv").write_text("item,Day\n7,2\n")
    assert get_rows(read_table(tmp_path, ["item", "day"]), ["item", "day"]) == [["7", "2"]]


def test_frame_column_may_mix_types():
    frame = pd.DataFrame({"x": [1, "a", None, 2.0, ["b", "c"]]})
    assert Table.from_frame(frame, "items").get_text("x").tolist() == ["1", "a", "", "2", "b|c"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.period_range("2024-01", periods=2, freq="M"), ["2024-01", "2024-02"]),
        (pd.Categorical([1, "a"]), ["1", "a"]),
        (pd.Categorical([1.0, None]), ["1", ""]),
        (pd.arrays.SparseArray([0, 3]), ["0", "3"]),
        ([1j, 2j], ["1j", "2j"]),
        ([{"b", "a"}, set()], ["a|b", ""]),
    ],
)
def test_frame_column_of_any_dtype_is_text(cells, expected):
    assert Table.from_frame(pd.DataFrame({"x": cells}), "items").get_text("x").tolist() == expected


def test_frame_converts_only_requested_columns():
    frame = pd.DataFrame({"unused": [1], "Item": [2]})
    assert Table.from_frame(frame, "items", ["item", "absent"]).column_names == ["Item"]


@pytest.mark.parametrize(
    "cells",
    [
        ([4, 7], None, [9]),
        ("[4, 7]", "", "[9]"),
        ("[4 7]", "[]", "[9]"),
        ("['4', '7']", "[]", '["9"]'),
    ],
)
def test_list_cells_expand_to_rows(cells):
    table = build_table(*cells).expand_lists("x")
    assert table.get_ids("x").tolist() == ["4", "7", "", "9"]
    assert table.row_numbers.tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("cells", [("[REC]", "[A, B] 2"), ("[a]", "[b]"), ("a|b", "c d")])
def test_ids_that_resemble_lists_are_not_expanded(cells):
    assert build_table(*cells).expand_lists("x").get_ids("x").tolist() == list(cells)


def test_parallel_lists_must_have_equal_lengths():
    frame = pd.DataFrame({"item": [[4, 7], [9]], "time": [[1, 2], [3, 4]]})
    with pytest.raises(
        InputError, match="row 2, column 'time'.*one entry for each entry of 'item'"
    ):
        Table.from_frame(frame, "log").expand_lists("item", ["time"])
