"""Parse text columns as ids and numbers, and look ids up.

One number format is selected for a whole column. If two formats match every cell and give
different values, the column is rejected.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pinsage.system.console import InputError, format_preview

# Called with a row mask and a cause. Raises InputError for the first masked row, if there is one.
RejectRows = Callable[[np.ndarray, str], None]

DATE_ORDERS = ("dmy", "mdy", "ymd")

# Matched case-sensitively, because `Nan` and `none` are plausible user names.
MISSING_VALUES = [
    *("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "(null)", "None"),
    *("\\N", "-", "?", "(not set)", "undefined"),
]
MISSING_VALUE_CAUSE = "is missing or not a number, and every row needs a value"

# A spreadsheet evaluates a cell that starts with one of these characters as a formula.
FORMULA_PREFIX_PATTERN = r"[-+=@\t\r]"

FORMAT_SAMPLE_SIZE = 1000  # leading cells from which a column's kind of format is selected

_INTEGER_PATTERN = r"^(0|-?[1-9][0-9]*)(?:\.0+)?$"
# Not `.000`, where the point may be a thousands separator.
_ZERO_FRACTION_SUFFIXES = (".0", ".00", "0000")
_CURRENCY_OR_GROUP_SPACE_PATTERN = "[$€£¥₹]|[ \u00a0\u202f'’](\\d{3})\\b"


def parse_ids(cells: pd.Series) -> pd.Series:
    """Normalize ids: `17850.0` becomes `17850`, and a missing value becomes the empty string."""
    if pc.all(pc.ascii_is_decimal(pa.array(cells))).as_py():
        return cells
    if cells[cells.str.endswith(_ZERO_FRACTION_SUFFIXES)].str.contains(".", regex=False).any():
        cells = cells.str.replace(_INTEGER_PATTERN, r"\1", regex=True)
    return cells.mask(cells.isin(MISSING_VALUES), "")


def find_ids(known_ids: pd.Index, requested_ids: Iterable[object]) -> np.ndarray:
    """Return the index of each requested id in `known_ids`, or -1 for an unknown id.

    An exact match has priority. The remaining ids may differ from a known id by a zero fraction
    (`5.0`), by the apostrophe with which `write_table` escapes a formula, or by zero padding.

    Raises:
        InputError: if an integer matches several zero-padded ids.
    """
    ids = pd.Index(requested_ids).astype(str)
    indices = known_ids.get_indexer(ids)
    for convert in (_remove_zero_fraction, _add_zero_fraction, _remove_formula_escape):
        unmatched = np.flatnonzero(indices < 0)
        if not len(unmatched):
            return indices
        indices[unmatched] = known_ids.get_indexer(convert(ids[unmatched]))
    _match_zero_padding(known_ids, ids, indices)
    return indices


def _remove_zero_fraction(ids: pd.Index) -> pd.Index:
    return ids.str.replace(_INTEGER_PATTERN, r"\1", regex=True)


def _add_zero_fraction(ids: pd.Index) -> pd.Index:
    return ids.str.replace(_INTEGER_PATTERN, r"\1.0", regex=True)


def _remove_formula_escape(ids: pd.Index) -> pd.Index:
    return ids.str.replace(f"^'({FORMULA_PREFIX_PATTERN})", r"\1", regex=True)


def _match_zero_padding(known_ids: pd.Index, ids: pd.Index, indices: np.ndarray) -> None:
    """Update `indices` in place where one side lost its leading zeros, as in `pd.read_csv`."""
    ids = _remove_zero_fraction(ids)
    unmatched = np.flatnonzero((indices < 0) & ids.str.isdecimal())
    if not len(unmatched):
        return
    padded_indices = np.flatnonzero(known_ids.astype(str).str.match(r"0\d+$"))
    if len(padded_indices):
        # A table that contains `007` has kept its zeros, so its `7` is another id.
        padded_indices = padded_indices[~np.isin(padded_indices, indices)]
        integers = _remove_zero_padding(known_ids[padded_indices])
        is_ambiguous = integers.duplicated(keep=False)
        conflicts = integers[is_ambiguous].intersection(ids[unmatched])
        if len(conflicts):
            matches = format_preview(known_ids[padded_indices[integers == conflicts[0]]])
            raise InputError(
                f"the id {conflicts[0]!r} matches several ids ({matches}); "
                "pass ids as text, with their leading zeros"
            )
        positions = integers[~is_ambiguous].get_indexer(ids[unmatched])
        indices[unmatched] = np.append(padded_indices[~is_ambiguous], -1)[positions]
    elif ids[ids.str.isdecimal()].str.len().nunique() == 1:
        # The requested ids are padded to one width, and the known ids have lost that padding.
        indices[unmatched] = known_ids.get_indexer(_remove_zero_padding(ids[unmatched]))


def _remove_zero_padding(ids: pd.Index) -> pd.Index:
    return ids.str.replace(r"^0+(\d)", r"\1", regex=True)


def select_interpretation(
    candidates: Sequence[np.ndarray], reject_rows: RejectRows, value_kind: str
) -> tuple[int, np.ndarray]:
    """Select the interpretation of a column that parses every cell.

    Args:
        candidates: one `(num_rows,)` array for each format, with NaN where a cell does not match.
        value_kind: such as "a number", for the error message.

    Returns:
        The index of the first complete candidate, and a `(num_rows,)` mask of the rows for which
        another complete candidate has a different value.
    """
    failure_counts = [np.isnan(values).sum() for values in candidates]
    best_index = int(np.argmin(failure_counts))
    best_values = candidates[best_index]
    reject_rows(np.isnan(best_values), f"is not {value_kind} in the format of the other rows")
    is_ambiguous = np.zeros(len(best_values), bool)
    for values, failure_count in zip(candidates, failure_counts, strict=True):
        if failure_count == 0:
            is_ambiguous |= values != best_values
    return best_index, is_ambiguous


def parse_numbers(
    cells: pa.ChunkedArray, reject_rows: RejectRows, field_separator: str = ","
) -> np.ndarray:
    """Return int64 if every cell is an integer, and otherwise float64.

    A cell without a digit becomes NaN. `field_separator` is that of the file, and indicates
    whether the decimal mark may be a comma.
    """
    with suppress(pa.ArrowInvalid):
        return pc.cast(cells, pa.int64()).to_numpy()
    if not _may_group_with_points(cells, field_separator):
        is_missing = pc.is_in(cells, pa.array(MISSING_VALUES))
        with suppress(pa.ArrowInvalid):
            return pc.cast(pc.if_else(is_missing, None, cells), pa.float64()).to_numpy()
    return _parse_formatted_numbers(cells, reject_rows)


def _may_group_with_points(cells: pa.ChunkedArray, field_separator: str) -> bool:
    """Return whether `1.299` may mean 1299, which requires a field separator other than a comma."""
    if field_separator == ",":
        return False
    sample = cells[:FORMAT_SAMPLE_SIZE].to_pandas()
    if field_separator != ";" and not sample.str.isdecimal().any():
        return False
    return bool(sample.str.fullmatch(r"\D*(\d*|[1-9]\d{0,2}\.\d{3})").all())


def _parse_formatted_numbers(cells: pa.ChunkedArray, reject_rows: RejectRows) -> np.ndarray:
    """Parse numbers with thousands separators, a decimal comma, a currency or a percent sign."""
    codes, text = pd.factorize(cells.to_pandas())
    text = text.str.replace(_CURRENCY_OR_GROUP_SPACE_PATTERN, r"\1", regex=True).str.strip()
    text = text.str.replace("−", "-")
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)  # accounting format: (3) is -3

    has_digit = np.array(text.str.contains("[0-9]"))
    has_digit[~has_digit] = [_has_unicode_number(cell) for cell in text[~has_digit]]
    scales = np.select([~has_digit, text.str.endswith("%")], [np.nan, 0.01], 1)
    text = text.where(has_digit, "0").str.removesuffix("%").str.strip()

    candidates = [
        _convert_numbers(text, decimal_mark=".", group_mark=",")[codes],
        _convert_numbers(text, decimal_mark=",", group_mark=".")[codes],
    ]
    best_index, is_ambiguous = select_interpretation(candidates, reject_rows, "a number")
    reject_rows(
        is_ambiguous,
        "can be read in two ways; save the file with commas between fields, "
        "a decimal point and no thousands separator",
    )
    return candidates[best_index] * scales[codes]


def _has_unicode_number(text: str) -> bool:
    return any(unicodedata.category(character).startswith("N") for character in text)


def _convert_numbers(text: pd.Index, decimal_mark: str, group_mark: str) -> np.ndarray:
    """Convert `text` to float64, with NaN where it does not match the format."""
    integer_pattern = rf"([1-9]\d{{0,2}}(\{group_mark}\d{{3}})+|\d*)"
    is_match = text.str.fullmatch(rf"[-+]?{integer_pattern}(\{decimal_mark}\d*)?([eE][-+]?\d+)?")
    normalized = text.str.replace(group_mark, "").str.replace(decimal_mark, ".").where(is_match)
    return pd.to_numeric(normalized, errors="coerce").to_numpy(float, na_value=np.nan)
