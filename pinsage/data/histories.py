"""Each user's events in time order: the source of training pairs, queries and evaluation sets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pinsage.data.arrays import argsort_by_user_and_time, argsort_stable, expand_ranges, pack_pairs
from pinsage.data.protocol import SplitConfig
from pinsage.data.schema import ColumnSchema
from pinsage.data.window import Window

EVENT_ARRAYS = ("items", "times", "ratings", "types", "is_target")  # one element for each event


@dataclass(frozen=True)
class Histories:
    """History `u` is the slice `starts[u]:ends[u]` of the event arrays.

    Methods that return one element for each event follow the order of `get_positions`.
    """

    starts: np.ndarray  # (histories,)
    ends: np.ndarray  # (histories,)
    items: np.ndarray  # (events,)
    times: np.ndarray  # (events,) NaN if unknown
    ratings: np.ndarray  # (events,) the rating or the weight, NaN if there is neither
    query_times: np.ndarray | None = None  # (histories,) if known
    types: np.ndarray | None = None  # (events,) int8 indices into `Log.event_types`
    is_target: np.ndarray | None = None  # (events,) None means that every event is a target
    negatives: "Histories | None" = None  # each history's events with a negative weight

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, **fields: Any) -> "Histories":
        """Build compact histories from event arrays that are already in order."""
        ends = lengths.cumsum()
        return cls(ends - lengths, ends, **fields)

    @classmethod
    def from_events(
        cls,
        num_users: int,
        users: np.ndarray,
        items: np.ndarray,
        times: np.ndarray,
        ratings: np.ndarray | None = None,
        types: np.ndarray | None = None,
        is_target: np.ndarray | None = None,
    ) -> "Histories":
        """Group events by user and sort them by time. Equal times keep their order."""
        if ratings is None:
            ratings = np.full(len(users), np.nan, np.float32)
        order = argsort_by_user_and_time(users, times)
        return cls.from_lengths(
            np.bincount(users, minlength=num_users),
            items=items.astype(np.int32)[order],
            times=times[order].astype(np.float64),
            ratings=ratings.astype(np.float32)[order],
            types=None if types is None else types.astype(np.int8)[order],
            is_target=None if is_target is None else is_target[order],
        )

    @classmethod
    def from_items(cls, items: np.ndarray) -> "Histories":
        """Build one history from `items`, oldest first, with unknown times and ratings."""
        unknown = np.full(len(items), np.nan, np.float32)
        return cls.from_lengths(np.array([len(items)]), items=items, times=unknown, ratings=unknown)

    @classmethod
    def from_state(cls, state: dict[str, torch.Tensor]) -> "Histories":
        """Invert `to_state`. Other keys are ignored."""
        names = [name for name in ("starts", "ends", *EVENT_ARRAYS) if name in state]
        arrays: dict[str, Any] = {name: state[name].numpy() for name in names}
        return cls(**arrays)

    def to_state(self) -> dict[str, torch.Tensor]:
        """Return the ranges and the event arrays as tensors."""
        arrays = {"starts": self.starts, "ends": self.ends} | self._gather_events(slice(None))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Histories":
        return replace(
            self,
            starts=self.starts[rows],
            ends=self.ends[rows],
            query_times=None if self.query_times is None else self.query_times[rows],
            negatives=None if self.negatives is None else self.negatives[rows],
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def _gather_events(self, positions: np.ndarray | slice) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in EVENT_ARRAYS}
        return {name: array[positions] for name, array in arrays.items() if array is not None}

    def get_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(positions, row_indices)`: each event's index in the arrays, and its history."""
        return expand_ranges(self.starts, self.lengths)

    def get_seen_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(row_indices, items)` of the items that are not new to each history.

        These are the items of its target events and of its events with a negative weight. Pairs
        are sorted by row, and may repeat.
        """
        positions, row_indices = self.get_positions()
        if self.is_target is not None:
            target_mask = self.is_target[positions]
            positions = positions[target_mask]
            row_indices = row_indices[target_mask]
        items = self.items[positions]
        if self.negatives is None:
            return row_indices, items
        negative_rows, negative_items = self.negatives.get_seen_pairs()
        indices = np.searchsorted(row_indices, negative_rows)
        return np.insert(row_indices, indices, negative_rows), np.insert(
            items, indices, negative_items
        )

    def get_query_times(self, question: SplitConfig) -> np.ndarray:
        """Return the time at which each history is queried. Infinity means the end of the log."""
        if self.query_times is not None:
            return self.query_times
        has_common_time = question.split_timestamps or question.test_file
        if has_common_time or not question.strategy.predicts_next_event:
            return np.full(len(self), np.inf)
        if not len(self.times):
            return np.full(len(self), np.inf)
        last_times = self.times[self.ends - 1]  # the next event is immediate
        return np.where(np.isnan(last_times), np.inf, last_times)

    def get_last_events(self, count: int | np.ndarray) -> "Histories":
        """Truncate each history to its last `count` events."""
        return replace(self, starts=np.maximum(self.starts, self.ends - count))

    def count_degrees(self, num_items: int) -> np.ndarray:
        """Return the `(num_items,)` number of events of each item."""
        positions, _ = self.get_positions()
        return np.bincount(self.items[positions], minlength=num_items)

    def compact(self) -> "Histories":
        """Return a copy whose arrays hold only these histories' events, contiguously."""
        return self.filter_by_mask(slice(None))

    def filter_by_mask(self, keep_mask: np.ndarray | slice) -> "Histories":
        """Return a compact copy with the events that `keep_mask` selects."""
        positions, row_indices = self.get_positions()
        return Histories.from_lengths(
            np.bincount(row_indices[keep_mask], minlength=len(self)),
            query_times=self.query_times,
            negatives=self.negatives,
            **self._gather_events(positions[keep_mask]),
        )

    def filter_targets(self) -> "Histories":
        """Drop the events whose type is not a target type. Without types, return `self`."""
        if self.is_target is None:
            return self
        positions, _ = self.get_positions()
        return self.filter_by_mask(self.is_target[positions])

    def get_pair_keys(self) -> np.ndarray:
        """Return `row_index << 32 | item` for each event."""
        positions, row_indices = self.get_positions()
        return pack_pairs(row_indices, self.items[positions])

    def get_first_occurrence_mask(self) -> np.ndarray:
        """Return whether each event is its history's first with that item, of whatever type."""
        keys = self.get_pair_keys()
        order = np.argsort(keys, kind="stable")
        is_repeat = np.diff(keys[order]) == 0
        mask = np.ones(len(keys), bool)
        mask[order[1:][is_repeat]] = False
        return mask

    def assign_chunk_ids(self, size: int) -> np.ndarray:
        """Divide each history into chunks of `size` events, and return each event's chunk id."""
        positions, row_indices = self.get_positions()
        is_chunk_start = (positions - self.starts[row_indices]) % size == 0
        return is_chunk_start.cumsum() - 1

    def assign_timestep_ids(self, max_time_gap: float) -> np.ndarray:
        """Return each event's timestep id. Ids increase through all the histories."""
        positions, row_indices = self.get_positions()
        gaps = self.times[positions] - self.times[positions - 1]
        is_start = _exceeds_gap(gaps, max_time_gap) | (positions == self.starts[row_indices])
        return is_start.cumsum() - 1

    def get_timestep_lags(self, max_time_gap: float) -> np.ndarray:
        """Return, for each event, the number of later timesteps in its history."""
        timestep_ids = self.assign_timestep_ids(max_time_gap)
        if not len(timestep_ids):
            return timestep_ids
        last_timestep_ids = timestep_ids.take(self.lengths.cumsum() - 1)
        return np.repeat(last_timestep_ids, self.lengths) - timestep_ids

    def shuffle(self, rng: np.random.Generator, share: float, ties: bool = False) -> "Histories":
        """Return a copy of compact histories in which some are in random order.

        Args:
            share: The probability that a history is shuffled. Its times then become unknown.
            ties: Whether to shuffle the events with equal times in the other histories too.
        """
        positions, row_indices = self.get_positions()
        is_shuffled = (rng.random(len(self)) < share)[row_indices]
        if ties:
            tied = replace(self, times=np.where(is_shuffled, 0, self.times))
            group_ids = tied.assign_timestep_ids(0.0)
            is_moved = np.bincount(group_ids)[group_ids] > 1
        else:
            group_ids = row_indices
            is_moved = is_shuffled
        sources = rng.permutation(positions[is_moved])
        positions[is_moved] = sources[argsort_stable(group_ids[sources])]
        arrays = self._gather_events(positions)
        arrays["times"] = np.where(is_shuffled, np.nan, self.times)
        return replace(self, **arrays)

    def sample(self, num_events: int) -> "Histories":
        """Return evenly spaced, non-empty histories with about `num_events` events, compacted."""
        stride = 1 + int(self.lengths.sum()) // num_events
        return self[np.flatnonzero(self.lengths)[::stride]].compact()

    def _count_bigram_collisions(self) -> int:
        """Count the ordered pairs of equal item-to-item transitions in compact histories."""
        _, row_indices = self.get_positions()
        bigrams = pack_pairs(self.items[:-1], self.items[1:])[row_indices[:-1] == row_indices[1:]]
        _, counts = np.unique(bigrams, return_counts=True)
        return int((counts * (counts - 1)).sum())

    def compute_shuffled_bigram_ratio(self) -> float:
        """Divide the bigram collisions of compact histories after shuffling by those before.

        The ratio is near 1 if the order carries no information, and near 0 if it carries much.
        """
        shuffled = self.shuffle(np.random.default_rng(0), 1)
        return (shuffled._count_bigram_collisions() + 1) / (self._count_bigram_collisions() + 1)

    def build_window(
        self, positions: np.ndarray, position_in_sequence: np.ndarray, max_time_gap: float
    ) -> Window:
        """Gather the events at the `(B, L)` array indices `positions`."""
        times = self.times[positions].astype(np.float64)
        gaps = np.where(position_in_sequence > 0, times - self.times[positions - 1], np.inf)
        types = np.zeros_like(positions) if self.types is None else self.types[positions]
        return Window(
            items=torch.from_numpy(self.items[positions].astype(np.int64)),
            position_in_sequence=torch.from_numpy(position_in_sequence.astype(np.int64)),
            times=torch.from_numpy(times),
            gaps=torch.from_numpy(gaps.astype(np.float32)),
            ratings=torch.from_numpy(self.ratings[positions]),
            is_timestep_start=torch.from_numpy(_exceeds_gap(gaps, max_time_gap)),
            types=torch.from_numpy(types.astype(np.int64)),
        )

    def recent(self, length: int, max_time_gap: float = -np.inf) -> Window:
        """Return each history's last `length` events.

        A shorter history is padded on the left, and the window's causal mask excludes the padding.
        """
        position_in_sequence = np.maximum(self.lengths[:, None] + np.arange(-length, 0), 0)
        positions = self.starts[:, None] + position_in_sequence
        return self.build_window(positions, position_in_sequence, max_time_gap)


def _exceeds_gap(gaps: np.ndarray, max_time_gap: float) -> np.ndarray:
    """An unknown gap exceeds every finite `max_time_gap`."""
    if max_time_gap == np.inf:
        return np.zeros(gaps.shape, bool)
    return ~(gaps <= max_time_gap)


@dataclass(frozen=True)
class Log:
    """Every user's history: training events, then any validation events, then any test events."""

    histories: Histories
    num_val: np.ndarray  # (users,) held-out events of any type
    num_test: np.ndarray  # (users,)
    num_items: int
    weighted: bool  # whether the ratings are edge weights for the random walks
    question: SplitConfig = SplitConfig()
    schema: ColumnSchema | None = None  # how the log was read, if that was stored
    event_types: tuple[str, ...] = ()  # the names of `histories.types`
    target_events: tuple[str, ...] = ()  # those that are predicted and count as seen
    event_weights: tuple[float, ...] = ()  # one for each type; `ratings` already include them
    end_time: float | None = None  # of the latest row, which deduplication may have merged
    update_checksums: tuple[int, ...] = ()  # of the added tables that had no times

    def to_state(self) -> dict[str, Any]:
        """Return the entries of a run's `data.pt` for this log, as tensors and plain values."""
        counts = {
            "num_val": torch.from_numpy(self.num_val),
            "num_test": torch.from_numpy(self.num_test),
        }
        negatives = self.histories.negatives
        return {
            "events": self.histories.to_state() | counts,
            "negative-events": None if negatives is None else negatives.to_state(),
            "weighted": self.weighted,
            "question": self.question.to_state(),
            "schema": None if self.schema is None else self.schema.to_state(),
            "event-types": self.event_types,
            "target-events": self.target_events,
            "event-weights": self.event_weights,
            "end-time": self.end_time,
            "update-checksums": self.update_checksums,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], num_items: int) -> "Log":
        """Invert `to_state`."""
        events = state["events"]
        histories = Histories.from_state(events)
        if state.get("negative-events"):
            histories = replace(histories, negatives=Histories.from_state(state["negative-events"]))
        num_val = events["num_val"].numpy()
        num_test = events["num_test"].numpy()
        log = cls(histories, num_val, num_test, num_items, state["weighted"])
        return log.with_metadata(state)

    def with_metadata(self, state: dict[str, Any]) -> "Log":
        """Set the fields that a run's `data.pt` and a dataset's `data.pkl` store alike."""
        return replace(
            self,
            question=SplitConfig.from_state(state.get("question", {})),
            schema=ColumnSchema.from_state(state["schema"]) if state.get("schema") else None,
            event_types=tuple(state.get("event-types", ())),
            target_events=tuple(state.get("target-events", ())),
            event_weights=tuple(state.get("event-weights", ())),
            end_time=state.get("end-time"),
            update_checksums=tuple(state.get("update-checksums", ())),
        )

    @property
    def train(self) -> Histories:
        """The training events. Events with a negative weight are not among them."""
        ends = self.histories.ends - self.num_val - self.num_test
        return replace(self.histories, ends=ends, negatives=None)

    def get_history(self, split: str) -> Histories:
        """Return what is known of every user at query time of `split`, "val" or "test"."""
        hidden_counts = self.num_test + self.num_val if split == "val" else self.num_test
        known = replace(self.histories, ends=self.histories.ends - hidden_counts)
        if known.negatives is None or not hidden_counts.any():
            return known
        hidden = replace(self.histories, starts=known.ends)
        keep_mask = self._get_known_negative_mask(known.negatives, hidden, split)
        return replace(known, negatives=known.negatives.filter_by_mask(keep_mask))

    def _get_known_negative_mask(
        self, negatives: Histories, hidden: Histories, split: str
    ) -> np.ndarray:
        """Return which `negatives` precede the `hidden` events, and so reveal nothing of them."""
        question = self.question
        if not question.strategy.is_ordered or (question.test_file and split == "test"):
            return ~np.isin(negatives.get_pair_keys(), hidden.get_pair_keys())
        cutoffs = np.full(len(hidden), np.inf)
        if question.split_timestamps:
            cutoffs[:] = question.split_timestamps[split == "test"]
        else:
            rows = np.flatnonzero(hidden.lengths)
            cutoffs[rows] = hidden.times[hidden.starts[rows]]
        positions, row_indices = negatives.get_positions()
        return negatives.times[positions] < cutoffs[row_indices]

    def get_held_out(self, split: str) -> tuple[Histories, Histories]:
        """Return `(histories, targets)` of the users who have both in `split`, "val" or "test"."""
        known = self.get_history(split)
        counts = self.num_val if split == "val" else self.num_test
        held_out = replace(known, starts=known.ends, ends=known.ends + counts, negatives=None)
        targets = held_out.filter_targets()
        users = np.flatnonzero((targets.lengths > 0) & (known.lengths > 0))

        question = self.question
        is_from_file = question.test_file and split == "test"
        query_times = None
        if question.split_timestamps:
            query_times = np.full(len(users), question.split_timestamps[split == "test"])
        elif question.strategy.predicts_next_session and not is_from_file:
            query_times = held_out.times[held_out.starts[users]]
        return replace(known[users], query_times=query_times), targets[users]

    def build_history(self, items: np.ndarray, user: int | None = None) -> Histories:
        """Return one history that ends with `items`, as target events with unknown times.

        Args:
            items: Item indices, oldest first.
            user: The index of a user whose stored events precede `items`.
        """
        history = Histories.from_items(items)
        if self.event_types:
            types = np.full(len(items), self.event_types.index(self.target_events[0]), np.int8)
            history = replace(history, types=types, is_target=np.ones(len(items), bool))
        if user is None:
            return history
        stored = self.histories[user : user + 1].compact()
        arrays = {
            name: np.concatenate([array, getattr(history, name)])
            for name, array in stored._gather_events(slice(None)).items()
        }
        lengths = stored.lengths + len(items)
        return Histories.from_lengths(lengths, negatives=stored.negatives, **arrays)

    def with_all_as_training(self) -> "Log":
        """Return the log with no held-out events."""
        return replace(self.with_validation_as_training(), num_test=np.zeros_like(self.num_test))

    def with_validation_as_training(self) -> "Log":
        """Return the log with only the test events held out."""
        return replace(self, num_val=np.zeros_like(self.num_val))

    def count_degrees(self) -> np.ndarray:
        """Return the `(num_items,)` number of training events of each item."""
        return self.train.count_degrees(self.num_items)
