"""Events with a negative weight, such as dislikes and returns.

They are not edges and are not trained on. From its timestamp on, such an event's item counts as
seen by its user.
"""

import numpy as np
import pandas as pd

from pinsage.data.sessions import sort_ids
from pinsage.system.console import logger

NEGATIVE_EVENT_COLUMNS = ["user", "timestamp", "item"]


def encode_negative_events(
    rows: pd.DataFrame, user_ids: pd.Index, item_ids: pd.Index
) -> tuple[dict[str, np.ndarray] | None, pd.Index]:
    """Convert `ParsedInteractions.negative_events` to the arrays that `data.pkl` stores.

    Rows whose item is not in `item_ids` are dropped, since that item is never recommended.

    Returns:
        The arrays, or None if no row remains; and `user_ids`, followed by the users who have only
        negative events.
    """
    items = item_ids.get_indexer(rows["item"])
    rows = rows[items >= 0]
    if rows.empty:
        return None, user_ids
    logger.info(f"{len(rows):,} rows with a negative weight count as seen, and are not trained on")
    distinct_users = pd.Index(rows["user"].astype(str)).unique()
    user_ids = user_ids.append(sort_ids(distinct_users.difference(user_ids)))
    # In a log without times, the timestamp of an event is its row number among the events.
    times = rows["timestamp"] if "timestamp" in rows else rows["position"] - 0.5
    events = pd.DataFrame(
        {
            "user": user_ids.get_indexer(rows["user"]),
            "timestamp": times.to_numpy(np.float64),
            "item": items[items >= 0],
        }
    )
    events = keep_earliest_pairs(events)
    return {name: events[name].to_numpy() for name in events}, user_ids


def keep_earliest_pairs(events: pd.DataFrame) -> pd.DataFrame:
    """Sort negative `events` by user and time, and keep the first of each user and item."""
    return events.sort_values(NEGATIVE_EVENT_COLUMNS).drop_duplicates(["user", "item"])
