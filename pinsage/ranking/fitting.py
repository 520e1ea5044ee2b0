"""Fit the blend's weights on validation.

Only the top of a ranking counts. So the weights minimize the targets' softmax cross-entropy among
each user's few best candidates. The new weights bring other items to the top; those join the
candidates, and the fit is repeated. A component that the others can replace gets the weight 0, and
is then never computed. refinement.py checks the result against NDCG itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pinsage.data.histories import Log
from pinsage.ranking.blend import CONVERSION, Blend, Weights
from pinsage.ranking.components import MAX_EVENT_TYPES, build_event_type_components
from pinsage.ranking.counts import Counts
from pinsage.ranking.evaluation_sets import EvaluationSet, build_evaluation_sets
from pinsage.ranking.refinement import refine_for_ndcg
from pinsage.ranking.retrieval import compute_top_items
from pinsage.ranking.scorers import EmbeddingScorer
from pinsage.ranking.terms import Cache, precompute_terms, to_tensor

# The initial weights, which a log with too few validation users keeps. Only these are fitted.
PRIOR_WEIGHTS = {
    "network": 0.25,
    "whole-history walks": 4.0,
    "low-pass": 0.0,
    "low-pass walks": 0.0,
    "likeness": 1.5,
    "popularity": -0.1,
}
ORDERED_PRIOR_WEIGHTS = {
    "walks": 2.0,
    "latest walks": 2.0,
    "forward": 8.0,
    "back": 0.0,
    "trend, short": 0.2,
    "trend, long": 0.3,
}
# What changes where seen items are candidates too.
REPEAT_PRIOR_WEIGHTS = {
    "whole-history walks": 1.5,
    "walks": 1.5,
    "latest walks": 0.0,
    "forward": 3.0,
    "had": 0.0,
    "had lately": 0.8,
    "had often": 0.0,
    "habit": 0.8,
}
EVENT_TYPE_PRIOR_WEIGHT = 1.0
MIN_USERS = 50
MAX_USERS = 3000
PROBE_USERS = 200
# For each user and round. Repeats fill the top of a ranking with targets, so fewer serve better.
NUM_CANDIDATES = 50
NUM_REPEAT_CANDIDATES = 15
NUM_ROUNDS = 2
MIN_GAIN = 0.005  # the loss per target that a component must save to be kept, in nats
L2_PENALTY = 2.0  # toward the prior weights, in units of one user's loss


@dataclass(frozen=True)
class _Sample:
    """Validation queries, with the encodings that all the blends of one fit share."""

    queries: EvaluationSet
    cache: Cache = field(default_factory=dict)

    def select_candidates(self, blends: list[Blend]) -> Tensor:
        """Return the `(blends, users, candidates)` top items, padded with -1."""
        count = NUM_REPEAT_CANDIDATES if self.queries.include_seen else NUM_CANDIDATES
        count = min(count, self.queries.num_items)
        scores, items = compute_top_items(
            blends, self.queries.histories, count, self.queries.item_filter, self.cache
        )
        return items.where(scores.isfinite(), -1)

    def build_target_mask(self, items: Tensor) -> Tensor:
        """Return whether each of `(..., users, columns)` items is one of its user's targets."""
        target_keys = self.queries.targets.get_pair_keys()
        target_keys.sort()
        sorted_keys = to_tensor(target_keys, items.device)
        keys = (torch.arange(len(self.queries), device=items.device)[:, None] << 32) | items
        matches = torch.searchsorted(sorted_keys, keys).clamp_(max=len(sorted_keys) - 1)
        return sorted_keys[matches] == keys


def get_prior_weights(log: Log, include_seen: bool) -> Weights:
    """Return the initial weight of everything that is fitted for this log."""
    prior = PRIOR_WEIGHTS | (ORDERED_PRIOR_WEIGHTS if log.question.strategy.is_ordered else {})
    if include_seen:
        prior |= REPEAT_PRIOR_WEIGHTS
    if log.histories.is_target is not None:
        prior[CONVERSION] = EVENT_TYPE_PRIOR_WEIGHT
    for index, name in enumerate(log.event_types[:MAX_EVENT_TYPES]):
        if name not in log.target_events:
            prior |= dict.fromkeys(build_event_type_components(index), EVENT_TYPE_PRIOR_WEIGHT)
    return prior


