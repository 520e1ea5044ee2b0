"""Category and tag columns."""

from dataclasses import asdict

import pandas as pd
import pytest

from pinsage.data.columns import Column, split_labels


@pytest.mark.parametrize(
    "cell",
    [
        "Kid's|Café, bar",
        """["Kid's", 'Café, bar']""",
        '["Kid\'s", "Caf\\u00e9, bar", null]',
        """["Kid's" 'Café, bar']""",
        """("Kid's", 'Café, bar')""",
        """{Kid's,"Café, bar"}""",
        """[{"name": "Kid's"}, {"name": "Café, bar"}]""",
        """[["Kid's"], ['Café, bar']]""",
    ],
)
def test_list_formats_give_same_labels(cell):
    assert split_labels(cell) == ["Kid's", "Café, bar"]


@pytest.mark.parametrize("cell", ["(no genres listed)", "[REC] 2"])
def test_text_that_resembles_list_is_one_label(cell):
    assert split_labels(cell) == [cell]


def test_empty_list_has_no_labels():
    assert split_labels("[]") == []


def test_stored_column_splits_new_cells_by_its_separator():
    column = Column.from_labels("genre", pd.Series(["Action, War", "Drama"]), ",")
    restored = Column(**asdict(column))
    multi_hot = restored.to_array(pd.Series(["war,Drama", "['Action']"]))
    assert multi_hot.tolist() == [[0, 1, 1], [1, 0, 0]]


def test_stored_category_that_resembles_list_is_found():
    column = Column("genre", "category", ["['a', 'b']"])
    assert column.to_array(pd.Series(["['a', 'b']", ""])).tolist() == [0, -1]
