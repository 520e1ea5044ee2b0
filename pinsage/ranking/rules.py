"""Business rules, which act on the scores before the top K are selected.

They are the item filters `only` and `exclude`, a cap on the items of one category, and a
popularity penalty.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.columns import normalize_text, split_labels
from pinsage.ranking.retrieval import PairArrays, select_top_k
from pinsage.system.console import InputError

ListUsers: TypeAlias = pd.Index | list[str] | None  # the id of each list's user, if there is one
CANDIDATES_PER_RANK = 8  # a category cap examines the top `8 * k` items before all the others
CALIBRATION_LIST_LENGTH = 10
BISECTION_STEPS = 12


@dataclass(frozen=True)
class ItemSelection:
    """The items of `only` or `exclude`: one set for all lists, or one set for each user."""

    item_mask: np.ndarray  # (items,) whether the item is in any set
    user_ids: pd.Index | None = None  # None if all lists share one set
    user_items: sp.csr_matrix | None = None  # (users + 1, items); the last row is empty

    @classmethod
    def from_items(cls, items: np.ndarray | list[int], num_items: int) -> "ItemSelection":
        """Build the set that all lists share from item indices."""
        item_mask = np.zeros(num_items, bool)
        item_mask[items] = True
        return cls(item_mask)

    @classmethod
    def from_pairs(cls, user_ids: pd.Index, items: np.ndarray, num_items: int) -> "ItemSelection":
        """Build a per-user filter from parallel arrays of external user ids and item indices."""
        rows, distinct_ids = pd.factorize(user_ids)
        shape = (len(distinct_ids) + 1, num_items)
        user_items = sp.csr_matrix((np.ones(len(rows), bool), (rows, items)), shape)
        return cls(cls.from_items(items, num_items).item_mask, distinct_ids, user_items)

    def get_pairs(self, user_ids: ListUsers) -> PairArrays | None:
        """Return the sets of the lists of `user_ids`, or None if `item_mask` applies to all."""
        if user_ids is None or self.user_ids is None or self.user_items is None:
            return None
        rows = self.user_ids.get_indexer(user_ids)  # -1 selects the empty row
        list_indices, items = self.user_items[rows].nonzero()
        return list_indices.astype(np.int64), items.astype(np.int64)


def calibrate_popularity_penalty(scores: Tensor, degrees: Tensor, penalty: float) -> float:
    """Find the weight of `log(1 + degree)` that divides the lists' mean degree by `2 ** penalty`.

    A penalty is defined by this effect, so it means the same on every run. The weight is found by
    bisection. If no weight has that much effect, the result is the bound of the search.

    Args:
        scores: `(queries, items)` for typical queries, with -inf for an item that is no candidate.
        degrees: `(items,)` the number of events of each item, as floats.
    """
    log_degrees = degrees.log1p()

    def compute_mean_degree(weight: float) -> float:
        top_scores, items = select_top_k(scores - weight * log_degrees, CALIBRATION_LIST_LENGTH)
        return degrees[items[top_scores.isfinite()]].mean().item()

    finite_scores = scores[scores.isfinite()]
    if len(finite_scores) < 2:
        return 0.0
    target_degree = compute_mean_degree(0.0) * 2 ** -np.clip(penalty, -64, 64)
    bound = 8 * finite_scores.std().item() / max(log_degrees.std().item(), 1e-6)
    lower, upper = sorted((0.0, math.copysign(bound, penalty)))
    for _ in range(BISECTION_STEPS):
        weight = (lower + upper) / 2
        if compute_mean_degree(weight) > target_degree:
            lower = weight
        else:
            upper = weight
    return upper if penalty > 0 else lower


@dataclass(frozen=True)
class CategoryLabels:
    """Every item's labels in one column. An item has any number of them."""

    labels: Tensor  # (items, most labels of one item) from 1 to `num_labels`, padded with 0
    num_labels: int

    @classmethod
    def from_column(
        cls, items: pd.DataFrame, column: str, device: torch.device
    ) -> "CategoryLabels":
        """Parse `items[column]`, in which `|` separates an item's labels."""
        if column not in items:
            raise InputError(
                f"max_per_category (--max-per-category): the items have no column {column!r}; "
                f"their columns are {', '.join(map(repr, items))}"
            )
        codes, cells = pd.factorize(items[column].astype(str).fillna(""))
        label_ids: dict[str, int] = {}
        rows = []
        for cell in cells:
            names = sorted({normalize_text(name) for name in split_labels(cell)})
            rows.append([label_ids.setdefault(name, len(label_ids) + 1) for name in names])
        labels = np.zeros((len(rows), max(1, *map(len, rows))), np.int64)
        for padded_row, row in zip(labels, rows, strict=True):
            padded_row[: len(row)] = row
        return cls(torch.from_numpy(labels[codes]).to(device), len(label_ids))

    def select_top_items(self, scores: Tensor, k: int, limit: int) -> tuple[Tensor, Tensor]:
        """Select greedily: each rank gets the best item none of whose labels has `limit` items yet.

        Args:
            scores: `(lists, items)`, overwritten.
            k: at most the number of items.

        Returns `(lists, k)` scores and items. A score is -inf where no item is eligible.
        """
        num_lists, num_items = scores.shape
        rows = torch.arange(num_lists, device=scores.device)
        num_candidates = min(CANDIDATES_PER_RANK * k, num_items)
        candidate_scores, candidates = select_top_k(scores, num_candidates)
        candidate_labels = self.labels[candidates]  # (lists, candidates, labels)
        label_counts = scores.new_zeros(num_lists, self.num_labels + 1)
        is_open = torch.ones_like(rows, dtype=torch.bool)  # False once no item is eligible
        top_scores = scores.new_empty(num_lists, k)
        top_items = candidates.new_empty(num_lists, k)

        for rank in range(k):
            # A list with no candidate left takes new ones from all of its eligible items.
            exhausted = rows[is_open & candidate_scores.amax(1).isneginf()]
            if len(exhausted):
                is_capped = self._find_capped_items(label_counts[exhausted] >= limit)
                eligible_scores = scores[exhausted].masked_fill_(is_capped, -torch.inf)
                best = eligible_scores.topk(num_candidates)
                candidate_scores[exhausted] = best.values
                candidates[exhausted] = best.indices
                candidate_labels[exhausted] = self.labels[best.indices]

            best_scores, columns = candidate_scores.max(1)
            best_items = candidates[rows, columns]
            top_scores[:, rank] = best_scores
            top_items[:, rank] = best_items
            is_open = ~best_scores.isneginf()

            scores[rows, best_items] = -torch.inf
            candidate_scores[rows, columns] = -torch.inf
            best_labels = self.labels[best_items]
            label_counts.scatter_add_(1, best_labels, (best_labels > 0).to(scores.dtype))
            counts = label_counts.gather(1, candidate_labels.flatten(1)).view_as(candidate_labels)
            candidate_scores.masked_fill_(counts.amax(2) >= limit, -torch.inf)
        return top_scores, top_items

    def _find_capped_items(self, is_full: Tensor) -> Tensor:
        """Map `(lists, num_labels + 1)` full labels to `(lists, items)` items that have one."""
        table = is_full.T.float().contiguous()
        return F.embedding_bag(self.labels, table, mode="sum").T > 0


@dataclass(frozen=True)
class Rules:
    """The parsed options of one call. The defaults change no list."""

    only: ItemSelection | None = None
    exclude: ItemSelection | None = None
    popularity_penalty: float = 0.0
    category_labels: CategoryLabels | None = None
    category_limit: int = 0

    def resolve_filters(
        self, user_ids: ListUsers
    ) -> tuple[np.ndarray | None, PairArrays | None, PairArrays | None]:
        """Return the mask of items allowed in any list, and the per-user `only` and `exclude`."""
        allowed = None
        only_pairs = None
        exclude_pairs = None
        if self.only:
            allowed = self.only.item_mask
            only_pairs = self.only.get_pairs(user_ids)
        if self.exclude:
            exclude_pairs = self.exclude.get_pairs(user_ids)
            if exclude_pairs is None:
                is_kept = ~self.exclude.item_mask
                allowed = is_kept if allowed is None else allowed & is_kept
        return allowed, only_pairs, exclude_pairs