def fit_blend(network: EmbeddingScorer, counts: Counts, log: Log) -> dict[str, Weights]:
    """Return every set of weights that a run needs. `counts` must be of the training events."""
    evaluation_sets = build_evaluation_sets(log, "val")
    if "new" not in evaluation_sets:
        evaluation_sets = {"new": EvaluationSet.from_log(log, "val")} | evaluation_sets
    weights = {}
    for candidate_mode, evaluation_set in evaluation_sets.items():
        prior = get_prior_weights(log, evaluation_set.include_seen)
        statistics_prior = {name: weight for name, weight in prior.items() if name != "network"}
        blends = [Blend(network, counts, prior), Blend(network, counts, statistics_prior)]
        fitted = fit_weights(blends, evaluation_set)
        weights[candidate_mode], weights[f"{candidate_mode}, counts alone"] = fitted
    return weights


def fit_weights(priors: list[Blend], evaluation_set: EvaluationSet) -> list[Weights]:
    """Fit each blend's weights, starting from its own.

    The blends must differ only in their weights, and the first must name all that the others name.
    """
    if len(evaluation_set) < MIN_USERS:
        return [prior.weights for prior in priors]
    sample = _Sample(evaluation_set.sample(MAX_USERS))
    precompute_terms(priors[0].encode(sample.queries.histories, sample.cache), sample.cache)
    # The prior may bury what one component finds. If one does better alone, its top items are
    # candidates from the start.
    leaders = _find_leaders(priors, _Sample(evaluation_set.sample(PROBE_USERS)))
    blends = priors
    candidates: list[Tensor] = []
    for round_index in range(NUM_ROUNDS):
        candidates += sample.select_candidates(blends + (leaders if round_index == 0 else []))
        # All the blends are fitted on the same candidates, so their components are scored once.
        items = torch.cat(candidates, dim=1).sort(dim=1).values
        candidate_mask = items >= 0
        candidate_mask[:, 1:] &= items[:, 1:] != items[:, :-1]
        order = candidate_mask.byte().argsort(dim=1, descending=True, stable=True)
        order = order[:, : max(1, int(candidate_mask.sum(1).max()))]
        items = items.gather(1, order)
        candidate_mask = candidate_mask.gather(1, order)
        blends = _fit_round(priors, sample, items, candidate_mask)
    return [blend.weights for blend in blends]


def _find_leaders(priors: list[Blend], probe: _Sample) -> list[Blend]:
    """Return the single components that find more targets than a blend that they are part of."""
    names = list(priors[0].weights)
    singles = {name: replace(priors[0], weights={name: 1.0}) for name in names}
    top_items = probe.select_candidates([*singles.values(), *priors])
    hit_counts = probe.build_target_mask(top_items).sum((1, 2)).tolist()
    single_hits = dict(zip(names, hit_counts, strict=False))
    leaders = {}
    for prior, prior_hits in zip(priors, hit_counts[len(names) :], strict=True):
        name = max(prior.weights, key=single_hits.__getitem__)
        if single_hits[name] > prior_hits:
            leaders[name] = singles[name]
    return list(leaders.values())


def _fit_round(
    priors: list[Blend], sample: _Sample, items: Tensor, candidate_mask: Tensor
) -> list[Blend]:
    """Fit each blend on the `(users, columns)` candidate items."""
    target_mask = candidate_mask & sample.build_target_mask(items)
    users = target_mask.any(1).nonzero()[:, 0]
    if not len(users):
        return priors
    target_counts = to_tensor(sample.queries.targets.lengths.clip(max=10), items.device)
    target_weights = (target_mask / target_counts.sqrt()[:, None])[users]  # roughly as in NDCG@10
    candidate_mask = candidate_mask[users]
    values = priors[0].score_components(sample.queries.histories, items.clamp(min=0), sample.cache)
    scores = torch.stack(list(values.values()))[:, users]  # (components, users, columns)
    # Center on the candidates. A component that is constant among them becomes exactly 0.
    scores = (scores - scores[:, :, :1]) * candidate_mask
    scores -= scores.sum(2, keepdim=True) / candidate_mask.sum(1, keepdim=True)
    scores *= candidate_mask
    is_informative = dict(zip(values, scores.flatten(1).any(1).tolist(), strict=True))

    blends = []
    for prior in priors:
        names = [name for name in prior.weights if is_informative.get(name)]
        if not names:
            blends.append(prior)
            continue
        blend_scores = scores[[list(values).index(name) for name in names]]
        fitted = fit_ensemble_weights(
            blend_scores,
            candidate_mask,
            target_weights,
            torch.tensor([prior.weights[name] for name in names], dtype=torch.float64),
            [index for index, name in enumerate(names) if name in prior.components],
        )
        fitted = refine_for_ndcg(blend_scores, candidate_mask, target_weights, fitted)
        weights = dict(zip(names, fitted.round(decimals=4).tolist(), strict=True))
        blends.append(replace(prior, weights=dict.fromkeys(prior.weights, 0.0) | weights))
    return blends


