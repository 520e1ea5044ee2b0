"""Remove from a log the rows that its `--test` file repeats, so that they are not trained on."""

import numpy as np
import pandas as pd

from pinsage.data.arrays import pack_pairs
from pinsage.data.protocol import SplitConfig
from pinsage.data.sessions import (
    assign_session_ids,
    count_later_timesteps,
    get_codes,
    get_target_mask,
)
from pinsage.system.console import InputError, logger

MAX_REPEAT_RATE = 0.95  # a test file with a larger overlap is taken to be part of the log
REPEAT_RATE_TOLERANCE = 1.25  # the test may repeat items this many times as often as the log
SESSION_GAPS_PER_DAY = 48


def remove_test_events(
    events: pd.DataFrame, test_events: pd.DataFrame, config: SplitConfig, has_times: bool
) -> pd.DataFrame:
    """Return the ordered `events` without those that are test events too.

    Args:
        has_times: Whether the log has times. Otherwise `timestamp` only holds its order.
    """
    keys = pack_pairs(get_codes(events["user"]), get_codes(events["item"]))
    test_events = test_events[get_target_mask(test_events)]
    test_users, test_items = (
        _recode(test_events[name], events[name].cat.categories) for name in ("user", "item")
    )
    test_events = test_events[test_users >= 0]
    # A test item that the log lacks gets a code that no event has.
    test_items = np.where(test_items < 0, len(events["item"].cat.categories), test_items)
    test_keys = pack_pairs(test_users, test_items)[test_users >= 0]
    test_users = test_users[test_users >= 0]
    is_test_pair = pd.Index(keys).isin(test_keys)
    if not is_test_pair.any():
        return events

    if not config.strategy.is_ordered:
        is_copy = is_test_pair  # a history is a set of items
    elif "timestamp" in test_events:
        test_times = test_events["timestamp"].to_numpy()
        is_copy = _match_times(events, keys, is_test_pair, test_keys, test_times, config.visit_gap)
    else:
        session_ids = assign_session_ids(events, config.visit_gap)
        if _is_overlap_expected(events, keys, session_ids, test_keys, has_times):
            test_counts = np.bincount(test_users, minlength=len(events["user"].cat.categories))
            copied_keys = _find_copied_pairs(
                events, keys, session_ids, test_keys, test_counts, has_times
            )
            if not len(copied_keys):
                logger.info(
                    f"{is_test_pair.sum():,} rows of the log have a pair of the test file, which "
                    "the log's repeat rate explains, so the test pairs are taken as later repeats"
                )
                return events
            is_test_pair = pd.Index(keys).isin(copied_keys)
        is_copy = is_test_pair
        if has_times:
            is_copy = _match_last_sessions(events, keys, is_test_pair, session_ids)

    if is_copy.all():
        raise InputError("--test holds every row of the log, which leaves nothing to train on")
    if is_copy.any():
        logger.info(
            f"{is_copy.sum():,} rows of the log are test events too, and are not trained on"
        )
    return events[~is_copy].reset_index(drop=True)


def _recode(ids: pd.Series, categories: pd.Index) -> np.ndarray:
    """Return the index of each of the categorical `ids` in `categories`, or -1."""
    return categories.get_indexer(ids.cat.categories)[get_codes(ids)]


def _match_times(
    events: pd.DataFrame,
    keys: np.ndarray,
    is_test_pair: np.ndarray,
    test_keys: np.ndarray,
    test_times: np.ndarray,
    visit_gap: float,
) -> np.ndarray:
    """Mark the events within `visit_gap` of a test event of their pair, or up to a day after it.

    The day covers a test file whose times are truncated to dates.
    """
    rows = np.flatnonzero(is_test_pair)
    times = events["timestamp"].to_numpy(np.float64)[rows]
    candidates = pd.DataFrame({"key": keys[rows], "time": times + visit_gap, "row": rows})
    tests = pd.DataFrame({"key": test_keys, "time": test_times.astype(np.float64), "match": True})
    matches = pd.merge_asof(
        candidates.sort_values("time"),
        tests.sort_values("time"),
        on="time",
        by="key",
        tolerance=visit_gap * (1 + SESSION_GAPS_PER_DAY),
    )
    is_copy = np.zeros(len(events), bool)
    is_copy[matches["row"][matches["match"].notna()]] = True
    return is_copy


