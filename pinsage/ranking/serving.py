"""Rank the items of a trained run for histories or for items, in internal indices."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.data.popularity import DecayedPopularity
from pinsage.ranking.ann_index import AnnIndex
from pinsage.ranking.explanations import POPULAR, explain_recommendations
from pinsage.ranking.related import build_related_scorer, create_single_item_histories
from pinsage.ranking.retrieval import (
    ItemFilter,
    iterate_scores,
    reduce_scores,
    score_pairs,
    select_top_items,
)
from pinsage.ranking.rules import ListUsers, Rules, calibrate_popularity_penalty
from pinsage.ranking.run import Run
from pinsage.ranking.scorers import ConstantScorer, EmbeddingScorer, Scorer
from pinsage.system.console import InputError

# The popularity penalty is calibrated on as many queries as have this many scores, within a range.
CALIBRATION_SCORE_COUNT = 1 << 22
CALIBRATION_QUERY_RANGE = (32, 512)
EXPLAINED_ITEMS_PER_CHUNK = 5000


class TopKResult(NamedTuple):
    """Ranked lists, best first. All arrays have the shape `(lists, k)`."""

    scores: np.ndarray  # -inf where a list has fewer than k items
    items: np.ndarray
    reasons: np.ndarray | None = None  # from `explain_recommendations`


@dataclass(frozen=True)
class Retriever:
    """A scorer, with the means of selecting its top items under `Rules`."""

    scorer: Scorer
    log_histories: Histories  # of all users: their events define popularity
    calibration_histories: Histories  # typical queries of `scorer`
    num_items: int
    index: AnnIndex | None = None
    _penalty_weights: dict[tuple[float, bool], float] = field(default_factory=dict)

    def select_top_items(
        self,
        histories: Histories,
        k: int,
        include_seen: bool,
        rules: Rules,
        user_ids: ListUsers = None,
    ) -> TopKResult:
        """Return a list for each history. `user_ids` selects each one's per-user filters."""
        allowed, only_pairs, exclude_pairs = rules.resolve_filters(user_ids)
        options: dict[str, Any] = {"only": only_pairs, "exclude": exclude_pairs}
        if rules.popularity_penalty:
            options["item_offsets"] = self._get_penalty_offsets(
                rules.popularity_penalty, include_seen
            )

        if rules.category_labels is None:
            search = self.index.select_top_items if self.index else select_top_items
            scores, items = search(
                self.scorer, histories, self.num_items, k, include_seen, allowed, **options
            )
            return TopKResult(scores.numpy(), items.numpy())

        labels = rules.category_labels
        scores, items = reduce_scores(
            lambda _, chunk: labels.select_top_items(chunk, k, rules.category_limit),
            [self.scorer],
            histories,
            ItemFilter(include_seen, allowed, **options),
        )
        return TopKResult(scores[0].cpu().numpy(), items[0].cpu().numpy())

    def _get_penalty_offsets(self, penalty: float, include_seen: bool) -> np.ndarray:
        """Return the `(items,)` values that `penalty` adds to the scores. Their mean is 0."""
        if (penalty, include_seen) not in self._penalty_weights:
            item_filter = ItemFilter(include_seen)
            chunks = iterate_scores([self.scorer], self.calibration_histories, item_filter)
            scores = torch.cat([chunk.clone() for _, (chunk,) in chunks])
            degrees = torch.from_numpy(self._degrees).to(scores.device)
            weight = calibrate_popularity_penalty(scores, degrees, penalty)
            self._penalty_weights[penalty, include_seen] = weight
        log_degrees = np.log1p(self._degrees)
        return self._penalty_weights[penalty, include_seen] * (log_degrees.mean() - log_degrees)

    @cached_property
    def _degrees(self) -> np.ndarray:
        return self.log_histories.count_degrees(self.num_items).astype(np.float32)


