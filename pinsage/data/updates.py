"""Events that training never saw: those that join a run's log, and those that are only queries.

Both come as a table, which `pinsage.data.update_tables` parses.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from pinsage.data.histories import Histories, Log
from pinsage.data.negative_events import keep_earliest_pairs
from pinsage.data.sessions import (
    assign_session_ids,
    count_later_timesteps,
    find_first_occurrences,
    get_codes,
    hash_ids,
    order_events,
)
from pinsage.data.update_tables import find_indices, has_times, parse_update, resolve_columns
from pinsage.io.table import Table
from pinsage.system.checksums import compute_checksum
from pinsage.system.console import logger

# The values of the column `source`: an event of the log, a new row whose time the log already
# covers, and a new row after the end of the log.
STORED, OVERLAPPING, LATER = range(3)


def read_histories(
    table: Table, log: Log, item_ids: pd.Index, date_order: str | None = None
) -> tuple[Histories, pd.Index]:
    """Return one history for each user of `table`, and their ids, in order of first appearance.

    A user without a known item has an empty history.
    """
    user_column = resolve_columns(table, log).user
    user_ids = pd.Index(table.get_ids(user_column).unique()).drop("", errors="ignore")
    events, negative_events = (
        frame.assign(user=frame["user"].cat.set_categories(user_ids))
        for frame in parse_update(table, log, item_ids, date_order)
    )
    if "timestamp" in events:
        # The order of simultaneous events must depend on neither the rows nor the user's id.
        tie_keys = [
            events[name] for name in ("weight", "event_type", "is_target") if name in events
        ]
        events = events.take(np.lexsort((*tie_keys, hash_ids(events[["item"]]))))
        events = order_events(events, keep_row_order=True)
        session_ids = assign_session_ids(events, log.question.visit_gap)
        events = _merge_repeats(events.assign(source=LATER), session_ids, log.weighted)
    else:
        events = events.assign(timestamp=np.nan)
    negatives = _build_negatives([_encode_ids(negative_events, np.nan)], len(user_ids))
    return replace(_build_histories(events), negatives=negatives), user_ids


def add_events(
    log: Log, table: Table, user_ids: pd.Index, item_ids: pd.Index, date_order: str | None = None
) -> tuple[Log, pd.Index]:
    """Add the events of `table` to `log`. Adding the same events again changes nothing.

    Returns:
        The log as preprocessing all its events would give it, with none held out; and `user_ids`
        followed by the new users.
    """
    frames = parse_update(table, log, item_ids, date_order)
    (new_events, negative_events), user_ids = _index_users(frames, user_ids)
    stored = log.histories
    end_time = float(np.nanmax(stored.times, initial=log.end_time or -np.inf))
    stored_events = _build_frame(log, user_ids, item_ids)
    if "timestamp" in new_events:
        new_events["source"] = np.where(new_events["timestamp"] > end_time, LATER, OVERLAPPING)
    elif log.question.strategy.is_ordered:
        new_events, log = _assign_later_times(
            new_events, stored_events, log, end_time, table.source
        )
    else:  # a history is a set of items, so a repeated row merges with its stored event
        new_events = new_events.assign(timestamp=end_time, source=OVERLAPPING)
    if log.weighted:
        new_events["weight"] = new_events["weight"].fillna(np.median(stored.ratings))

    question = log.question
    events = pd.concat([stored_events, new_events], ignore_index=True)
    events = order_events(events, question.row_order)
    session_ids = assign_session_ids(events, question.session_gap, question.split_timestamps)
    histories = _build_histories(_merge_repeats(events, session_ids, log.weighted))

    negative_frames = [_encode_ids(negative_events, end_time)]
    if stored.negatives is not None:
        positions, users = stored.negatives.get_positions()
        items = stored.negatives.items[positions]
        times = stored.negatives.times[positions]
        negative_frames.append(pd.DataFrame({"user": users, "timestamp": times, "item": items}))
    histories = replace(histories, negatives=_build_negatives(negative_frames, len(user_ids)))

    _log_additions(table.source, stored, histories)
    no_events = np.zeros(len(user_ids), np.int64)
    end_time = float(events["timestamp"].to_numpy().max(initial=end_time))
    log = replace(
        log, histories=histories, num_val=no_events, num_test=no_events, end_time=end_time
    )
    return log, user_ids


def _index_users(
    frames: tuple[pd.DataFrame, ...], user_ids: pd.Index
) -> tuple[list[pd.DataFrame], pd.Index]:
    """Append the unknown users of `frames` to `user_ids`, and make those the categories."""
    all_users = []
    for events in frames:
        users = find_indices(user_ids, events["user"])
        new_users, new_ids = pd.factorize(events["user"][users < 0].astype(str))
        users[users < 0] = len(user_ids) + new_users
        user_ids = user_ids.append(new_ids)
        all_users.append(users)
    indexed_frames = [
        events.assign(user=pd.Categorical.from_codes(users, user_ids))
        for events, users in zip(frames, all_users, strict=True)
    ]
    return indexed_frames, user_ids


def _build_frame(log: Log, user_ids: pd.Index, item_ids: pd.Index) -> pd.DataFrame:
    """Return the events of `log`, whose histories are compact, as a frame."""
    histories = log.histories
    _, users = histories.get_positions()
    events = pd.DataFrame(
        {
            "user": pd.Categorical.from_codes(users, user_ids),
            "item": pd.Categorical.from_codes(histories.items, item_ids),
            # The DGL example stores no times of held-out events.
            "timestamp": pd.Series(histories.times).ffill(),
            "weight": histories.ratings,
            "source": np.int8(STORED),
        }
    )
    if log.event_types:
        return events.assign(event_type=histories.types, is_target=histories.is_target)
    return events


def _compute_update_checksum(events: pd.DataFrame) -> int:
    """Compute a checksum of each user's rows in order. Updates never change an index."""
    users = get_codes(events["user"])
    columns = [users, get_codes(events["item"]), events["weight"], events.get("event_type", 0)]
    rows = np.column_stack(np.broadcast_arrays(*columns)).astype(np.float64)
    return compute_checksum(rows[np.argsort(users, kind="stable")])


