"""The queries that a scorer is evaluated on: a history, and its user's held-out items."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pinsage.data.arrays import pack_pairs
from pinsage.data.histories import Histories, Log
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.retrieval import ItemFilter


@dataclass(frozen=True)
class EvaluationSet:
    """Histories and their targets.

    Only items with an event that is known at query time are candidates. Any other item is in the
    catalog only because somebody's held-out event names it, so a scorer that preferred items with
    no events would be rewarded for knowing the answers.
    """

    histories: Histories
    targets: Histories  # for each history, one or more distinct items
    num_items: int
    include_seen: bool = False  # whether a history's own items are candidates and targets too
    allowed: np.ndarray | None = None  # (items,) mask of the candidates; None for all

    @classmethod
    def from_log(cls, log: Log, split: str, include_seen: bool = False) -> "EvaluationSet":
        """Return the queries of "val" or "test". On a large log they are a fixed sample."""
        histories, targets = log.get_held_out(split)
        known_mask = log.get_history(split).count_degrees(log.num_items) > 0
        allowed = None if known_mask.all() else known_mask
        result = cls(histories, targets, log.num_items, True, allowed)
        result = result.sample(get_max_query_count(log.num_items, split))
        keep_mask = result.targets.get_first_occurrence_mask()
        if log.question.split_timestamps:
            # A test from a date asks only about the users and the items that existed on that date.
            keep_mask &= known_mask[result.targets.compact().items]
        result = result._filter_targets(keep_mask)
        return result if include_seen else result.without_seen()

    def __len__(self) -> int:
        return len(self.histories)

    def __getitem__(self, rows: np.ndarray | slice) -> "EvaluationSet":
        return replace(self, histories=self.histories[rows], targets=self.targets[rows])

    @property
    def item_filter(self) -> ItemFilter:
        return ItemFilter(self.include_seen, self.allowed)

    def sample(self, limit: int) -> "EvaluationSet":
        """Return at most `limit` of the queries, the same ones in every call."""
        return self if len(self) <= limit else self[sample_indices(len(self), limit)]

    def without_seen(self) -> "EvaluationSet":
        """Return the set in which a history's seen items are neither candidates nor targets."""
        seen_keys = pd.Index(pack_pairs(*self.histories.get_seen_pairs()))
        target_keys = pd.Index(self.targets.get_pair_keys())
        repeated_keys = seen_keys[seen_keys.isin(target_keys)]  # hashes only the fewer keys
        return replace(self, include_seen=False)._filter_targets(~target_keys.isin(repeated_keys))

    def get_target_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(row_indices, items)` of the targets."""
        positions, row_indices = self.targets.get_positions()
        return row_indices, self.targets.items[positions]

    def compute_non_candidate_share(self) -> float:
        """Return the share of the targets that are no candidates, and so count as misses."""
        if self.allowed is None:
            return 0.0
        return float(np.mean(~self.allowed[self.get_target_pairs()[1]]))

    def _filter_targets(self, keep_mask: np.ndarray) -> "EvaluationSet":
        """Keep the targets in `keep_mask`, and the queries that still have one."""
        targets = self.targets.filter_by_mask(keep_mask)
        return replace(self, targets=targets)[np.flatnonzero(targets.lengths)]


def get_max_query_count(num_items: int, split: str) -> int:
    """Return the number of queries of "val" or "test" that are ranked at most."""
    validation_count = int(np.clip(4e8 // num_items, 1000, 20_000))
    return validation_count if split == "val" else 10 * validation_count


def sample_indices(count: int, limit: int) -> np.ndarray:
    """Return a fixed, ascending sample of at most `limit` indices below `count`."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, limit), replace=False))


def build_evaluation_sets(log: Log, split: str) -> dict[str, EvaluationSet]:
    """Return the set of items that are "new" to the user and, if any target repeats, of "any"."""
    any_set = EvaluationSet.from_log(log, split, include_seen=True)
    new_set = any_set.without_seen()
    evaluation_sets = {"new": new_set} if len(new_set) else {}
    if any_set.targets.lengths.sum() > new_set.targets.lengths.sum():
        evaluation_sets["any"] = any_set
    return evaluation_sets


def build_ground_truth(dataset: dict[str, Any]) -> tuple[np.ndarray, sp.csr_matrix]:
    """Return the users that `EvaluationSet` would validate, and their rows of new targets.

    `dataset` is the content of `data.pkl`, with the training graph under "train-graph".
    """
    targets = dataset["val-matrix"].tocsr().astype(bool)
    edges = dataset["train-graph"].edges(etype=dataset["user-to-item-type"])
    users, items = (nodes.cpu().numpy() for nodes in edges)
    seen = sp.csr_matrix((np.ones(len(users), bool), (users, items)), targets.shape)
    queried = np.flatnonzero((targets.getnnz(1) > 0) & (seen.getnnz(1) > 0))
    queried = queried[sample_indices(len(queried), get_max_query_count(seen.shape[1], "val"))]
    targets = targets[queried] > seen[queried]
    if SplitConfig.from_state(dataset.get("question", {})).split_timestamps:
        targets = targets.multiply(seen.getnnz(0) > 0).tocsr()
    return queried, targets
