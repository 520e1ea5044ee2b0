"""The ranks of the targets among all the candidates, ties included, found without sorting."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.retrieval import reduce_scores, select_top_k
from pinsage.ranking.scorers import Scorer
from pinsage.ranking.terms import FLOATS_PER_CHUNK, ItemPairs, split_range


@dataclass(frozen=True)
class TargetRanks:
    """Each user's best targets and those that may be in the top K, by user and then by rank.

    A target that is no candidate is left out. The methods average over all orders of each tie.
    """

    users: np.ndarray  # (targets,) rows of the evaluation set
    higher_counts: np.ndarray  # (targets,) the items with a higher score
    tie_sizes: np.ndarray  # (targets,) the items with the same score, the target included
    user_count: int

    def sum_gains(self, gains: np.ndarray) -> np.ndarray:
        """Return each user's total, if a target at rank `r` gains `gains[r - 1]`, or 0 beyond."""
        cumulative_gains = np.append(0, gains.cumsum())
        before_tie = cumulative_gains.take(self.higher_counts, mode="clip")
        after_tie = cumulative_gains.take(self.higher_counts + self.tie_sizes, mode="clip")
        return np.bincount(self.users, (after_tie - before_tie) / self.tie_sizes, self.user_count)

    def compute_first_hits(self, cutoffs: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(users, cutoffs)` probability of a hit, and the `(users,)` reciprocal rank."""
        hits = np.zeros((self.user_count, len(cutoffs)))
        reciprocal_ranks = np.zeros(self.user_count)
        users, best, groups = np.unique(self.users, return_index=True, return_inverse=True)
        higher_counts = self.higher_counts[best]
        tie_sizes = self.tie_sizes[best]
        last_ranks = higher_counts + tie_sizes

        # A single target is equally likely to have any rank of its tie.
        hits[users] = ((np.array(cutoffs) - higher_counts[:, None]) / tie_sizes[:, None]).clip(0, 1)
        harmonic = np.append(0, (1 / np.arange(1, last_ranks.max(initial=0) + 1)).cumsum())
        reciprocal_ranks[users] = (harmonic[last_ranks] - harmonic[higher_counts]) / tie_sizes

        # The first of several targets in one tie has a negative hypergeometric distribution.
        is_in_best_tie = self.higher_counts == higher_counts[groups]
        target_counts = np.bincount(groups[is_in_best_tie], minlength=len(users))
        for index in np.flatnonzero(target_counts > 1):
            offsets = np.arange(tie_sizes[index] - target_counts[index] + 1)
            survival = np.cumprod(1 - target_counts[index] / (tie_sizes[index] - offsets))
            probabilities = -np.diff(survival, prepend=1)
            ranks = higher_counts[index] + 1 + offsets
            hits[users[index]] = [probabilities[ranks <= cutoff].sum() for cutoff in cutoffs]
            reciprocal_ranks[users[index]] = (probabilities / ranks).sum()
        return hits, reciprocal_ranks


def compute_target_ranks(
    scorers: Sequence[Scorer], evaluation_set: EvaluationSet, max_cutoff: int
) -> list[TargetRanks]:
    """Rank a non-empty set's targets under each scorer, in one pass on the scorers' device."""
    users, items = evaluation_set.get_target_pairs()
    user_count = len(evaluation_set)

    @functools.cache
    def get_targets(device: torch.device) -> ItemPairs:
        return ItemPairs.from_arrays(users, items, user_count, device)

    def rank_chunk(rows: slice, scores: Tensor) -> tuple[Tensor, ...]:
        targets = get_targets(scores.device)
        target_range = targets.get_range(rows)
        row_indices = targets.row_indices[target_range] - rows.start
        return _rank_targets(scores, row_indices, targets.items[target_range], max_cutoff).unbind()

    counts = reduce_scores(
        rank_chunk, scorers, evaluation_set.histories, evaluation_set.item_filter
    )
    results = []
    for higher_counts, tie_sizes in torch.stack(counts, dim=1).cpu().numpy().astype(np.int64):
        order = np.lexsort((higher_counts, users))
        order = order[tie_sizes[order] > 0]
        results.append(
            TargetRanks(users[order], higher_counts[order], tie_sizes[order], user_count)
        )
    return results


def _rank_targets(scores: Tensor, row_indices: Tensor, items: Tensor, max_cutoff: int) -> Tensor:
    """Return the `(2, targets)` numbers of higher and of equal scores.

    Both are 0 for a target that is no candidate. The second is also 0 for a target that is neither
    its row's best nor in the top `max_cutoff`.
    """
    values = scores[row_indices, items]
    is_candidate = values > -torch.inf  # false for NaN too
    if len(values) == len(scores):
        return _count_higher_and_equal(scores, values) * is_candidate

    top_values = select_top_k(scores, max_cutoff)[0]  # (rows, K)
    counts = _count_higher_and_equal(top_values[row_indices], values)
    best_values = values.new_full((len(scores),), -torch.inf)
    best_values.scatter_reduce_(0, row_indices, values.where(is_candidate, -torch.inf), "amax")
    # The best target may lie below the top K, and a tie at rank K may go on below it.
    for thresholds in (best_values, top_values[:, -1]):
        row_counts = _count_higher_and_equal(scores, thresholds)
        counts = row_counts[:, row_indices].where(values == thresholds[row_indices], counts)
    return counts * is_candidate


def _count_higher_and_equal(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Return `(2, rows)` counts. Comparing into floats is faster than summing Booleans."""
    chunk_size = max(1, FLOATS_PER_CHUNK[scores.device.type] // scores.shape[1])
    buffer = torch.empty_like(scores[:chunk_size])
    counts = scores.new_empty(2, len(scores))
    for rows in split_range(len(scores), chunk_size):
        for index, compare in enumerate((torch.gt, torch.eq)):
            matches = buffer[: rows.stop - rows.start]
            counts[index, rows] = compare(scores[rows], thresholds[rows, None], out=matches).sum(1)
    return counts
