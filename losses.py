"""The training losses, starting with the paper's max-margin hinge (its equation 1).

Each value of `--loss` is one function in `LOSSES`, and all take the same arguments:

    queries          (Q, hidden) query embeddings
    item_embeddings  (items in the batch, hidden)
    scorer           an `ItemToItemScorer`, which also holds the margin
    positives        M items for each query
    negatives        N items that all queries share, and H items for each query

They return the `(Q, M)` loss of each pair of a query and a positive.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import ItemToItemScorer
from pinsage.system.kernels import gather_rows, search_sorted_rows
from pinsage.training.batches import Negatives, Pairs, Positives
from pinsage.training.config import get_variant


def hinge(positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """A negative costs nothing once it scores at least `margin` below the positive."""
    return F.relu(negative - positive + margin)


def hinge_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> Tensor:
    """The paper's loss: the mean of `hinge` over a pair's negatives."""
    positive_scores = scorer.score_positives(queries, item_embeddings, positives)  # (Q, M)
    negative_scores = scorer.score_negatives(queries, item_embeddings, positives, negatives)
    hinges = hinge(positive_scores[:, :, None], negative_scores[:, None], scorer.margin)
    return hinges @ negatives.weights  # (Q, M, N + H) @ (N + H,)


def rank_hinge_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> Tensor:
    """The logarithm of the summed hinges, so that pairs near the top of a ranking matter most."""
    mean_hinges = hinge_loss(queries, item_embeddings, scorer, positives, negatives)
    return weight_by_rank(mean_hinges, positives, scorer.margin)


def weight_by_rank(mean_hinges: Tensor, positives: Positives, margin: float) -> Tensor:
    """Return log(1 + rank), where catalog size × mean hinge / margin bounds the positive's rank.

    A negative counts by the inverse of its sampling probability, so the positive must as well
    (the logQ correction). Otherwise a rare negative would dominate the steps that draw it.
    """
    return torch.log1p(mean_hinges * positives.sampling_correction / margin)


def softmax_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> Tensor:
    """The sampled softmax that the paper compares with. The margin is its temperature."""
    positive_logits = scorer.score_positives(queries, item_embeddings, positives) / scorer.margin
    negative_scores = scorer.score_negatives(queries, item_embeddings, positives, negatives)
    negative_logits = negative_scores / scorer.margin + negatives.weights.log()
    log_normalizer = negative_logits.logsumexp(1, keepdim=True)  # (Q, 1)
    return F.softplus(log_normalizer + positives.sampling_correction.log() - positive_logits)


def fused_rank_hinge_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> Tensor:
    """`rank_hinge_loss` without its `(Q, M, N)` tensor. This is the default loss.

    A hinge is linear in the negatives that violate the margin. So a pair's loss needs only the
    weighted sum of their scores, and the sum of their weights.
    """
    if not negatives.shared.numel():
        return rank_hinge_loss(queries, item_embeddings, scorer, positives, negatives)
    positive_scores = scorer.score_positives(queries, item_embeddings, positives)  # (Q, M)
    thresholds = positive_scores - scorer.margin
    if thresholds.shape[1] == 1 and negatives.shared_offsets is None:
        sum_violations = sum_violations_by_product
    else:
        sum_violations = sum_violations_by_bucket
    score_sums, weight_sums = sum_violations(
        thresholds.detach(), queries, item_embeddings, scorer, positives, negatives
    )
    mean_hinges = (score_sums - weight_sums * thresholds).clamp(min=0)

    if negatives.per_query.numel():
        negative_scores = scorer.score_per_query_negatives(
            queries, item_embeddings, positives, negatives
        )
        hinges = hinge(positive_scores[:, :, None], negative_scores[:, None], scorer.margin)
        mean_hinges = mean_hinges + hinges @ negatives.per_query_weights
    return weight_by_rank(mean_hinges, positives, scorer.margin)


def sum_violations_by_product(
    thresholds: Tensor,
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> tuple[Tensor, Tensor]:
    """Sum the weighted scores, and the weights, of the shared negatives above `(Q, 1)` thresholds.

    Their embeddings are summed first, so the backward pass computes no `(Q, N)` gradient.
    """
    with torch.no_grad():
        scores = scorer.score_shared_negatives(queries, item_embeddings, positives, negatives)
        violates_margin = scores.gt_(thresholds.to(scores.dtype))  # (Q, N) zeros and ones
    weights = negatives.shared_weights
    weighted_embeddings = gather_rows(item_embeddings, negatives.shared) * weights[:, None]
    weighted_biases = gather_rows(scorer.biases, negatives.shared) * weights
    embedding_sums = violates_margin @ weighted_embeddings  # (Q, hidden)
    bias_sums, weight_sums = (torch.stack([weighted_biases, weights]) @ violates_margin.T).float()
    score_sums = (queries * embedding_sums.to(queries.dtype)).sum(1) + bias_sums
    return score_sums[:, None], weight_sums[:, None]


def sum_violations_by_bucket(
    thresholds: Tensor,
    queries: Tensor,
    item_embeddings: Tensor,
    scorer: ItemToItemScorer,
    positives: Positives,
    negatives: Negatives,
) -> tuple[Tensor, Tensor]:
    """As `sum_violations_by_product`, for `(Q, M)` thresholds.

    A negative's bucket is the number of its query's thresholds that it exceeds. A threshold's
    violations are then the negatives in all the buckets above it.
    """
    scores = scorer.score_shared_negatives(queries, item_embeddings, positives, negatives).float()
    sorted_thresholds = thresholds.float().sort(dim=1).values
    buckets = search_sorted_rows(sorted_thresholds, scores.detach())  # (Q, N), from 0 to M
    threshold_ranks = torch.searchsorted(sorted_thresholds, thresholds.float())  # (Q, M), below M

    def sum_above_thresholds(values: Tensor) -> Tensor:
        bucket_sums = values.new_zeros(len(values), thresholds.shape[1] + 1).scatter_add(
            1, buckets, values
        )
        suffix_sums = bucket_sums[:, 1:].flip(1).cumsum(1).flip(1)
        return suffix_sums.gather(1, threshold_ranks)

    weights = negatives.shared_weights
    return sum_above_thresholds(scores * weights), sum_above_thresholds(weights.expand_as(scores))


LOSSES = {
    "hinge": hinge_loss,
    "rank-hinge": rank_hinge_loss,
    "fused-rank-hinge": fused_rank_hinge_loss,
    "softmax": softmax_loss,
}


def batch_loss(
    queries: Tensor,
    item_embeddings: Tensor,
    biases: Tensor,
    pairs: Pairs,
    loss: str = "hinge",
    margin: float = 1.0,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """Apply `LOSSES[loss]` to a batch. A positive that is its query's latest item has loss 0.

    Returns the mean or, with `reduction="none"`, the `(Q * M,)` losses.
    """
    loss_function = get_variant(LOSSES, loss, "loss")
    scorer = ItemToItemScorer(biases, margin)
    losses = loss_function(queries, item_embeddings, scorer, pairs.positives, pairs.negatives)
    losses = (losses * pairs.positives.valid_mask).flatten()
    return losses.mean() if reduction == "mean" else losses
