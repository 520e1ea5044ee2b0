"""Parse a time column: dates become Unix seconds, and other numbers keep their unit.

One date order is selected for a whole column. If two orders match every cell and give different
dates, the column is rejected.
"""

import calendar
import re
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.io.parsing import (
    DATE_ORDERS,
    FORMAT_SAMPLE_SIZE,
    MISSING_VALUE_CAUSE,
    MISSING_VALUES,
    RejectRows,
    parse_numbers,
    select_interpretation,
)
from pinsage.system.console import InputError

TIME_UNIT_NAMES = {1.0: "seconds", 1e-3: "milliseconds", 1e-6: "microseconds", 1e-9: "nanoseconds"}
UNIX_SECONDS_RANGE = (5e8, 2e9)  # 1985 to 2033

# The values that recent times have in each representation. The ranges do not overlap.
_TIME_RANGES = {
    "spreadsheet serial days": (31_000, 49_000),
    "yyyymmdd dates": (19_850_101, 20_340_101),
    **{
        f"Unix {name}": (UNIX_SECONDS_RANGE[0] / unit, UNIX_SECONDS_RANGE[1] / unit)
        for unit, name in TIME_UNIT_NAMES.items()
    },
}
# A representation applies to a column if this fraction of its cells match it. A counter that
# passes through such values stays below the fraction.
_MIN_MATCHING_FRACTION = 0.9

_DATE_PATTERN = r"\d{8} \d|\d[-/:T_]\d|\d[. ] ?\d\d?[.,] ?\d|^\d\d\.(19|20)\d\d$|[A-Za-z]{3}|年"
_COMPACT_TIMESTAMP_PATTERN = r"^(\d{4})(\d\d)(\d\d)[-T_ ](\d\d):?(\d\d):?"
_CLOCK_PATTERN = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?:(?P<meridiem>[ap])\.?m)?"
)
_TIMESTAMP_PATTERN = rf"(?s)^(?P<prefix>.*?)(?:(?:^|[ t:_]){_CLOCK_PATTERN}(?P<suffix>.*))?$"
_OFFSET_PATTERN = r"(?<=[ (])(?:gmt|utc)? ?([-+])(1[0-4]|0?\d):?([0-5]\d)?(?=[][) ]|$)"
# Weekdays, ordinal suffixes and punctuation.
_IGNORED_PATTERN = (
    r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\([^\0-\x7f]\)|(?<=\d)(st|nd|rd|th)\b|\bat\b"
    r"|[-/.,()\[\]年月日]"
)
_ZONE_OFFSET_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "cet": 1,
    "cest": 2,
    "edt": -4,
    "est": -5,
    "pdt": -7,
    "pst": -8,
}
_MONTH_NUMBERS = {
    name.lower()[:length]: str(number)
    for number, name in enumerate(calendar.month_name)
    for length in (3, 4, 9)
}
# The field shapes that determine their own order. `Y` is a four-digit year, `m` is a month name,
# and `n` is any other number.
_ORDER_BY_SHAPE = {
    "Ynn": "ymd",
    "Ymn": "ymd",
    "nmY": "dmy",
    "nmn": "dmy",
    "mnY": "mdy",
    "mnn": "mdy",
    "Yn": "ym",
    "Ym": "ym",
    "nY": "my",
    "mY": "my",
}


class AmbiguousDateError(InputError):
    """Two date orders match a column. `description` is the message without the flag's name."""

    def __init__(self, description: str) -> None:
        super().__init__(description)
        self.description = description

    def __str__(self) -> str:
        return f"{self.description}; specify the order with --date-order dmy, mdy or ymd"


@dataclass(frozen=True)
class ParsedTimes:
    """A time column, and how it was read."""

    values: np.ndarray  # (num_rows,) int64 or float64
    has_dates: bool = False  # whether `values` are Unix seconds that were converted from dates
    date_order: str | None = None  # the given order, or the one that the cells determined

    @property
    def unit(self) -> float | None:
        """Seconds per unit of `values`, or None if that is unknown."""
        return 1.0 if self.has_dates else infer_time_unit(self.values)


