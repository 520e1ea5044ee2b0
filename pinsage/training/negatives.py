"""Negatives: those that a whole batch shares, and the paper's hard ones (its section 3.3)."""

import numpy as np
import pandas as pd
import torch

from pinsage.data.histories import Histories, Log
from pinsage.training.walks import (
    VISITS_PER_CHUNK,
    build_bipartite_graph,
    create_pinsage_sampler,
    most_visited,
)

NUM_HARD_CANDIDATES = 64  # kept for each item, evenly spaced over the band of ranks
MAX_SEEN_EVENTS = 1000  # how far back a history is searched for a negative


class SharedNegatives:
    """Draws `count` distinct items, popular ones more often, with importance weights.

    A weighted sum over them estimates the mean over the catalog, as a uniform draw would. Its
    variance is far lower, because it is popular items that outscore a positive.
    """

    def __init__(self, degrees: np.ndarray, count: int) -> None:
        self.count = min(count, len(degrees))
        # Without the root, a rare item is drawn so seldom that its score can drift to the top.
        popularity = np.sqrt(degrees + 1.0)
        tie_break_noise = np.random.default_rng(0).random(len(degrees))
        self.order = np.lexsort((tie_break_noise, -popularity))
        descending = popularity[self.order]

        # Scale the popularities to inclusion probabilities that sum to `count` and are at most 1.
        tail_sums = descending[::-1].cumsum()[::-1][: self.count]
        scale = ((self.count - np.arange(self.count)) / tail_sums).max()
        sampling_weights = np.minimum(descending * scale, 1)

        # Cut the items, in that order, into `count` strata whose weights each sum to about 1.
        self.cumulative_weights = sampling_weights.cumsum()
        strata = (self.cumulative_weights - sampling_weights / 2).astype(np.int64)
        self.stratum_weights = np.bincount(strata, sampling_weights)
        self.stratum_ends = self.stratum_weights.cumsum()
        self.probabilities = np.empty(len(degrees), np.float32)
        self.probabilities[self.order] = sampling_weights / self.stratum_weights[strata]

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw one item from each stratum, independently. Returns them ascending, with weights."""
        points = self.stratum_ends - self.stratum_weights * rng.uniform(1e-6, 1 - 1e-6, self.count)
        items = np.sort(self.order[np.searchsorted(self.cumulative_weights, points)])
        return items, 1 / (self.probabilities[items] * len(self.probabilities))


def build_hard_negative_table(log: Log, window_size: int, min_rank: int, seed: int) -> np.ndarray:
    """Return `(items, candidates)` with personalized-PageRank ranks from `min_rank` to 5 times that.

    Where the walks reach too few items, a slot holds the item itself, which the loss masks.
    """
    max_rank = 5 * min_rank
    g = build_bipartite_graph(log, window_size)
    sampler = create_pinsage_sampler(
        g, "user", "item", length=4, stop_prob=0.5, num_walks=3 * max_rank
    )
    ranks = torch.linspace(
        min_rank, max_rank - 1, min(NUM_HARD_CANDIDATES, max_rank - min_rank)
    ).long()
    tables = []
    for items in torch.arange(log.num_items).split(VISITS_PER_CHUNK // max_rank):
        neighbors, visit_counts = most_visited(sampler, items, max_rank, seed)
        candidates = neighbors[:, ranks].where(visit_counts[:, ranks] > 0, items[:, None])
        tables.append(candidates.int())
    return torch.cat(tables).numpy()


def build_seen_mask(histories: Histories, negatives: np.ndarray) -> np.ndarray:
    """Return `(histories, negatives)`: whether the history has an event with the negative."""
    positions, row_indices = histories.get_last_events(MAX_SEEN_EVENTS).get_positions()
    columns = pd.Index(negatives).get_indexer(histories.items[positions])
    is_negative = columns >= 0
    seen_mask = np.zeros((len(histories), len(negatives)), bool)
    seen_mask[row_indices[is_negative], columns[is_negative]] = True
    return seen_mask