@dataclass(frozen=True)
class Ranker:
    """Chooses the scorer for each kind of query. Each scorer is built on first use."""

    run: Run
    network: EmbeddingScorer
    index: AnnIndex | None = None
    related_index: AnnIndex | None = None
    _retrievers: dict[str, Retriever] = field(default_factory=dict)

    def recommend_items(
        self,
        histories: Histories,
        user_ids: ListUsers,
        k: int,
        include_seen: bool,
        rules: Rules,
        explain: bool,
    ) -> TopKResult:
        """Return a list for each history. An empty history gets the current bestsellers."""
        k = self._clip_list_length(k)
        retriever = self._get_user_retriever(include_seen)
        has_events = histories.lengths > 0
        if len(histories) and has_events.all():
            result = retriever.select_top_items(histories, k, include_seen, rules, user_ids)
        else:
            shape = (len(histories), k)
            result = TopKResult(np.empty(shape, np.float32), np.empty(shape, np.int64))
            for group, rows in self._group_by_retriever(has_events, include_seen):
                group_ids = None if user_ids is None else pd.Index(user_ids)[rows]
                part = group.select_top_items(histories[rows], k, include_seen, rules, group_ids)
                result.scores[rows] = part.scores
                result.items[rows] = part.items
        if not explain:
            return result
        return result._replace(reasons=self._explain_items(retriever, histories, result.items))

    def find_related_items(
        self, items: np.ndarray, k: int, method: str | None, rules: Rules
    ) -> TopKResult:
        """Return a list of related items for each of `items`."""
        histories = create_single_item_histories(items)
        retriever = self._get_related_retriever(method)
        return retriever.select_top_items(histories, self._clip_list_length(k), False, rules)

    def score_pairs(
        self, histories: Histories, row_indices: np.ndarray, items: np.ndarray, include_seen: bool
    ) -> np.ndarray:
        """Return the score that `items[i]` has in the list of `histories[row_indices[i]]`."""
        scores = np.empty(len(items), np.float32)
        has_events = histories.lengths[row_indices] > 0
        for retriever, pairs in self._group_by_retriever(has_events, include_seen):
            pair_scores = score_pairs(retriever.scorer, histories, row_indices[pairs], items[pairs])
            scores[pairs] = pair_scores.numpy()
        return scores

    def get_item_biases(self) -> np.ndarray:
        """Return `(items,)` biases, with the final value of any trend under the network."""
        scorer: Any = self.run.build_scorer(self.network, alone="network")
        return scorer.get_item_biases().cpu().numpy()

    def _clip_list_length(self, k: int) -> int:
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be an integer of at least 1, got {k!r}")
        return min(int(k), self.run.log.num_items)

    def _group_by_retriever(
        self, has_events: np.ndarray, include_seen: bool
    ) -> Iterator[tuple[Retriever, np.ndarray]]:
        """Yield the indices with events and those without, if any, each with their retriever."""
        if has_events.any():
            yield self._get_user_retriever(include_seen), np.flatnonzero(has_events)
        if not has_events.all():
            yield self._bestsellers, np.flatnonzero(~has_events)

    def _create_retriever(
        self, scorer: Scorer, calibration_histories: Histories, index: AnnIndex | None = None
    ) -> Retriever:
        log = self.run.log
        return Retriever(scorer, log.histories, calibration_histories, log.num_items, index)

    def _get_user_retriever(self, include_seen: bool) -> Retriever:
        candidate_mode = "any" if include_seen else "new"
        if candidate_mode not in self._retrievers:
            scorer = self.run.build_scorer(self.network, candidate_mode)
            histories = self.run.log.histories
            users = sample_queries(np.flatnonzero(histories.lengths), self.run.log.num_items)
            sample = histories[users]
            self._retrievers[candidate_mode] = self._create_retriever(scorer, sample, self.index)
        return self._retrievers[candidate_mode]

    def _get_related_retriever(self, method: str | None) -> Retriever:
        key = f"related by {method}"
        if key not in self._retrievers:
            scorer = build_related_scorer(self.run, self.network, method)
            num_items = self.run.log.num_items
            sample = create_single_item_histories(sample_queries(np.arange(num_items), num_items))
            self._retrievers[key] = self._create_retriever(scorer, sample, self.related_index)
        return self._retrievers[key]

    @cached_property
    def _bestseller_scores(self) -> Tensor:
        """`(items,)` the mean of the time-decayed log popularities at the end of the log."""
        log = self.run.log
        if self.run.counts:
            trend = self.run.counts.trend
        else:
            trend = DecayedPopularity.from_histories(log.histories, log.num_items)
        scores = trend.log_popularity[:-1, -1].mean(0)  # the last half-life is infinite
        return torch.from_numpy(scores).to(self.network.item_embeddings.device)

    @cached_property
    def _bestsellers(self) -> Retriever:
        scorer = ConstantScorer(self._bestseller_scores)
        return self._create_retriever(scorer, Histories.from_items(np.arange(0)))

    def _explain_items(
        self, retriever: Retriever, histories: Histories, items: np.ndarray
    ) -> np.ndarray:
        reasons = np.full(items.shape, POPULAR)
        nonempty_rows = np.flatnonzero(histories.lengths)
        chunk_size = 1 + EXPLAINED_ITEMS_PER_CHUNK // items.shape[1]
        for start in range(0, len(nonempty_rows), chunk_size):
            rows = nonempty_rows[start : start + chunk_size]
            reasons[rows] = explain_recommendations(
                retriever.scorer, self.network, histories[rows], torch.from_numpy(items[rows])
            )
        return reasons


def sample_queries(indices: np.ndarray, num_items: int) -> np.ndarray:
    """Return evenly spaced elements of `indices`, on which to calibrate the popularity penalty."""
    count = int(np.clip(CALIBRATION_SCORE_COUNT // num_items, *CALIBRATION_QUERY_RANGE))
    return indices[:: 1 + len(indices) // count]
