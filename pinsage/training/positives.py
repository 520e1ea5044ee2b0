"""Queries and their positives, cut from the users' training histories.

`HistorySampler`   a query is a history up to some timestep, and the next timestep holds its positives
`SubsetSampler`    a query is a random part of a history, and the rest holds its positives
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pinsage.data.histories import Histories, Window, argsort_stable, expand_ranges
from pinsage.data.protocol import SplitConfig
from pinsage.system.console import InputError
from pinsage.training.config import Config

# These fractions of windows lose their timestamps, or their gaps and ratings too, so that a
# history that lacks them is a good query.
TIMESTAMP_DROPOUT = 0.2
CONTEXT_DROPOUT = 0.1
HIDDEN_FRACTION = (0.3, 0.7)  # the range of the fraction of a history that `SubsetSampler` hides


class PositivePairs(NamedTuple):
    """One step's queries and positives, before the negatives are drawn."""

    window: Window  # (B, L)
    is_sliding: bool  # see `Positives`
    items: np.ndarray  # (Q, M)
    seen: Histories | None = None  # for each row of the window, the events that rule out a negative
    query_times: np.ndarray | None = None  # (Q,) the positives' time, if they share one
    fold: int | None = None

    @property
    def latest(self) -> np.ndarray:
        """`(Q, 1)` each query's latest item."""
        return self.window.items.numpy().reshape(len(self.items), -1)[:, -1:]


def select_trainable(train: Histories) -> Histories:
    """Return a compact copy of the histories that have at least two events."""
    histories = train[train.lengths > 1].compact()
    if not len(histories):
        raise InputError("no user has two training events, so there is no pair to learn from")
    return histories


def get_window_length(histories: Histories, config: Config) -> int:
    """Return the width of a training window. A sum needs no padding for the few longest histories."""
    if config.query_encoder != "visits":
        return config.window_length
    return min(config.window_length, int(np.quantile(histories.lengths, 0.95)))


def sample_stratified(rng: np.random.Generator, counts: np.ndarray, num_samples: int) -> np.ndarray:
    """Return `(len(counts), num_samples)` indices below `counts`, spread as evenly as they go."""
    quantiles = (rng.random((len(counts), 1)) + np.arange(num_samples)) / num_samples
    return (quantiles * counts[:, None]).astype(np.int64)


def sample_weighted(
    rng: np.random.Generator, cumulative_weights: np.ndarray, num_samples: int
) -> np.ndarray:
    """Draw indices in proportion to the weights whose running sum is given."""
    return np.searchsorted(cumulative_weights, rng.random(num_samples) * cumulative_weights[-1])


