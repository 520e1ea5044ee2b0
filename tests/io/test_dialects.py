"""Delimited text in the dialects that other programs write."""

import csv
import gzip
import io
import json
import random
from functools import partial

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import COLUMNS, round_trip_file

from pinsage.io.readers import read_table
from pinsage.system.console import InputError


def format_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def double_quotes(cell):
    return cell.replace('"', '""')


def escape_with_backslashes(cell):
    return cell.replace("\\", "\\\\").replace('"', '\\"')


def format_quoted(rows, separator, escape=double_quotes, line_ending="\n"):
    lines = (separator.join(f'"{escape(cell)}"' for cell in row) for row in rows)
    return "".join(line + line_ending for line in lines)


def format_unquoted(rows, separator):
    return "".join(separator.join(row) + "\n" for row in rows)


def format_with_trailing_comma(rows):
    return format_csv([rows[0], *([*row, ""] for row in rows[1:])])


def format_with_quoted_row_names(rows):
    named_rows = ([f"r{index}", *row] for index, row in enumerate(rows[1:]))
    return format_quoted([rows[0], *named_rows], " ")


def format_with_row_numbers(rows):
    numbered_rows = ([number, *row] for number, row in enumerate(rows[1:], 1))
    return format_csv([rows[0], *numbered_rows], delimiter="\t")


def format_without_header(rows):
    return "# made by a script\n" + format_csv(rows[1:], delimiter="\t")


def format_json_lines(rows):
    return "".join(json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:])


# Each formatter takes the header and the rows.
FORMATTERS = {
    **{f"csv{separator}": partial(format_csv, delimiter=separator) for separator in ",;|\t "},
    "all quoted": partial(format_quoted, separator=";", line_ending="\r"),
    "space after commas": partial(format_quoted, separator=", "),
    "aligned": partial(format_quoted, separator="   ", line_ending="  \n"),
    "backslashes": partial(format_quoted, separator=";", escape=escape_with_backslashes),
    "trailing comma": format_with_trailing_comma,
    "row names": format_with_quoted_row_names,
    "row numbers": format_with_row_numbers,
    "no header": format_without_header,
    "json": format_json_lines,
}


def generate_rows(rng):
    alphabet = "ab ,;|\t\n\"\\'é語"
    texts = ["".join(rng.choices(alphabet, k=rng.randrange(8))) for _ in range(rng.randint(1, 8))]
    return [
        [str(rng.randrange(99)), f"x{text}y", f"0{rng.randrange(99)}"] for text in [*texts, 'é"']
    ]


@pytest.mark.parametrize("dialect", FORMATTERS)
def test_random_tables_round_trip_in_every_dialect(tmp_path, dialect):
    rng = random.Random(dialect)
    names = COLUMNS if dialect == "no header" else ()
    for _ in range(40):
        rows = generate_rows(rng)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        data = FORMATTERS[dialect]([COLUMNS, *rows]).encode(encoding)
        file_name, data = rng.choice([("a.txt", data), ("a.txt.gz", gzip.compress(data))])
        assert round_trip_file(tmp_path, data, file_name=file_name, names=names) == rows


@given(st.lists(st.text('ab1 ,;"\n|é', min_size=1).map("x{}y".format), min_size=1, max_size=5))
def test_any_text_round_trips_through_pandas_csv(tmp_path, texts):
    pd.DataFrame({"id": range(len(texts)), "text": texts}).to_csv(tmp_path / "a.csv", index=False)
    assert read_table(tmp_path / "a.csv", ["id", "text"]).get_text("text").tolist() == texts


@pytest.mark.parametrize(
    "text",
    [
        "user;title;item\r\n007;Café;1.0\r\n",
        "USER, title, item\n007, Café, 1.0\n",
        "Sales, by user\n\nuser,title,item\n\n,,\n007,Café,1.0\n\n,,\n",
    ],
)
def test_header_and_blank_line_variants_keep_cells_unchanged(tmp_path, text):
    assert round_trip_file(tmp_path, text) == [["007", "Café", "1.0"]]


def test_concatenated_files_may_repeat_header_and_byte_order_mark(tmp_path):
    text = '\ufeff"user", title, item\n1, a, b\n' * 2
    assert round_trip_file(tmp_path, text) == [["1", "a", "b"]] * 2


def test_row_with_values_only_in_unread_columns_is_kept(tmp_path):
    rows = round_trip_file(tmp_path, "a,b,c\n1,2,3\n,,\n\n,,9\n", ["a", "b"])
    assert rows == [["1", "2"], ["", ""]]