def fit_ensemble_weights(
    scores: Tensor,
    candidate_mask: Tensor,
    target_weights: Tensor,
    prior_weights: Tensor,
    prunable: Sequence[int] = (),
) -> Tensor:
    """Minimize softmax cross-entropy over the candidates, by Newton's method.

    An L2 penalty is centered on `prior_weights`. The sums run on the device of `scores`, and the
    small linear systems are solved on the host.

    Args:
        scores: `(components, users, columns)` unweighted values, centered within each user.
        candidate_mask: `(users, columns)`, False for padding.
        target_weights: `(users, columns)`, positive for held-out items and 0 elsewhere.
        prior_weights: `(components,)` float64 on the CPU, also the initial value.
        prunable: the indices of the components that may get the weight 0.
    """
    flat_scores = scores.flatten(1)
    logit_offsets = candidate_mask.float().log()
    user_weights = target_weights.sum(1)
    target_sums = (flat_scores * target_weights.flatten()).sum(1).cpu().double()
    mean_squares = (flat_scores.square().sum(1) / candidate_mask.sum()).cpu().double()
    penalties = L2_PENALTY * mean_squares + 0.02

    def compute_loss(weights: Tensor) -> tuple[float, Tensor]:
        """Return the loss, and the `(users, columns)` probabilities."""
        logits = (weights.float().to(scores.device) @ flat_scores).view_as(logit_offsets)
        probabilities = logits.add_(logit_offsets).softmax(1)
        normalizers = logits.amax(1) - probabilities.amax(1).log()
        total = (normalizers.double() * user_weights).sum().cpu()
        penalty = penalties @ (weights - prior_weights) ** 2 / 2
        return float(total - target_sums @ weights + penalty), probabilities

    weights = prior_weights
    loss, probabilities = compute_loss(weights)
    for _ in range(20):
        weighted_scores = scores * (probabilities * user_weights[:, None])
        user_sums = weighted_scores.sum(2)  # (components, users)
        covariance = weighted_scores.flatten(1) @ flat_scores.T
        covariance -= (user_sums / user_weights) @ user_sums.T
        hessian = covariance.cpu().double() + penalties.diag()
        gradient = user_sums.sum(1).cpu() - target_sums + penalties * (weights - prior_weights)
        step = torch.linalg.solve(hessian, gradient)
        if not gradient @ step > 0.01:
            break
        for halvings in range(10):
            new_weights = weights - step / 2**halvings
            new_loss, probabilities = compute_loss(new_weights)
            if new_loss < loss:
                break
        else:
            break
        weights = new_weights
        loss = new_loss
    return prune_weights(weights, hessian, prunable, MIN_GAIN * float(user_weights.sum()))


def prune_weights(
    weights: Tensor, hessian: Tensor, prunable: Sequence[int], min_gain: float
) -> Tensor:
    """Set weights to 0, one at a time, while that raises the loss by less than `min_gain`.

    The loss is taken as quadratic around its minimum `weights`, and the other weights move to its
    new minimum (backward elimination).
    """
    remaining = list(prunable)
    inverse = torch.linalg.inv(hessian)
    while remaining:
        gains = weights[remaining] ** 2 / inverse.diagonal()[remaining] / 2
        if gains.min() >= min_gain:
            break
        index = remaining.pop(int(gains.argmin()))
        direction = inverse[index] / inverse[index, index]
        weights = weights - weights[index] * direction
        inverse = inverse - torch.outer(direction, inverse[index])
        inverse[index] = 0
        inverse[:, index] = 0
    return weights