class HistorySampler:
    """Draws queries whose positives are the next event or, under a split by session, the next session.

    Call it with a step's random generator and index.
    """

    def __init__(self, train: Histories, question: SplitConfig, config: Config) -> None:
        self.histories = select_trainable(train)
        self.question = question
        self.config = config
        self.by_session = question.strategy.predicts_next_session
        # Consecutive queries share the work of reading a history.
        self.is_sliding = not self.by_session and config.query_encoder != "visits"
        self.window_length = get_window_length(self.histories, config)
        self.shuffled_share = config.shuffled_share if self.is_sliding else 0.0
        if not question.strategy.is_ordered:
            self.shuffled_share = 1.0
        self._start_pass(0)
        if not len(self.query_ends):  # no user came back for a new item
            self.by_session = False
            self._start_pass(0)

    def _start_pass(self, pass_index: int) -> None:
        """Shuffle what has no order, and find the positives of a query that ends at each event."""
        rng = np.random.default_rng([self.config.seed, pass_index, 1])
        shuffles_ties = not self.question.row_order and not self.by_session
        events = self.histories.shuffle(rng, self.shuffled_share, shuffles_ties)
        positions, users = events.get_positions()
        self.pass_index = pass_index
        self.events = events
        self.position_in_sequence = (positions - events.starts[users]).astype(np.int32)

        is_target = self._get_target_mask()
        self.target_indices = np.flatnonzero(is_target).astype(np.int32)
        self.cumulative_target_count = is_target.cumsum(dtype=np.int32)
        timesteps = (
            events.assign_timestep_ids(self.question.max_time_gap) if self.by_session else positions
        )
        timestep_ends = np.flatnonzero(np.diff(timesteps, append=-1))
        self.positive_counts = np.zeros(len(positions), np.int32)
        self.positive_counts[timestep_ends[:-1]] = np.diff(
            self.cumulative_target_count[timestep_ends]
        )
        self.positive_counts[events.ends - 1] = 0

        self.query_ends = np.flatnonzero(self.positive_counts).astype(np.int32)
        query_users = users[self.query_ends]
        sampling_weights = np.bincount(query_users)[query_users] ** -float(self.config.user_balance)
        self.cumulative_weights = sampling_weights.cumsum()

    def _get_target_mask(self) -> np.ndarray:
        """Mark the events that can be positives. In a session, the blend predicts the repeats."""
        events = self.events
        is_target = np.ones(len(events.items), bool)
        if (
            events.is_target is not None
            and (events.is_target & (self.position_in_sequence > 0)).any()
        ):
            is_target = events.is_target.copy()
        if self.by_session:
            is_target[is_target] = events.filter_by_mask(is_target).get_first_occurrence_mask()
        return is_target

    def __call__(self, rng: np.random.Generator, step: int) -> PositivePairs:
        pass_index = step * self.config.batch_size // len(self.events.items)
        if pass_index != self.pass_index and not self.by_session:
            self._start_pass(pass_index)
        return self._sample_sliding(rng) if self.is_sliding else self._sample_prefixes(rng)

    def _sample_query_ends(self, rng: np.random.Generator, pairs_per_row: int) -> np.ndarray:
        num_rows = math.ceil(self.config.batch_size / pairs_per_row)
        return self.query_ends[sample_weighted(rng, self.cumulative_weights, num_rows)]

    def _sample_sliding(self, rng: np.random.Generator) -> PositivePairs:
        """Draw rows of consecutive events, which may run from one user into the next."""
        length = self.config.history_length if self.config.mask_met else self.window_length
        centers = self._sample_query_ends(rng, length)
        positions = (centers[:, None] + np.arange(length) - length // 2) % len(self.events.items)
        window = self.events.build_window(
            positions, self.position_in_sequence[positions], self.question.max_time_gap
        )
        seen = self._get_prefixes(positions[:, 0], positions[:, 0])
        items = self._sample_positives(rng, positions.ravel(), 1)
        return PositivePairs(apply_context_dropout(rng, window), True, items, seen)

    def _sample_prefixes(self, rng: np.random.Generator) -> PositivePairs:
        """Draw one query for each row, with `num_positives` items of its next timestep."""
        ends = self._sample_query_ends(rng, self.config.num_positives)
        window = self._get_prefixes(ends, ends + 1).recent(
            self.window_length, self.question.max_time_gap
        )
        last_positives = self.target_indices[
            self.cumulative_target_count[ends] + self.positive_counts[ends] - 1
        ]
        seen = self._get_prefixes(ends, last_positives + 1)
        items = self._sample_positives(rng, ends, self.config.num_positives)
        return PositivePairs(
            apply_context_dropout(rng, window), False, items, seen, self.events.times[ends + 1]
        )

    def _get_prefixes(self, positions: np.ndarray, ends: np.ndarray) -> Histories:
        """Return the histories that hold `positions`, each cut off before its element of `ends`."""
        return replace(
            self.events, starts=positions - self.position_in_sequence[positions], ends=ends
        )

    def _sample_positives(
        self, rng: np.random.Generator, ends: np.ndarray, num_positives: int
    ) -> np.ndarray:
        """Return `(Q, num_positives)` items. A query with no next timestep gets its latest item."""
        counts = self.positive_counts[ends]
        target_numbers = self.cumulative_target_count[ends, None] + sample_stratified(
            rng, counts, num_positives
        )
        positions = self.target_indices.take(target_numbers, mode="clip")
        if self.config.skip_prob:
            skips = rng.geometric(1 - self.config.skip_prob, positions.shape) - 1
            later = (positions + skips) % len(self.events.items)
            is_same_user = (
                self.position_in_sequence[later] == self.position_in_sequence[positions] + skips
            )
            positions = np.where(is_same_user, later, positions)
        positions = np.where(counts[:, None] > 0, positions, ends[:, None])
        return self.events.items[positions].astype(np.int64)


class SubsetSampler:
    """The order-free objective: hides a random part of a user's items, and queries with the rest.

    Call it with a step's random generator and index.
    """

    def __init__(self, train: Histories, config: Config) -> None:
        distinct = train.filter_by_mask(train.get_first_occurrence_mask())
        has_distinct_pair = (distinct.lengths > 1).any()
        self.histories = select_trainable(distinct if has_distinct_pair else train)
        self.num_positives = config.num_positives
        self.num_queries = math.ceil(config.batch_size / config.num_positives)
        self.window_length = get_window_length(self.histories, config)
        self.cumulative_weights = (self.histories.lengths ** (1 - config.user_balance)).cumsum()

    def __call__(self, rng: np.random.Generator, step: int) -> PositivePairs:
        histories = self.histories[sample_weighted(rng, self.cumulative_weights, self.num_queries)]
        lengths = histories.lengths
        positions, row_indices = expand_ranges(histories.starts, lengths)
        order = argsort_stable(row_indices << 20 | rng.integers(1 << 20, size=len(positions)))
        shuffled_positions = positions[order]  # each row's events, in random order

        hidden_counts = np.round(lengths * rng.uniform(*HIDDEN_FRACTION, len(lengths))).astype(
            np.int64
        )
        hidden_counts = np.maximum(hidden_counts, 1)
        visible_counts = lengths - hidden_counts
        starts = lengths.cumsum() - lengths
        hidden = (starts + visible_counts)[:, None] + sample_stratified(
            rng, hidden_counts, self.num_positives
        )
        items = histories.items[shuffled_positions[hidden]].astype(np.int64)

        position_in_sequence = np.maximum(
            visible_counts[:, None] + np.arange(-self.window_length, 0), 0
        )
        visible = shuffled_positions[starts[:, None] + position_in_sequence]
        window = histories.build_window(visible, position_in_sequence, np.inf)
        return PositivePairs(window, False, items, histories)


def apply_context_dropout(rng: np.random.Generator, window: Window) -> Window:
    """Make the timestamps, gaps and ratings of some rows unknown, in place."""
    uniform_noise = rng.random(len(window.items))
    window.times.numpy()[uniform_noise < TIMESTAMP_DROPOUT] = np.nan
    window.gaps.numpy()[uniform_noise < CONTEXT_DROPOUT] = np.nan
    window.ratings.numpy()[uniform_noise < CONTEXT_DROPOUT] = np.nan
    return window
