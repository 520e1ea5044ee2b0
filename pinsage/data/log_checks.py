"""Detect logs that parse without an error but whose id columns are probably wrong."""

import re

import numpy as np
import pandas as pd

from pinsage.data.schema import ColumnSchema
from pinsage.system.console import InputError, format_preview, logger

MIN_SHARED_ITEM_FRACTION = 0.02
MIN_CHECKED_ITEM_COUNT = 50  # with fewer items, the fraction is less than one item

# An id is dominant if it has this fraction of the rows, and this multiple of the others' mean.
DOMINANT_ROW_FRACTION = 0.05
DOMINANT_MEAN_RATIO = 10

_ID_SAMPLE_SIZE = 1000


def reject_unshared_items(events: pd.DataFrame, schema: ColumnSchema, source: str) -> None:
    """Raise InputError if too few items have two users to learn from, and name the likely cause.

    `events` has the categorical columns `user` and `item`.
    """
    users = events["user"].array.codes
    items = events["item"].array.codes
    item_ids = events["item"].cat.categories
    any_user_of_item = np.zeros(len(item_ids), users.dtype)
    any_user_of_item[items] = users
    is_shared = np.zeros(len(item_ids), bool)
    is_shared[items[users != any_user_of_item[items]]] = True
    has_enough_shared_items = is_shared.mean() >= MIN_SHARED_ITEM_FRACTION

    id_lists = _split_joined_ids(item_ids)
    # Cells with a single item can be shared although the column holds lists.
    if id_lists and (not has_enough_shared_items or _are_known_ids(id_lists, item_ids)):
        raise InputError(
            f"{source}: column {schema.item!r} appears to hold lists of items "
            f"({' '.join(id_lists[0])[:60]!r}), and only {is_shared.mean():.1%} of its values have "
            "two users; write each list in brackets, as in [4, 7], or one row for each item"
        )
    if has_enough_shared_items or len(item_ids) < MIN_CHECKED_ITEM_COUNT:
        return

    if len(events["user"].cat.categories) == 1:
        cause = f"column {schema.user!r} has a single value, so --user may be the wrong column"
    elif len(item_ids) > 0.9 * len(events):
        cause = (
            f"nearly every value of {schema.item!r} is unique ({format_preview(item_ids, 2)}), "
            "so --item may be a row id, a time or a list of items"
        )
    else:
        cause = (
            f"each value of {schema.item!r} belongs to one {schema.user!r}, "
            "so --item may be an order or session id, or --user an attribute of the item"
        )
    raise InputError(
        f"{source}: {is_shared.sum():,} of {len(item_ids):,} items have two users, and training "
        f"needs at least {MIN_SHARED_ITEM_FRACTION:.0%}; {cause}"
    )


def _split_joined_ids(ids: pd.Index) -> list[list[str]]:
    """If most ids are sequences of codes that vary in length, return a sample of those."""
    sample = ids[:: max(1, len(ids) // _ID_SAMPLE_SIZE)]
    token_lists = [re.split(r"[\s,;|]+", value) for value in sample]
    id_lists = [
        tokens
        for tokens in token_lists
        if len(tokens) > 1 and all(re.search(r"\d", token) for token in tokens)
    ]
    varies_in_length = len({len(tokens) for tokens in token_lists}) > 1
    return id_lists if varies_in_length and 2 * len(id_lists) > len(sample) else []


def _are_known_ids(id_lists: list[list[str]], ids: pd.Index) -> bool:
    """Return whether most entries of the lists also occur as ids on their own."""
    entries = pd.Index([entry for entries in id_lists for entry in entries])
    return bool(entries.isin(ids).mean() > 0.5)


def report_dominant_ids(events: pd.DataFrame, source: str) -> None:
    """Warn about a user or an item that has a large fraction of all rows."""
    for role in ("user", "item"):
        ids = events[role].cat.categories
        row_counts = np.bincount(events[role].array.codes, minlength=len(ids))
        other_means = (len(events) - row_counts) / max(1, len(ids) - 1)
        is_dominant = row_counts >= DOMINANT_ROW_FRACTION * len(events)
        is_dominant &= (row_counts >= DOMINANT_MEAN_RATIO * other_means) & (other_means > 0)
        for index in np.flatnonzero(is_dominant):
            logger.warning(
                f"{source}: {role} {ids[index]!r} has {row_counts[index] / len(events):.0%} of the "
                f"rows; if it is a placeholder for a guest or an unknown {role}, remove its rows"
            )