def _is_overlap_expected(
    events: pd.DataFrame,
    keys: np.ndarray,
    session_ids: np.ndarray,
    test_keys: np.ndarray,
    has_times: bool,
) -> bool:
    """Return whether test pairs are in the log no more often than its last sessions repeat items.

    Duplicate rows are no repeats. With times they share a session. Without times, they are
    adjacent, or so common that nearly every user's last row is one.
    """
    rows = np.flatnonzero(get_target_mask(events))
    if not has_times:
        rows = rows[np.diff(keys[rows], prepend=-1) != 0]
    keys = keys[rows]
    users = get_codes(events["user"])[rows]
    is_in_last_session = count_later_timesteps(users, session_ids[rows]) == 0
    last_keys = pd.Index(keys[is_in_last_session]).unique()
    # A user's only session cannot repeat an item. The lower bound keeps a few users with a second
    # session from setting the rate for all.
    has_earlier_session = np.isin(users, users[~is_in_last_session])
    comparable_count = len(np.unique(keys[is_in_last_session & has_earlier_session]))
    repeat_count = last_keys.isin(keys[~is_in_last_session]).sum()
    repeat_rate = repeat_count / max(comparable_count, len(last_keys) / 2)
    if not has_times and repeat_rate > MAX_REPEAT_RATE:
        return False
    distinct_test_keys = pd.Index(test_keys).unique()
    overlap = distinct_test_keys.isin(keys).mean()
    standard_error = np.sqrt(repeat_rate * (1 - repeat_rate) / len(distinct_test_keys))
    max_overlap = REPEAT_RATE_TOLERANCE * repeat_rate + 3 * standard_error
    return bool(overlap <= min(max_overlap, MAX_REPEAT_RATE))


def _find_copied_pairs(
    events: pd.DataFrame,
    keys: np.ndarray,
    session_ids: np.ndarray,
    test_keys: np.ndarray,
    test_counts: np.ndarray,
    has_times: bool,
) -> pd.Index:
    """Return the test pairs in their user's last session, unless repeats explain their number.

    The reference is how often a last session repeats an item of the session before it. That rate
    is lower than the one over whole histories, so it reveals a smaller overlap.

    Args:
        test_counts: `(num_users,)` test rows. Without times, a session is that many rows.
    """
    users = get_codes(events["user"])
    rows = np.flatnonzero(get_target_mask(events) & (test_counts[users] > 0))
    if not len(rows):
        return pd.Index(rows)
    _, target_session_ids = np.unique(session_ids[rows], return_inverse=True)
    lags = count_later_timesteps(users[rows], target_session_ids)
    if not has_times:
        lags //= test_counts[users[rows]]
    last_keys = pd.Index(keys[rows[lags == 0]]).unique()
    copied_keys = last_keys.intersection(test_keys)

    # The rates are those of the users who have both sessions.
    has_two_sessions = np.isin(users[rows], users[rows[lags == 1]])
    compared_keys = pd.Index(keys[rows[has_two_sessions & (lags == 0)]]).unique()
    if compared_keys.empty:
        return compared_keys
    repeat_count = compared_keys.isin(keys[rows[lags == 1]]).sum()
    overlap_count = compared_keys.isin(test_keys).sum()
    # A test that is longer than the previous session shares more items with the last one.
    test_count = test_counts[np.unique(users[rows[lags == 1]])].sum()
    scale = max(1, test_count / np.sum(lags == 1))
    standard_error = np.sqrt(overlap_count + scale**2 * (repeat_count + 1))
    max_count = REPEAT_RATE_TOLERANCE * scale * repeat_count + 3 * standard_error
    return copied_keys if overlap_count > max_count else copied_keys[:0]


def _match_last_sessions(
    events: pd.DataFrame, keys: np.ndarray, is_test_pair: np.ndarray, session_ids: np.ndarray
) -> np.ndarray:
    """Mark each test pair's events from the session of its last target event on."""
    rows = np.flatnonzero(is_test_pair)
    target_session_ids = pd.Series(session_ids[rows]).where(get_target_mask(events)[rows])
    last_session_ids = target_session_ids.groupby(keys[rows]).transform("max").to_numpy()
    is_copy = np.zeros(len(events), bool)
    is_copy[rows] = session_ids[rows] >= last_session_ids
    return is_copy
