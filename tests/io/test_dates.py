"""Dates, time zones and time units. Expected values come from `datetime`."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from table_helpers import build_table

from pinsage.system.console import InputError

DAY = 86_400
JANUARY_31 = datetime(2024, 1, 31, tzinfo=UTC).timestamp()
ZONED_FORMATS = [
    "%a %b %d %Y %H:%M:%S GMT%z (Some Standard Time)",
    "[%d/%b/%Y:%H:%M:%S %z]",
    "%a, %d %b %Y %H:%M:%S %z",
    "%a %b %d %H:%M:%S %z %Y",
    "%a %b %d %H:%M:%S %Y %z",
    "%Y%m%dT%H%M%S%z",
    "%Y-%m-%d %H:%M:%S %Z",
    "%Y-%m-%d %H:%M:%S (%Z)",
    "%Y-%m-%d %H:%M:%S %z JST",
]
UTC_FORMATS = [
    "%c",
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y/%m/%d %H:%M:%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
    "%Y年%m月%d日(月) %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d %b %Y %H:%M:%S",
    "%d%b%Y:%H:%M:%S",
    "%d-%b-%y %H:%M:%S,000",
    "%m/%d/%y %I:%M:%S %p",
    "%B %d, %Y %H:%M:%S",
    "%A, %B %d, %Y at %I:%M:%S\u202f%p",
]


def generate_times(rng, count, offset_minutes=(0,)):
    zones = [timezone(timedelta(minutes=minutes)) for minutes in offset_minutes]
    return [
        datetime.fromtimestamp(rng.randrange(17 * 10**8), rng.choice(zones)) for _ in range(count)
    ]


@pytest.mark.parametrize("time_format", ZONED_FORMATS + UTC_FORMATS)
def test_timestamp_formats_round_trip(time_format):
    offset_minutes = (-480, 0, 60, 330) if time_format in ZONED_FORMATS else (0,)
    times = generate_times(random.Random(0), 50, offset_minutes)
    table = build_table(*(time.strftime(time_format) for time in times))
    assert table.get_times("x").tolist() == [time.timestamp() for time in times]


def test_random_dates_are_exact_or_rejected_as_ambiguous():
    rng = random.Random(0)
    for _ in range(300):
        order = rng.choice(["dmy", "mdy", "ymd"])
        directives = [f"%{field}" for field in order.replace("y", rng.choice("yY"))]
        date_format = rng.choice(["", "%a "]) + rng.choice("/-.").join(directives)
        clock_format = rng.choice(["%H:%M:%S", "%I:%M:%S %p"])
        time_format = " ".join(rng.sample([date_format, clock_format], 2))
        times = generate_times(rng, rng.randint(1, 4))
        table = build_table(*(time.strftime(time_format) for time in times))
        expected = [time.timestamp() for time in times]
        assert table.get_times("x", order).tolist() == expected
        try:
            actual = table.get_times("x")
        except InputError as error:
            assert "two ways" in str(error)
        else:
            assert actual.tolist() == expected


@pytest.mark.parametrize("convert_cell", [str, int, float])
@pytest.mark.parametrize(
    ("time_format", "date_order"),
    [("%Y%m%d", None), ("%d%m%Y", None), ("%m%d%Y", None), ("%Y%m%d", "dmy"), ("%d%m%y", "dmy")],
)
def test_digit_dates_round_trip(convert_cell, time_format, date_order):
    times = generate_times(random.Random(0), 50)
    table = build_table(*(convert_cell(time.strftime(time_format)) for time in times))
    expected = [time.timestamp() // DAY * DAY for time in times]
    assert table.get_times("x", date_order).tolist() == expected


@pytest.mark.parametrize(
    "numbers",
    [range(20240001, 20241300), [202401, 202402], [1_706_659_200, 0], range(0, 10**12, 10**9)],
    ids=["order numbers", "months", "Unix seconds", "elapsed milliseconds"],
)
def test_other_numbers_are_not_dates(numbers):
    assert build_table(*numbers).get_times("x").tolist() == list(numbers)


def test_digit_dates_can_be_disabled():
    times = build_table(20240131).parse_times("x", allow_digit_dates=False)
    assert times.values.tolist() == [20240131]


def test_invalid_digit_date_among_valid_ones_is_rejected():
    with pytest.raises(InputError, match="row 21, column 'x': '20240230' is not a date"):
        build_table(*range(20240201, 20240221), 20240230).get_times("x")


@pytest.mark.parametrize("cells", [("01/02/2024", "03/02/2024"), ("01022024", "03022024")])
def test_ambiguous_dates_require_date_order(cells):
    table = build_table(*cells)
    with pytest.raises(
        InputError, match=f"row 1, column 'x': '{cells[0]}' .* two ways.*--date-order"
    ):
        table.get_times("x")
    assert np.diff(table.get_times("x", "dmy")) == 2 * DAY
    assert np.diff(table.get_times("x", "mdy")) == 60 * DAY


@pytest.mark.parametrize(
    ("cell", "date_order", "unit"),
    [
        ("31/01/2024", "dmy", 1),
        ("01/31/2024", "mdy", 1),
        ("99/01/31", "ymd", 1),
        ("31012024", "dmy", 1),
        ("2024-01-31", None, 1),
        ("31 Jan 2024", None, 1),
        ("20240131", None, 1),
        ("1706659200", None, 1),
        ("1706659200000", None, 1e-3),
        ("1706659200000000000", None, 1e-9),
        ("17", None, None),
    ],
)
def test_resolved_date_order_and_unit_are_reported(cell, date_order, unit):
    times = build_table(cell).parse_times("x")
    assert times.date_order == date_order
    assert times.unit == unit


def test_month_is_its_first_day():
    times = build_table("Feb 1970", "1970-03", "04/1970").get_times("x")
    assert times.tolist() == [31 * DAY, 59 * DAY, 90 * DAY]


@pytest.mark.parametrize(
    ("zone", "hour"), [("GMT+1", 4), ("EST", 10), ("(CET)", 4), ("(UTC+2)", 3)]
)
def test_zone_is_converted_to_utc(zone, hour):
    assert build_table(f"2024-01-31 05:00 {zone}").get_times("x") == JANUARY_31 + 3600 * hour


def test_date_order_places_two_digit_year_before_month_name():
    assert build_table("70-Jan-02").get_times("x", "ymd") == DAY
    assert build_table("02-Jan-70").get_times("x") == DAY


@pytest.mark.parametrize("zone", ["JST", "(JST)", "[JST]", "IST", "(Tokyo Standard Time)"])
def test_unknown_zone_name_is_rejected(zone):
    with pytest.raises(InputError, match=f"unknown time zone '{zone.strip('()[]').upper()}'"):
        build_table(f"2024-01-31 09:00:00 {zone}").get_times("x")


@pytest.mark.parametrize(
    "cell", ["Nov-23", "5 Jan", "10:30", "2024-02-30", "2024-01-05 25:00", "5 Okt 2024 9:00 +0100"]
)
def test_incomplete_or_invalid_date_is_rejected(cell):
    with pytest.raises(InputError, match="row 1"):
        build_table(cell).get_times("x")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("2024-01-31", "2024-02-01", "soon"), "row 3, column 'x': 'soon' is not a date"),
        (("2024-01-31 09:00 -0500", "", ""), "row 2, column 'x': '' is missing"),
    ],
)
def test_error_names_the_invalid_cell(cells, message):
    with pytest.raises(InputError, match=message):
        build_table(*cells).get_times("x")


@pytest.mark.parametrize(
    ("outlier", "representation"),
    [(1_706_659_200_000, "milliseconds"), (20240131, "yyyymmdd"), (45322, "spreadsheet serial")],
)
def test_mixed_time_units_are_rejected(outlier, representation):
    with pytest.raises(InputError, match=f"row 3.*{representation}.*2 rows are in Unix seconds"):
        build_table(1_706_659_200, 1_706_659_201, outlier).get_times("x")
