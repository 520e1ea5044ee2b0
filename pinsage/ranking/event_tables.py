"""Count which items co-occur, follow each other, are repeated, and lead to a target event."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pinsage.data.histories import Histories
from pinsage.ranking.graph_filters import MAX_NEIGHBORS, multiply_top_k

# Longer histories and timesteps are cut into chunks, so that the work grows with the number of
# events and not with its square.
MAX_CHUNK_LENGTH = 128
MAX_TIMESTEP_LENGTH = 32
DEGREE_EXPONENT = 0.4  # a count is divided by this power of both items' numbers of users
MAX_LAG = 5  # an item follows the items of up to this many timesteps before it
LAG_DECAY = 0.7  # the factor on a transition for each timestep between its two items
# Short histories can afford longer rows: a query reads about this many entries of a table.
ENTRIES_PER_QUERY = 8000
MAX_LONG_ROW_NEIGHBORS = 300
MAX_LONG_CHUNK_LENGTH = 1024
MAX_LONG_CHUNK_PAIRS = 200_000_000
CONVERSION_PRIOR_COUNT = 5  # pseudo-events at the mean conversion rate


def _build_group_matrix(items: np.ndarray, group_ids: np.ndarray, num_items: int) -> sp.csr_matrix:
    """Return the `(groups, items)` events, weighted down for popular items and large groups."""
    group_sizes = np.bincount(group_ids)
    degrees = np.bincount(items, minlength=num_items)
    item_weights = (np.maximum(degrees, 1) ** -DEGREE_EXPONENT).astype(np.float32)
    group_weights = (group_sizes**-0.5).astype(np.float32)
    values = item_weights[items] * group_weights[group_ids]
    indptr = np.append(0, group_sizes.cumsum())
    return sp.csr_matrix((values, items, indptr), (len(group_sizes), num_items))


def select_cooccurrence_limits(lengths: np.ndarray) -> tuple[int, int]:
    """Return the entries per row and the chunk length that histories of these lengths can afford."""
    mean_length = max(1, lengths.sum() / max(1, np.count_nonzero(lengths)))
    row_length = int(
        np.clip(ENTRIES_PER_QUERY / mean_length, MAX_NEIGHBORS, MAX_LONG_ROW_NEIGHBORS)
    )
    pair_count = (lengths * lengths.clip(max=MAX_LONG_CHUNK_LENGTH)).sum()
    is_affordable = pair_count <= MAX_LONG_CHUNK_PAIRS
    return row_length, MAX_LONG_CHUNK_LENGTH if is_affordable else MAX_CHUNK_LENGTH


def build_cooccurrence_table(
    histories: Histories,
    num_items: int,
    max_neighbors: int = MAX_NEIGHBORS,
    max_chunk_length: int = MAX_CHUNK_LENGTH,
) -> sp.csr_matrix:
    """Return the expected visit counts of a traversal from item to user to item.

    `histories` must be compact.
    """
    chunk_ids = histories.assign_chunk_ids(max_chunk_length)
    chunks = _build_group_matrix(histories.items, chunk_ids, num_items)
    return multiply_top_k(chunks, chunks, max_neighbors)


def build_transition_table(
    histories: Histories, num_items: int, max_time_gap: float
) -> sp.csr_matrix:
    """Return how often the column's item comes soon after the row's.

    Two items of one timestep count in both directions. `histories` must be compact.
    """
    sizes = np.bincount(histories.assign_timestep_ids(max_time_gap))
    ends = sizes.cumsum()
    timesteps = replace(histories, starts=ends - sizes, ends=ends, negatives=None)
    timestep_ids = timesteps.assign_chunk_ids(MAX_TIMESTEP_LENGTH)
    users = histories.get_positions()[1][np.flatnonzero(np.diff(timestep_ids, prepend=-1))]
    earlier = _build_group_matrix(histories.items, timestep_ids, num_items)
    later = earlier
    for lag in range(1, min(MAX_LAG + 1, len(users))):
        lag_weights = (users[lag:] == users[:-lag]) * np.float32(LAG_DECAY ** (lag - 1))
        later = later + sp.diags(lag_weights, lag, format="csr") @ earlier
    del sizes, ends, timesteps, timestep_ids, users  # the product is a large log's peak of memory
    return multiply_top_k(earlier, later)


def compute_repeat_rates(histories: Histories, num_items: int, max_time_gap: float) -> np.ndarray:
    """Return how often each item is repeated, over how often its users repeat any of theirs."""
    first_occurrence_mask = histories.get_first_occurrence_mask()
    if first_occurrence_mask.all():
        return np.ones(num_items)
    positions, users = histories.get_positions()
    # These four have an entry for each distinct (user, item) pair.
    users = users[first_occurrence_mask]
    items = histories.items[positions[first_occurrence_mask]]
    opportunities = histories.get_timestep_lags(max_time_gap)[first_occurrence_mask]
    repeats = np.bincount(pd.factorize(histories.get_pair_keys())[0]) - 1

    user_rates = (np.bincount(users, repeats) + 0.5) / (np.bincount(users, opportunities) + 5)
    pair_weights = (1 + opportunities) ** -0.5  # so that a few long histories do not dominate
    actual = np.bincount(items, repeats * pair_weights, num_items)
    expected = np.bincount(items, opportunities * user_rates[users] * pair_weights, num_items)
    return (actual + 4) / (expected + 4)


def compute_conversion_rates(histories: Histories, num_items: int) -> np.ndarray:
    """Return each item's smoothed share of target events, over the share among all events."""
    event_counts = histories.count_degrees(num_items)
    target_counts = histories.filter_targets().count_degrees(num_items)
    mean_rate = max(1, target_counts.sum()) / max(1, event_counts.sum())
    expected_counts = mean_rate * event_counts
    return (target_counts + CONVERSION_PRIOR_COUNT) / (expected_counts + CONVERSION_PRIOR_COUNT)
