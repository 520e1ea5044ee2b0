"""The evaluation protocol of a dataset: one class for each split, and the split's parameters.

A split divides each user's events into timesteps. The last timestep with a target event is held
out for the test, and the one before it for validation.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pinsage.data.arrays import argsort_by_user_and_time
from pinsage.data.sessions import get_codes, get_session_item_keys, hash_ids


class Split(ABC):
    """A value of `--split`."""

    name: str
    description: str
    is_ordered = True  # whether the order of a user's events carries information
    predicts_next_event = False
    predicts_next_session = False

    @abstractmethod
    def get_max_time_gap(self, config: "SplitConfig") -> float:
        """Return the longest gap between two events whose order carries no information."""

    @abstractmethod
    def assign_timestep_ids(self, events: pd.DataFrame, config: "SplitConfig") -> np.ndarray:
        """Return the timestep id of each of the ordered, deduplicated `events`.

        Ids count up from 0 through all users, and a user's highest ids are held out.
        """

    def get_session_gap(self, config: "SplitConfig") -> float:
        """Return the longest gap within which repeats of an item are merged."""
        return config.visit_gap

    def count_held_out_events(self, events: pd.DataFrame, config: "SplitConfig") -> int:
        """Return how many of a user's last events may be held out from within a session."""
        return 0


class LastEventSplit(Split):
    """Leave-one-out on each user's last event."""

    name = "last-event"
    description = "predict the next event; each user's last event is held out"
    predicts_next_event = True

    def get_max_time_gap(self, config: "SplitConfig") -> float:
        return -np.inf if config.row_order else 0.0

    def count_held_out_events(self, events: pd.DataFrame, config: "SplitConfig") -> int:
        if config.split_timestamps:
            return 0
        if "is_target" in events:
            return len(events)
        return 1 if config.test_file else 2

    def assign_timestep_ids(self, events: pd.DataFrame, config: "SplitConfig") -> np.ndarray:
        """Give each event its own timestep, unless there are event types.

        Then a timestep extends from an item's first event in a session to its target event, since
        the cart that precedes a purchase would reveal it. Equal times share a timestep too.
        """
        if "is_target" not in events:
            return np.arange(len(events))
        users = get_codes(events["user"])
        has_sessions = config.visit_gap > 0  # an untimed log has one session for each row
        session_ids = events["session"].to_numpy() if has_sessions else users
        keys = get_session_item_keys(events, session_ids)
        rows = np.arange(len(events))
        target_rows = pd.Series(rows).where(events["is_target"].to_numpy())
        next_target_rows = target_rows.groupby(keys).bfill().fillna(-1).to_numpy()
        is_boundary = np.maximum.accumulate(next_target_rows)[:-1] < rows[1:]
        if not config.row_order:
            is_boundary &= (np.diff(events["timestamp"]) != 0) | (np.diff(users) != 0)
        return np.append(0, is_boundary.cumsum())


class LastSessionSplit(Split):
    """Leave-one-out on each user's last session."""

    name = "last-visit"
    description = "predict the next session; each user's last session is held out"
    predicts_next_session = True

    def get_max_time_gap(self, config: "SplitConfig") -> float:
        return config.visit_gap

    def assign_timestep_ids(self, events: pd.DataFrame, config: "SplitConfig") -> np.ndarray:
        return events["session"].to_numpy()


class RandomSplit(Split):
    """Leave-one-out on an item that a hash of the ids chooses."""

    name = "random"
    description = "complete a set of items; a random item of each user is held out"
    is_ordered = False

    def get_max_time_gap(self, config: "SplitConfig") -> float:
        return np.inf

    def get_session_gap(self, config: "SplitConfig") -> float:
        return np.inf

    def assign_timestep_ids(self, events: pd.DataFrame, config: "SplitConfig") -> np.ndarray:
        """Give all of a user's events of one item one timestep, with the target items last."""
        users = get_codes(events["user"])
        keys = get_session_item_keys(events, users)
        groups = users
        if "is_target" in events:
            is_target_item = np.isin(keys, keys[events["is_target"].to_numpy()])
            groups = 2 * users.astype(np.int64) + is_target_item
        order = argsort_by_user_and_time(groups, hash_ids(events))
        timestep_ids = np.empty(len(events), np.int64)
        timestep_ids[order] = np.cumsum(np.diff(keys[order], prepend=-1) != 0) - 1
        return timestep_ids


SPLITS = {split.name: split for split in (LastEventSplit(), LastSessionSplit(), RandomSplit())}


@dataclass(frozen=True)
class SplitConfig:
    """The protocol that training, validation, the test and the recommendations all follow."""

    split: str = LastEventSplit.name  # a key of `SPLITS`
    visit_gap: float = 0.0  # a longer gap between two of a user's events starts a new session
    row_order: bool = True  # whether the order of events with equal times carries information
    split_timestamps: tuple[float, float] | None = None  # the starts of validation and the test
    test_file: bool = False  # whether the test events came from `--test`

    def to_state(self) -> dict[str, Any]:
        """Return the stored form. Checkpoints hold its checksum, so the key order is fixed."""
        return {
            "split": self.split,
            "visit_gap": self.visit_gap,
            "row_order": self.row_order,
            "periods": self.split_timestamps,
            "test_file": self.test_file,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SplitConfig":
        """Invert `to_state`. A missing key gets its default."""
        fields = dict(state)
        split_timestamps = fields.pop("periods", None)
        return cls(**fields, split_timestamps=split_timestamps)

    @property
    def strategy(self) -> Split:
        return SPLITS[self.split]

    @property
    def max_time_gap(self) -> float:
        """Events with no longer gap between them form one timestep of a query."""
        return self.strategy.get_max_time_gap(self)

    @property
    def session_gap(self) -> float:
        """Repeats of an item with no longer gap between the user's events are merged."""
        return self.strategy.get_session_gap(self)
