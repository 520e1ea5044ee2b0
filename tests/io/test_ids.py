"""Normalizing ids, looking them up, and reading back the ids that `write_table` escapes."""

import pandas as pd
import pytest
from table_helpers import build_table

from pinsage.io.parsing import find_ids
from pinsage.io.readers import read_table
from pinsage.io.writers import write_table
from pinsage.system.console import InputError


def test_only_zero_fraction_is_removed_from_ids():
    table = build_table("17850.0", "17850.00", "007", "007.0", "1.10", "1.1", " -3.0")
    assert table.get_ids("x").tolist() == ["17850", "17850", "007", "007.0", "1.10", "1.1", "-3"]


def test_exported_decimal_ids_lose_their_scale():
    assert build_table("101.000000000").get_ids("x").tolist() == ["101"]


def test_missing_value_words_are_empty_ids():
    table = build_table("NA", "NULL", "\\N", None, "(not set)", "undefined", "Nan")
    assert table.get_ids("x").tolist() == ["", "", "", "", "", "", "Nan"]


@pytest.mark.parametrize(
    ("requested_ids", "expected"),
    [
        (["5", "5.0", "6", "7.0", "NA", "007", "1.10", ""], [0, 1, 2, 3, 4, -1, -1, -1]),
        ([6, 7.0], [2, 3]),
        ([], []),
    ],
)
def test_find_ids_prefers_exact_match(requested_ids, expected):
    known_ids = pd.Index(["5", "5.0", "6.0", "7", "NA", "1.1"])
    assert find_ids(known_ids, requested_ids).tolist() == expected


@pytest.mark.parametrize(
    ("known_ids", "requested_ids", "expected"),
    [
        (["00042", "00000", "12345"], [42, 0, 12345, 43], [0, 1, 2, -1]),
        (["00042"], [42.0], [0]),
        (["42", "12345"], ["00042", "12345", "00043"], [0, 1, -1]),
        (["007", "7"], [7], [1]),
        (["007"], ["007", "7"], [0, -1]),
        (["007"], ["07"], [-1]),
    ],
)
def test_find_ids_restores_lost_zero_padding(known_ids, requested_ids, expected):
    assert find_ids(pd.Index(known_ids), requested_ids).tolist() == expected


def test_find_ids_rejects_ambiguous_zero_padding():
    with pytest.raises(InputError, match=r"'42' matches several ids \('042', '0042'\)"):
        find_ids(pd.Index(["042", "0042"]), [42])


@pytest.mark.parametrize("file_name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_written_ids_are_escaped_and_found_again(tmp_path, file_name, dtype):
    ids = ["=1+1", "@x", "-5", "+a", "-Nx1", "'quoted", "plain"]
    write_table(tmp_path / file_name, [pd.DataFrame({"id": pd.Series(ids, dtype=dtype), "n": 1})])
    cells = read_table(tmp_path / file_name, ["id"]).get_text("id")
    assert cells.tolist() == ["'=1+1", "'@x", "-5", "'+a", "'-Nx1", "'quoted", "plain"]
    assert find_ids(pd.Index(ids), cells).tolist() == list(range(len(ids)))
