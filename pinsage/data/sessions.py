"""Sort a frame of events, divide it into sessions, and deduplicate each session.

A frame has the columns `user` and `item` (external ids, as text) and `timestamp`. It may have
`weight` or `rating`, and `event_type` together with `is_target`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pinsage.data.arrays import argsort_by_user_and_time, argsort_stable

ID_COLUMNS = ("user", "item")


def sort_ids(ids: pd.Index) -> pd.Index:
    """Sort `ids` numerically if all are integers, and otherwise as text."""
    if not ids.str.fullmatch("-?[0-9]{1,18}").all():
        return ids.sort_values()
    numbers = ids.astype("int64[pyarrow]").astype(np.int64)
    if numbers.has_duplicates:  # such as "007" and "7"
        return ids[np.lexsort((ids.argsort().argsort(), numbers))]
    return ids[numbers.argsort()]


def join_events(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames`. The categories of `user` and `item` are in the order of `sort_ids`."""
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    other_columns = [frame.drop(columns=list(ID_COLUMNS)) for frame in frames]
    events = pd.concat(other_columns, ignore_index=True)
    for name in ID_COLUMNS:
        ids = pd.api.types.union_categoricals([frame[name] for frame in frames])
        events[name] = ids.set_categories(sort_ids(ids.categories))
    return events


def get_codes(ids: pd.Series) -> np.ndarray:
    """Return the index of each of `ids` among the column's categories."""
    return np.asarray(ids.astype("category").array.codes)


def get_target_mask(events: pd.DataFrame) -> np.ndarray:
    """Return whether each event has a target type. Without event types, all do."""
    if "is_target" not in events:
        return np.ones(len(events), bool)
    return events["is_target"].to_numpy()


def hash_ids(events: pd.DataFrame) -> np.ndarray:
    """Hash each row's external ids. pandas uses SipHash with the same key on every platform."""
    hashes = np.zeros(len(events), np.uint64)
    for name in ID_COLUMNS:
        if name in events:
            id_hashes = pd.util.hash_pandas_object(events[name], index=False).to_numpy()
            hashes = pd.util.hash_array(hashes ^ id_hashes)
    return hashes.view(np.int64)


def order_events(events: pd.DataFrame, keep_row_order: bool = False) -> pd.DataFrame:
    """Sort `events` by user and then by time.

    Exports often sort equal times by item, so ties are broken by a hash of the ids, unless
    `keep_row_order` is set.
    """
    users = get_codes(events["user"])
    times = events["timestamp"].to_numpy()
    order = argsort_by_user_and_time(users, times)
    ties_with_next = (np.diff(users[order]) == 0) & (np.diff(times[order]) == 0)
    if ties_with_next.any() and not keep_row_order:
        ties_with_previous = np.append(False, ties_with_next)
        indices = np.flatnonzero(np.append(ties_with_next, False) | ties_with_previous)
        tie_ids = np.cumsum(~ties_with_previous[indices])
        tied_rows = order[indices]
        order[indices] = tied_rows[_argsort_ties(events.take(tied_rows), tie_ids)]
    return events.take(order).reset_index(drop=True)


def _argsort_ties(events: pd.DataFrame, tie_ids: np.ndarray) -> np.ndarray:
    """Sort by `tie_ids`, then by the hash of the ids, then by the other values.

    An item's target event comes after its other events. Rows that differ only in their weight need
    an order too, or the last bit of their sum would depend on the order of the rows.
    """
    names = [name for name in ("weight", "rating", "event_type", "is_target") if name in events]
    value_keys = [events[name].to_numpy(np.float64).view(np.int64) for name in names]
    order = np.arange(len(events))
    for key in (*value_keys, hash_ids(events), tie_ids):  # least significant first
        order = order[argsort_stable(key[order])]
    return order


def assign_session_ids(
    events: pd.DataFrame, max_gap: float, split_timestamps: Sequence[float] | None = None
) -> np.ndarray:
    """Return the session id of each of the ordered `events`, counting up from 0.

    A session ends at a gap longer than `max_gap`, and at each of `split_timestamps`.
    """
    times = events["timestamp"].to_numpy()
    is_boundary = (np.diff(get_codes(events["user"])) != 0) | (np.diff(times) > max_gap)
    for timestamp in split_timestamps or ():
        is_boundary |= np.diff(times >= timestamp)
    return np.append(0, is_boundary.cumsum())[: len(events)]


def count_later_timesteps(users: np.ndarray, timestep_ids: np.ndarray) -> np.ndarray:
    """Return, for each ordered event, its user's last timestep id minus its own."""
    last_indices = np.flatnonzero(np.diff(users, append=-1))
    lengths = np.diff(last_indices, prepend=-1)
    return np.repeat(timestep_ids[last_indices], lengths) - timestep_ids


def get_session_item_keys(events: pd.DataFrame, session_ids: np.ndarray) -> np.ndarray:
    """Return an int64 key that events share if they have the same session and item."""
    items = get_codes(events["item"])
    return session_ids.astype(np.int64, copy=False) * (int(items.max(initial=0)) + 1) + items


def find_first_occurrences(events: pd.DataFrame, session_ids: np.ndarray) -> np.ndarray:
    """Return, for each ordered event, the row of the first with its session, item and type."""
    keys = get_session_item_keys(events, session_ids)
    if "event_type" in events:
        types = events["event_type"].to_numpy()
        keys = keys * (int(types.max(initial=0)) + 1) + types
    order = np.argsort(keys, kind="stable")  # nearly sorted, which suits NumPy's merge sort
    is_first = np.diff(keys[order], prepend=-1) != 0
    first_rows = np.empty(len(events), np.int64)
    first_rows[order] = order[is_first][is_first.cumsum() - 1]
    return first_rows


def deduplicate_interactions(
    events: pd.DataFrame, session_ids: np.ndarray, num_held_out: int = 0
) -> pd.DataFrame:
    """Merge the ordered `events` that share a session, an item and a type into the first of them.

    The result has the sum of their weights, and the column `session`.

    Args:
        num_held_out: A weight is dropped if the sum would move it before one of its user's last
            `num_held_out` events, since training would then depend on what follows that event.
    """
    first_rows = find_first_occurrences(events, session_ids)
    keep_mask = first_rows == np.arange(len(events))
    if "weight" in events:
        weights = events["weight"].to_numpy()
        if num_held_out:
            later_counts = count_later_timesteps(get_codes(events["user"]), keep_mask.cumsum())
            later_counts = np.minimum(later_counts, num_held_out)
            weights = np.where(later_counts == later_counts[first_rows], weights, 0)
        events = events.assign(weight=np.bincount(first_rows, weights, len(events)))
    return events.assign(session=session_ids)[keep_mask].reset_index(drop=True)
