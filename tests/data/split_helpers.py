"""Preprocess small logs, and read the result back as plain Python values."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from pinsage.data.dataset import load_dataset
from process_interactions import prepare

WEIGHTED_COLUMNS = ["user", "item", "time", "weight"]
# With at most four users, events are held out from every user, however short the histories are.
USERS = st.sampled_from("abcd")
ITEMS = st.sampled_from("wxyz")
TIMES = st.integers(0, 12)
WEIGHTED_ROWS = st.lists(st.tuples(USERS, ITEMS, TIMES, st.integers(1, 9)), min_size=1, max_size=40)


def prepare_frame(directory, frame, **flags):
    """Preprocess `frame`, whose columns are named after their flags, and load the dataset."""
    names = frame.columns.intersection(["user", "item", "time", "weight", "event_type"])
    prepare(frame, directory, **{name: name for name in names}, **flags)
    return load_dataset(directory)


def prepare_rows(directory, rows, **flags):
    return prepare_frame(directory, pd.DataFrame(rows, columns=WEIGHTED_COLUMNS), **flags)


def get_parts(dataset):
    """Return each user's training, validation and test events.

    An event is `(item, time, weight)`, or `(item, time, type)` if the log has event types.
    """
    log = dataset.log
    histories = log.histories
    values = np.array(log.event_types)[histories.types] if log.event_types else histories.ratings
    events = list(zip(dataset.items.ids[histories.items], histories.times, values, strict=True))
    parts = {}
    for user, user_id in enumerate(dataset.users.ids):
        end = histories.ends[user]
        test_start = end - log.num_test[user]
        val_start = test_start - log.num_val[user]
        start = histories.starts[user]
        parts[user_id] = [
            events[start:val_start],
            events[val_start:test_start],
            events[test_start:end],
        ]
    return parts


def get_item_parts(dataset, user_id):
    """Return the user's training, validation and test items, each part joined into a string."""
    return ["".join(event[0] for event in part) for part in get_parts(dataset)[user_id]]


def get_seen_ids(histories, item_ids):
    """Return the set of seen item ids of each history."""
    row_indices, items = histories.get_seen_pairs()
    return [set(item_ids[items[row_indices == row]]) for row in range(len(histories))]


def compute_reference_sessions(rows, max_gap, cutoffs=()):
    """Return each user's sessions, as lists of `(item, time, weight)` by time and then by row."""
    sessions = {}
    last_times = {}
    for user, item, time, weight in sorted(rows, key=lambda row: row[2]):
        last_time = last_times.get(user)
        if (
            last_time is None
            or time - last_time > max_gap
            or any(last_time < cutoff <= time for cutoff in cutoffs)
        ):
            sessions.setdefault(user, []).append([])
        sessions[user][-1].append((item, time, weight))
        last_times[user] = time
    return sessions


def merge_reference_sessions(sessions):
    """Return one event for each session and item, with its first time and its total weight."""
    events = []
    for session in sessions:
        for item in dict.fromkeys(event[0] for event in session):
            repeats = [event for event in session if event[0] == item]
            events.append((item, repeats[0][1], sum(event[2] for event in repeats)))
    return events
