"""Tell whether the order of a user's events is a real sequence.

Exports often list the lines of an order in catalog order, such as by item id. A model that learns
that order predicts the last line well on pure noise, so it must not be taken for time order.
Every function takes events that are grouped by sequence: `sequence_ids` is non-decreasing, and
`items` holds item indices.
"""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg

from pinsage.data.arrays import argsort_stable, pack_pairs

MAX_EVENTS = 2_000_000  # that a test reads
RANKED_EVENTS_PER_ITEM = 15  # from which a catalog order is estimated
RANKED_EVENT_RANGE = (100_000, 1_000_000)
FOLD_COUNT = 3
REWEIGHTING_COUNT = 4
MIN_COMPARABLE_PAIRS = 40
MIN_TRANSITIONS = 1000  # fewer cannot show that an order carries no information
MIN_ASCENT_EXCESS = 0.05
MIN_SKIP_RATIO = 0.12  # sorted random subsets have about 0.25


def is_real_sequence(sequence_ids: np.ndarray, items: np.ndarray, item_ids: pd.Index) -> bool:
    """Return whether the order carries information that no catalog order explains."""
    sequence_ids = sequence_ids[:MAX_EVENTS]
    items = items[:MAX_EVENTS]
    if has_fixed_order(sequence_ids, items) or has_random_order(sequence_ids, items):
        return False
    if has_local_transitions(sequence_ids, items):
        return True
    return not has_sorted_runs(sequence_ids, items, item_ids)


def has_fixed_order(sequence_ids: np.ndarray, items: np.ndarray) -> bool:
    """Return whether two nearby items occur in the same order in nine sequences of ten."""
    # Lag 1 is not enough: in a real sequence too, an item may always have the same successor.
    pairs = [_get_pairs(sequence_ids, items, lag) for lag in (1, 2, 4, 8)]
    forward = _count_pairs(np.hstack(pairs), items)
    other_counts = forward + forward.T  # for one occurrence of a pair, the number of others
    other_counts.data -= 1
    other_counts.eliminate_zeros()
    comparable_count = (forward * other_counts.sign()).sum()
    reversed_count = (forward * forward.T * other_counts.power(-1)).sum()
    if comparable_count < MIN_COMPARABLE_PAIRS:
        return False
    return bool(reversed_count <= 0.1 * comparable_count)


def has_random_order(sequence_ids: np.ndarray, items: np.ndarray) -> bool:
    """Return whether transitions recur about as often once each sequence is shuffled."""
    actual = _get_pairs(sequence_ids, items, 1)
    if actual.shape[1] < MIN_TRANSITIONS:
        return False
    shuffled = _get_pairs(sequence_ids, items[_shuffle_sequences(sequence_ids)], 1)
    actual_counts = _count_pairs(actual, items).data
    shuffled_counts = _count_pairs(shuffled, items).data
    # Squared counts are sensitive to frequent transitions, and plain counts to rare ones.
    for exponent, tolerance in ((1, 1.1), (2, 1.25)):
        actual_total = ((actual_counts - 1) ** exponent).sum()
        shuffled_total = ((shuffled_counts - 1) ** exponent).sum()
        if actual_total > tolerance * shuffled_total + 3 * np.sqrt(shuffled_total + 1):
            return False
    return True


def has_local_transitions(sequence_ids: np.ndarray, items: np.ndarray) -> bool:
    """Return whether items that are three events apart are almost never adjacent elsewhere.

    That holds for the episodes of a series. In sorted baskets it does not, since another basket
    lacks the items in between.
    """
    adjacent = _get_pairs(sequence_ids, items, 1)
    distant = _get_pairs(sequence_ids, items, 3)
    counts = _count_pairs(adjacent, items)
    collision_count = (counts.data * (counts.data - 1)).sum()
    expected_count = collision_count * distant.shape[1] / max(adjacent.shape[1], 1)
    if expected_count < MIN_COMPARABLE_PAIRS:
        return False
    actual_count = (counts * _count_pairs(distant, items)).sum()
    return bool(actual_count < MIN_SKIP_RATIO * expected_count)