def infer_time_unit(times: np.ndarray) -> float | None:
    """Return the seconds per unit if the median of `times` is a Unix time from 1985 to 2033."""
    sample = times[:: max(1, len(times) // 100_000)]
    sample = sample[~np.isnan(sample)]
    if not len(sample):
        return None
    median = np.median(sample)
    minimum, maximum = UNIX_SECONDS_RANGE
    return next((unit for unit in TIME_UNIT_NAMES if minimum <= median * unit < maximum), None)


def parse_text_times(
    cells: pa.ChunkedArray,
    reject_rows: RejectRows,
    date_order: str | None = None,
    allow_digit_dates: bool = True,
) -> ParsedTimes:
    """Parse a text column of dates or numbers. The parameters are those of `Table.parse_times`."""
    sample = cells[:FORMAT_SAMPLE_SIZE]
    sample = sample.filter(pc.invert(_is_missing(sample)))
    date_count = pc.sum(pc.match_substring_regex(sample, _DATE_PATTERN), min_count=0).as_py()
    if date_count == 0 or 2 * date_count < len(sample):
        numbers = parse_numbers(cells, reject_rows)
        return parse_numeric_times(numbers, reject_rows, date_order, allow_digit_dates)

    for iso_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            microseconds = pc.cast(cells, iso_type).cast(pa.int64()).to_numpy()
            return ParsedTimes(microseconds / 1e6, True, date_order)

    reject_rows(_is_missing(cells).to_numpy(), MISSING_VALUE_CAUSE)
    dates, clock_seconds = _split_timestamps(cells, reject_rows)
    date_seconds, date_order = _parse_dates(dates, reject_rows, date_order)
    return ParsedTimes(date_seconds + clock_seconds, True, date_order)


def parse_numeric_times(
    numbers: np.ndarray,
    reject_rows: RejectRows,
    date_order: str | None = None,
    allow_digit_dates: bool = True,
) -> ParsedTimes:
    """Validate a numeric time column, and convert it if it holds dates such as 20240131."""
    reject_rows(np.isinf(numbers), "is not finite")
    reject_rows(np.isnan(numbers), MISSING_VALUE_CAUSE)
    _reject_mixed_units(numbers, reject_rows)
    if allow_digit_dates and _has_digit_dates(numbers, date_order):
        codes, distinct_numbers = pd.factorize(numbers)
        seconds = _convert_digit_dates(distinct_numbers, date_order)
        values, resolved_order = _select_date_order(seconds[:, codes], reject_rows, date_order)
        # Like an ISO date, 20240131 implies nothing about the order of 01/02/24.
        return ParsedTimes(values, True, date_order if resolved_order == "ymd" else resolved_order)
    return ParsedTimes(numbers, False, date_order)


def _is_missing(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_in(cells, pa.array(MISSING_VALUES))


def _reject_mixed_units(numbers: np.ndarray, reject_rows: RejectRows) -> None:
    if not len(numbers) or numbers.max() / 10 <= numbers.min():
        return  # adjacent ranges are more than a factor of ten apart
    masks = {
        name: (numbers >= minimum) & (numbers < maximum)
        for name, (minimum, maximum) in _TIME_RANGES.items()
    }
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    if sum(counts.values()) < _MIN_MATCHING_FRACTION * len(numbers):
        return
    majority = max(counts, key=counts.__getitem__)
    for name, mask in masks.items():
        if name != majority:
            reject_rows(
                mask,
                f"is in {name}, but {counts[majority]:,} rows are in {majority}; "
                "convert the column to one time unit",
            )


def _has_digit_dates(numbers: np.ndarray, date_order: str | None) -> bool:
    sample = numbers[:: max(1, len(numbers) // FORMAT_SAMPLE_SIZE)]
    if not len(sample) or (sample % 1 != 0).any() or np.abs(sample).max() >= 1e14:
        return False
    is_valid = ~np.isnan(_convert_digit_dates(sample, date_order)).all(axis=0)
    return bool(is_valid.mean() >= _MIN_MATCHING_FRACTION)


def _convert_digit_dates(numbers: np.ndarray, date_order: str | None) -> np.ndarray:
    """Return `(len(DATE_ORDERS), len(numbers))` Unix seconds, with NaN for an invalid date.

    Eight digits are a date in any order, and seven are one that has lost its leading zero. The
    year may also be followed by the time of day, as in `yyyymmddHHMMSS`. Six digits are a date
    only if `date_order` is given.
    """
    numbers = np.where((numbers % 1 == 0) & (np.abs(numbers) < 1e14), numbers, 0).astype(np.int64)
    clock_divisor = np.select(
        [numbers >= 1e13, numbers >= 1e11, numbers >= 2e9], [1e6, 1e4, 100], 1
    )
    digits, clock = np.divmod(numbers, clock_divisor.astype(np.int64))
    clock = clock * (1_000_000 // clock_divisor)  # HHMMSS

    year_first = _convert_date_fields(digits // 10_000, digits // 100 % 100, digits % 100)
    hour = clock // 10_000
    minute = clock // 100 % 100
    second = clock % 100
    is_valid_clock = (hour < 24) & (minute < 60) & (second < 60)
    year_first += np.where(is_valid_clock, 3600 * hour + 60 * minute + second, np.nan)

    first_field = numbers // 1_000_000
    second_field = numbers // 10_000 % 100
    seconds = {
        "dmy": _convert_date_fields(numbers % 10_000, second_field, first_field),
        "mdy": _convert_date_fields(numbers % 10_000, first_field, second_field),
        "ymd": year_first,
    }
    if date_order is None:
        return np.stack([seconds[order] for order in DATE_ORDERS])

    fields = dict(
        zip(date_order, (numbers // 10_000, numbers // 100 % 100, numbers % 100), strict=True)
    )
    century = np.where(fields["y"] < 69, 2000, 1900)  # as in `strptime`
    short_dates = _convert_date_fields(century + fields["y"], fields["m"], fields["d"])
    values = np.where((numbers >= 10_000) & (numbers < 1e6), short_dates, seconds[date_order])
    values = np.where(np.isnan(values), year_first, values)
    return np.stack([values] * len(DATE_ORDERS))


def _convert_date_fields(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return Unix seconds, with NaN for an invalid date or a year outside 1900 to 2099."""
    is_valid = (year >= 1900) & (year < 2100) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, 12 * (year - 1970) + month - 1, 0).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1)
    is_valid &= dates.astype("datetime64[M]") == months
    return np.where(is_valid, dates.astype(np.int64) * 86_400.0, np.nan)


def _split_timestamps(
    cells: pa.ChunkedArray, reject_rows: RejectRows
) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Split cells into their lowercase date and time zone, and their seconds since midnight."""
    cells = pc.replace_substring_regex(cells, _COMPACT_TIMESTAMP_PATTERN, r"\1-\2-\3 \4:\5:")
    cells = pc.replace_substring(pc.utf8_lower(cells), "\u202f", " ")  # browsers write it before AM
    groups = pc.extract_regex(cells, _TIMESTAMP_PATTERN).flatten()
    prefix, *clock_fields, fraction, meridiem, suffix = groups
    hour, minute, second = (
        pc.utf8_lpad(field, 2, "0").cast(pa.int64()).to_numpy() for field in clock_fields
    )
    second = second + pc.utf8_replace_slice(fraction, 0, 0, "0.").cast(pa.float64()).to_numpy()
    is_am = pc.equal(meridiem, "a").to_numpy()
    is_pm = pc.equal(meridiem, "p").to_numpy()
    reject_rows(hour > np.where(is_am, 12, 23), "has an invalid time of day")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    return pc.binary_join_element_wise(prefix, suffix, " "), 3600 * hour + 60 * minute + second


def _parse_dates(
    cells: pa.ChunkedArray, reject_rows: RejectRows, date_order: str | None
) -> tuple[np.ndarray, str | None]:
    """Return the Unix seconds at which each date starts, and the resolved date order."""
    codes, distinct_dates = pd.factorize(cells.to_pandas())  # a log has few distinct dates
    seconds = np.empty((len(DATE_ORDERS), len(distinct_dates)))
    for index, text in enumerate(distinct_dates):
        fields, offset_seconds = _tokenize_date(text)
        seconds[:, index] = [
            _convert_date(fields, date_order or order, date_order is not None) - offset_seconds
            for order in DATE_ORDERS
        ]
        if np.isnan(seconds[:, index]).all():
            reject_rows(codes == index, _describe_invalid_date(fields, date_order))
    # With a two-digit year, 31/01/24 is not taken to be a date in 2031.
    day_first, _, year_first = seconds
    if year_first.max() > time.time() > day_first.max():
        seconds = seconds[:2]
    return _select_date_order(seconds[:, codes], reject_rows, date_order)


def _select_date_order(
    seconds: np.ndarray, reject_rows: RejectRows, date_order: str | None
) -> tuple[np.ndarray, str | None]:
    """Select a row of `seconds`, which has one row for each of the leading `DATE_ORDERS`."""
    best_index, is_ambiguous = select_interpretation(list(seconds), reject_rows, "a date")
    try:
        reject_rows(is_ambiguous, "can be read in two ways")
    except InputError as error:
        raise AmbiguousDateError(str(error)) from None
    complete_count = (~np.isnan(seconds).any(axis=1)).sum()
    if complete_count == 1:
        date_order = DATE_ORDERS[best_index]
    return seconds[best_index], date_order


def _tokenize_date(text: str) -> tuple[list[str], int]:
    """Return the fields of a date, and its offset from UTC in seconds."""
    offset = re.search(_OFFSET_PATTERN, text)
    if offset:
        # The offset takes precedence over a zone name after it, which need not be known.
        trailing_numbers = re.findall(r"\d+", text[offset.end() :])
        text = " ".join([text[: offset.start()], *trailing_numbers])
    tokens = re.findall(r"\d+|[^\d\s]+", re.sub(_IGNORED_PATTERN, " ", text))
    fields = [token for token in tokens if token not in _ZONE_OFFSET_HOURS]
    if offset:
        sign = -1 if offset[1] == "-" else 1
        return fields, sign * (3600 * int(offset[2]) + 60 * int(offset[3] or 0))
    offset_hours = [_ZONE_OFFSET_HOURS[token] for token in tokens if token in _ZONE_OFFSET_HOURS]
    return fields, 3600 * offset_hours[0] if offset_hours else 0


def _get_field_shape(field: str) -> str:
    if field.isalpha():
        return "m"
    return "Y" if len(field) == 4 else "n"


def _convert_date(fields: list[str], order: str, is_order_given: bool) -> float:
    """Return Unix seconds, or NaN. `order` applies only if the fields do not determine it."""
    shape = "".join(map(_get_field_shape, fields))
    if not (is_order_given and order == "ymd" and shape == "nmn"):
        order = _ORDER_BY_SHAPE.get(shape, order)
    if len(order) != len(fields):
        return np.nan
    parts = {"d": "1"} | dict(zip(order, fields, strict=True))
    month = _MONTH_NUMBERS.get(parts["m"], parts["m"])
    date_format = "%Y %m %d" if "Y" in shape else "%y %m %d"
    try:
        return calendar.timegm(time.strptime(f"{parts['y']} {month} {parts['d']}", date_format))
    except ValueError:
        return np.nan


def _describe_invalid_date(fields: list[str], date_order: str | None) -> str:
    unknown_words = [field for field in fields[3:] if not field.isdecimal()]
    if unknown_words:
        return (
            f"has the unknown time zone {' '.join(unknown_words).upper()!r}; "
            "replace it with an offset such as +09:00"
        )
    return f"is not a date in {date_order or 'any'} order, or its year or time zone is ambiguous"
