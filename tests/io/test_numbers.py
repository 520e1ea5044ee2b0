"""Numbers in the formats of spreadsheets and locales."""

import random

import numpy as np
import pytest
from table_helpers import build_table

from pinsage.system.console import InputError

# The decimal mark, the thousands separator and the field separator.
LOCALES = [
    *((".", ",", ","), (".", "", ","), (".", "", "\t"), (".", "'", ";"), (",", ".", ";")),
    *((",", "", ";"), (",", " ", ";"), (",", "\u00a0", "\t"), (",", ".", "\t")),
]


@pytest.mark.parametrize(
    "cells", [("1234.5", "-2"), ("1,234.50", "(2)"), ("1.234,5", "−2"), ("$1 234.5", "-2e0")]
)
def test_number_formats_give_same_values(cells):
    assert build_table(*cells).get_numbers("x").tolist() == [1234.5, -2]


def test_ambiguous_thousands_separator_is_rejected():
    with pytest.raises(InputError, match="two ways"):
        build_table("1,234", "5").get_numbers("x")


def test_random_numbers_are_exact_or_rejected_as_ambiguous():
    rng = random.Random(0)
    for _ in range(300):
        decimal_mark, group_mark, separator = rng.choice(LOCALES)
        precision = rng.randrange(5)
        magnitudes = [10 ** rng.randrange(8) for _ in range(rng.randint(1, 4))]
        expected = [round(rng.uniform(-1, 1) * magnitude, precision) for magnitude in magnitudes]
        expected.append(7)
        marks = str.maketrans({".": decimal_mark, ",": group_mark})
        cells = [f"{value:,.{precision}f}".translate(marks) for value in expected]
        try:
            actual = build_table(*cells, separator=separator).get_numbers("x")
        except InputError as error:
            assert "two ways" in str(error)
        else:
            assert actual.tolist() == expected


def test_random_text_gives_finite_value_or_one_line_error():
    rng = random.Random(0)
    fragments = [*"0123456789-/.:, T+%()e²٣", "12", "2024", "Jan", "pm", "GMT", "\n"]
    for _ in range(300):
        table = build_table("".join(rng.choices(fragments, k=rng.randrange(9))), separator=";")
        for parse in (table.get_times, table.get_numbers):
            try:
                values = parse("x")
            except InputError as error:
                assert str(error).startswith("file, row 1")
                assert "\n" not in str(error)
            else:
                assert np.isfinite(values).all()


def test_minority_of_words_are_missing_numbers(capsys):
    values = build_table("1990", "Unknown", "", "2001").get_numbers("x", required=False)
    np.testing.assert_equal(values, [1990, np.nan, np.nan, 2001])
    assert "1 words in 'x'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "cells", [("red", "blue", "5"), ("1", "2", "12 kg"), ("1", "2", "3 4"), ("1", "2", "½")]
)
def test_text_column_is_rejected_as_numbers(cells):
    with pytest.raises(InputError, match="not a number"):
        build_table(*cells).get_numbers("x", required=False)
