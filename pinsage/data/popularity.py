"""Time-decayed popularity at any time of a log, from only the events before that time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from pinsage.data.histories import Histories

# Fractions of the log's events after which an event counts half. A decay by events, and not by the
# clock, also suits times that only number each user's sessions.
HALF_LIVES = {"trend, short": 0.01, "trend, long": 0.1, "popularity": np.inf}
# The weights of the prior that a next-session model is trained on top of.
POPULARITY_PRIOR_WEIGHTS = {"trend, short": 0.3, "trend, long": 0.5}
# The weight of the all-time share in a decayed one, so that a period without events is not fatal.
SMOOTHING = 0.25
MAX_SNAPSHOTS = 256
MAX_SNAPSHOT_VALUES = 3_000_000  # bounds snapshots × items


@dataclass(frozen=True)
class DecayedPopularity:
    """Snapshots of the items' popularity.

    Attributes:
        snapshot_times: `(snapshots,)` ascending. The first precedes all events, and the last
            follows them all.
        log_popularity: `(half-lives, snapshots, items)` the log of an item's share of the events,
            over an even share.
    """

    snapshot_times: np.ndarray
    log_popularity: np.ndarray

    @classmethod
    def from_histories(cls, histories: Histories, num_items: int) -> "DecayedPopularity":
        positions = histories.get_positions()[0]
        times = histories.times[positions].astype(np.float64)
        times[np.isnan(times)] = np.nanmax(times, initial=0)  # an undated event is among the latest

        # Count the events in intervals of about equal size. Equal times share an interval.
        sorted_times = np.sort(times)
        quantiles = np.linspace(0, len(times), MAX_SNAPSHOTS, endpoint=False).astype(int)
        start_times = np.unique(sorted_times[quantiles])
        intervals = np.searchsorted(start_times, times, side="right") - 1
        entries = (np.ones(len(times), np.float32), (intervals, histories.items[positions]))
        counts = sp.csr_matrix(entries, (len(start_times), num_items))

        # A snapshot lies on a boundary between intervals, and time is measured in events.
        boundaries = np.append(np.searchsorted(sorted_times, start_times), len(times))
        boundary_times = np.append(start_times, np.nextafter(times.max(), np.inf))
        snapshot_count = max(2, MAX_SNAPSHOT_VALUES // num_items)
        snapshots = np.unique(np.linspace(0, len(start_times), snapshot_count).round().astype(int))
        midpoints = (boundaries[:-1] + boundaries[1:]) / 2
        ages = (boundaries[snapshots, None] - midpoints) / len(times)  # (snapshots, intervals)
        decayed_counts = [
            np.where(ages > 0, 0.5 ** (np.abs(ages) / half_life), 0).astype(np.float32) @ counts
            for half_life in HALF_LIVES.values()
        ]
        smoothing = SMOOTHING * _normalize_rows(decayed_counts[-1] + 0.5)
        log_popularity = np.empty((len(HALF_LIVES), len(snapshots), num_items), np.float32)
        for index, decayed in enumerate(decayed_counts):
            log_popularity[index] = np.log((_normalize_rows(decayed) + smoothing) * num_items)
        return cls(boundary_times[snapshots], log_popularity)

    def get_snapshot_indices(self, query_times: np.ndarray) -> np.ndarray:
        """Return the latest snapshot that is not after each time. NaN is the end of the log."""
        return np.searchsorted(self.snapshot_times[1:], query_times, side="right")

    @cached_property
    def prior(self) -> np.ndarray:
        """The `(snapshots, items)` log popularity, weighted by `POPULARITY_PRIOR_WEIGHTS`."""
        weights = [POPULARITY_PRIOR_WEIGHTS.get(name, 0) for name in HALF_LIVES]
        return np.tensordot(np.array(weights, np.float32), self.log_popularity, 1)

    def get_training_prior(self, query_times: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the `(Q, M)` prior at `(Q,)` times, for `(Q, M)` items or `(M,)` shared ones."""
        snapshot_indices = self.get_snapshot_indices(query_times)
        if items.ndim == 2:
            return self.prior[snapshot_indices[:, None], items]
        return self.prior[:, items][snapshot_indices]


def _normalize_rows(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(1, keepdims=True), np.float32(1e-30))