def has_sorted_runs(sequence_ids: np.ndarray, items: np.ndarray, item_ids: pd.Index) -> bool:
    """Return whether the sequences are concatenations of baskets that share one sort order.

    Under that order, adjacent events ascend more often than any two events of a sequence. A drift
    toward newer items has the opposite effect. The orders that are tried are those of `item_ids`,
    ascending and descending, and one that is estimated from the other sequences.
    """
    event_count = np.clip(RANKED_EVENTS_PER_ITEM * len(item_ids), *RANKED_EVENT_RANGE)
    sequence_ids = sequence_ids[:event_count]
    used_items, items = np.unique(items[:event_count], return_inverse=True)
    if _get_pairs(sequence_ids, items, 1).shape[1] < MIN_COMPARABLE_PAIRS:
        return False
    ids = item_ids[used_items]
    text_ranks = ids.argsort().argsort()
    natural_ranks = pack_pairs(ids.str.len().to_numpy(), text_ranks)  # "p9" precedes "p10"
    random_pairs = np.sort(_get_pairs(sequence_ids, _shuffle_sequences(sequence_ids), 1), axis=0)
    for ranks in (text_ranks, -text_ranks, natural_ranks, -natural_ranks):
        if _has_ascent_excess(sequence_ids, ranks[items], random_pairs):
            return True

    event_ranks = np.empty(len(items))
    fold_ids = pd.util.hash_array(sequence_ids) % FOLD_COUNT
    for fold_id in range(FOLD_COUNT):
        is_held_out = fold_ids == fold_id
        pairs = _get_pairs(sequence_ids[~is_held_out], items[~is_held_out], 1)
        event_ranks[is_held_out] = estimate_item_ranks(pairs, len(ids))[items[is_held_out]]
    return _has_ascent_excess(sequence_ids, event_ranks, random_pairs)


def estimate_item_ranks(pairs: np.ndarray, num_items: int) -> np.ndarray:
    """Return `(num_items,)` scores under which most of the `(2, n)` `pairs` ascend.

    Solves `score[second] - score[first] = 1` by iteratively reweighted least squares. A pair that
    descends probably spans two baskets, and gets a tenth of the weight.
    """
    transitions = scipy.sparse.csr_array((np.ones(pairs.shape[1]), pairs), (num_items, num_items))
    counts = transitions.data
    first, second = transitions.nonzero()
    for _ in range(REWEIGHTING_COUNT):
        inflow = transitions.sum(axis=0)
        outflow = transitions.sum(axis=1)
        degrees = inflow + outflow + 0.01  # the ridge makes the Laplacian invertible
        laplacian = scipy.sparse.diags_array(degrees) - transitions - transitions.T
        preconditioner = scipy.sparse.diags_array(1 / degrees)
        scores, _ = scipy.sparse.linalg.cg(
            laplacian.tocsr(), inflow - outflow, rtol=1e-2, maxiter=20, M=preconditioner
        )
        transitions.data = counts * np.where(scores[second] > scores[first], 1, 0.1)
    return scores


def _has_ascent_excess(
    sequence_ids: np.ndarray, ranks: np.ndarray, random_pairs: np.ndarray
) -> bool:
    """Return whether adjacent `ranks` ascend more often than the `(2, n)` event pairs do."""
    first, second = _get_pairs(sequence_ids, ranks, 1)
    earlier, later = ranks[random_pairs]
    random_rate = np.sum(later > earlier) / max(np.sum(later != earlier), 1)
    adjacent_rate = np.sum(second > first) / max(len(first), 1)
    threshold = max(MIN_ASCENT_EXCESS, 2 / np.sqrt(max(len(first), 1)))
    return bool(adjacent_rate - max(random_rate, 0.5) > threshold)


def _get_pairs(sequence_ids: np.ndarray, values: np.ndarray, lag: int) -> np.ndarray:
    """Return the `(2, n)` pairs of different `values` that are `lag` apart in one sequence."""
    keep_mask = (sequence_ids[:-lag] == sequence_ids[lag:]) & (values[:-lag] != values[lag:])
    return np.stack([values[:-lag][keep_mask], values[lag:][keep_mask]])


def _count_pairs(pairs: np.ndarray, items: np.ndarray) -> scipy.sparse.csr_array:
    num_items = int(items.max(initial=0)) + 1
    return scipy.sparse.csr_array((np.ones(pairs.shape[1]), pairs), shape=(num_items, num_items))


def _shuffle_sequences(sequence_ids: np.ndarray) -> np.ndarray:
    """Return a fixed permutation of the events that keeps each one within its sequence."""
    permutation = np.random.default_rng(0).permutation(len(sequence_ids))
    return permutation[argsort_stable(sequence_ids[permutation])]