@pytest.mark.parametrize("text", ["user,title,item", "user,title,item\n", "Sales\nuser,title,item"])
def test_header_without_rows_gives_empty_table(tmp_path, text):
    assert round_trip_file(tmp_path, text) == []


def test_alternative_column_names_locate_header(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c\nsku,price\n7,2\n")
    table = read_table(tmp_path / "a.csv", [("item_id", "SKU")])
    assert table.get_text(table.find_column("item_id", "SKU")).tolist() == ["7"]


@pytest.mark.parametrize("separator", "\t,;")
def test_stray_quotes_never_merge_rows(tmp_path, separator):
    rng = random.Random(0)
    for _ in range(200):
        prefix = rng.choice(["", "u"])
        rows = [[f"{prefix}{index}", "Pan", "b"] for index in range(6)]
        for row in rng.sample(rows, rng.randint(1, 3)):
            row[rng.choice([1, 1, 1, 2])] = rng.choice(['"Night', '12"', '"Weird" Al', 'a "b" c'])
        try:
            actual_rows = round_trip_file(tmp_path, format_unquoted([COLUMNS, *rows], separator))
        except InputError as error:
            assert "quotation mark" in str(error) or "fields instead of" in str(error)
        else:
            assert actual_rows == rows


def test_unquoted_tsv_keeps_stray_quotes(tmp_path):
    rows = [["1", '"Night', "a"], ["2", "Kiln", "b"], ["3", 'Pan 12"', "c"]]
    assert round_trip_file(tmp_path, format_unquoted([COLUMNS, *rows], "\t")) == rows


def test_merged_rows_are_detected_among_multiline_cells(tmp_path):
    valid_text = "user,title,item\n" + '1,"one\ntwo",a\n' * 50
    assert len(round_trip_file(tmp_path, valid_text)) == 50
    merged_text = '2,"Night,a\n' + "3,Kiln,b\n" * 4 + '4,short\n5,Pan 12",c\n'
    with pytest.raises(InputError, match="row 102: has a quotation mark"):
        round_trip_file(tmp_path, valid_text + merged_text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user,product\n1,2\n", "no column 'item'; its columns are 'user', 'product'$"),
        ("user,item\n1,2\n\n1,2,3\n", "row 4: has 3 fields instead of 2"),
        ("user,title,item\n7,a,b,x\n9,c,d,y\n", "row 2: has 4 fields instead of 3"),
        ('user,item\n1,"2\n3,4\n', "row 2: has a quotation mark that is never closed"),
        ("user,item,item\n1,2,3\n", "more than one column 'item'"),
        ("", "is empty"),
    ],
)
def test_invalid_table_error_names_file_and_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"a.csv.*{cause}"):
        round_trip_file(tmp_path, text, ["user", "item"])


def test_missing_header_error_names_the_flag_of_the_caller(tmp_path):
    with pytest.raises(InputError, match="no header needs --item-columns"):
        round_trip_file(tmp_path, "1 2 3\n4 5 6\n", names_flag="--item-columns")


ADJACENCY_OPTIONS = {"columns": ["user", "item"], "names": ["user", "item"], "list_column": "item"}


@pytest.mark.parametrize("separator", " \t,")
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", " \n", "\r"])
def test_random_adjacency_lists_round_trip(tmp_path, separator, line_ending):
    rng = random.Random(0)
    for _ in range(10):
        lengths = rng.sample(range(6), 5)
        item_lists = [[str(item) for item in rng.sample(range(99), length)] for length in lengths]
        lines = (separator.join([str(user), *items]) for user, items in enumerate(item_lists))
        rows = round_trip_file(tmp_path, line_ending.join(lines), **ADJACENCY_OPTIONS)
        assert rows == [[str(user), "|".join(items)] for user, items in enumerate(item_lists)]


@pytest.mark.parametrize(
    "text",
    ["1 10 5\n2 11 3\n", "1 10 5\n" * 20 + "2 11", "1 10\n" * 20 + "2 11 12\n"],
    ids=["unnamed column", "truncated line", "one corrupt line"],
)
def test_lines_of_one_length_are_not_adjacency_lists(tmp_path, text):
    with pytest.raises(InputError, match="has 3 fields instead of 2; name every column"):
        round_trip_file(tmp_path, text, **ADJACENCY_OPTIONS)


def test_only_item_column_takes_rest_of_line(tmp_path):
    options = ADJACENCY_OPTIONS | {"names": ["user", "item", "time"]}
    with pytest.raises(InputError, match="row 2: has 4 fields instead of 3"):
        round_trip_file(tmp_path, "1 10 5\n2 11 3 4\n", **options)