def _find_stored_rows(events: pd.DataFrame, stored_events: pd.DataFrame) -> np.ndarray:
    """Mark the untimed `events` of the users whose stored history already ends with them.

    That must hold for at least half of the users, as in a second export of the same period.
    Otherwise those users have returned to their latest items, and no row is marked.
    """
    users = get_codes(events["user"])
    event_counts = np.bincount(users, minlength=len(events["user"].cat.categories))
    stored_users = get_codes(stored_events["user"])
    later_counts = count_later_timesteps(stored_users, np.arange(len(stored_users)))
    latest_events = stored_events[later_counts < event_counts[stored_users]]
    keys = events.columns.intersection(["user", "item", "event_type"])
    latest_keys = pd.MultiIndex.from_frame(latest_events[keys])
    is_stored = pd.MultiIndex.from_frame(events[keys]).isin(latest_keys)
    users_with_new_rows = np.unique(users[~is_stored])
    if 2 * len(users_with_new_rows) > np.count_nonzero(event_counts):
        return np.zeros(len(events), bool)
    return ~np.isin(users, users_with_new_rows)


def _assign_later_times(
    events: pd.DataFrame, stored_events: pd.DataFrame, log: Log, end_time: float, source: str
) -> tuple[pd.DataFrame, Log]:
    """Give untimed `events` times that follow `end_time`, in the order of their rows.

    Returns the events that `log` does not have yet, and `log` with the checksum of `events`.
    """
    checksum = _compute_update_checksum(events)
    if checksum in log.update_checksums:
        is_stored = np.ones(len(events), bool)
    else:
        is_stored = _find_stored_rows(events, stored_events)
        log = replace(log, update_checksums=(*log.update_checksums, checksum))
    if is_stored.any():
        logger.warning(
            f"{source}: skipped {is_stored.sum():,} rows without times that the run already has"
        )
    events = events[~is_stored]
    step = np.spacing(abs(end_time) + 1) if has_times(log) else 1
    times = end_time + step * np.arange(1, len(events) + 1)
    return events.assign(timestamp=times, source=OVERLAPPING), log


def _merge_repeats(events: pd.DataFrame, session_ids: np.ndarray, weighted: bool) -> pd.DataFrame:
    """Keep the first of the ordered `events` with each session, item and type.

    If `weighted`, it gets their total weight. Rows that may already be part of the stored weight
    raise it to their sum, and are not added to it.
    """
    first_rows = find_first_occurrences(events, session_ids)
    if weighted:
        stored, overlapping, later = (
            np.bincount(
                first_rows, events["weight"].where(events["source"] == source, 0), len(events)
            )
            for source in (STORED, OVERLAPPING, LATER)
        )
        # Stored weights are float32, so a sum that differs from one only by rounding is no larger.
        is_larger = overlapping > stored * (1 + 1e-6)
        events = events.assign(weight=np.where(is_larger, overlapping, stored) + later)
    return events[first_rows == np.arange(len(events))]


def _build_histories(events: pd.DataFrame) -> Histories:
    has_types = "event_type" in events
    return Histories.from_events(
        len(events["user"].cat.categories),
        get_codes(events["user"]),
        get_codes(events["item"]),
        events["timestamp"].to_numpy(),
        events["weight"].to_numpy(),
        types=events["event_type"].to_numpy() if has_types else None,
        is_target=events["is_target"].to_numpy() if has_types else None,
    )


def _encode_ids(events: pd.DataFrame, default_time: float) -> pd.DataFrame:
    """Return the user index, the time and the item index of each of `events`."""
    times = events["timestamp"].to_numpy(np.float64) if "timestamp" in events else default_time
    users = get_codes(events["user"])
    return pd.DataFrame({"user": users, "timestamp": times, "item": get_codes(events["item"])})


def _build_negatives(frames: list[pd.DataFrame], num_users: int) -> Histories | None:
    events = keep_earliest_pairs(pd.concat(frames))
    if events.empty:
        return None
    users, items, times = (events[name].to_numpy() for name in ("user", "item", "timestamp"))
    return Histories.from_events(num_users, users, items, times)


def _log_additions(source: str, before: Histories, after: Histories) -> None:
    event_count = after.lengths.sum() - before.lengths.sum()
    message = f"{source}: adds {event_count:,} events and {len(after) - len(before):,} new users"
    if after.negatives is not None:
        previous_count = 0 if before.negatives is None else before.negatives.lengths.sum()
        if negative_count := after.negatives.lengths.sum() - previous_count:
            message += f"; {negative_count:,} items with a negative weight now count as seen"
    logger.info(message)
