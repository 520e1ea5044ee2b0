"""Lower the scores of the negatives that must not count against a query."""

import torch
from torch import Tensor

from pinsage.system.kernels import gather_rows
from pinsage.training.batches import Negatives, Positives

MASK_VALUE = -1e4


def mask_per_query_negatives(scores: Tensor, positives: Positives, negatives: Negatives) -> Tensor:
    """Mask the `(Q, H)` scores of negatives that are the query's latest item or its positives."""
    is_equal = negatives.per_query[:, :, None] == positives.latest_and_items[:, None]
    return scores + MASK_VALUE * is_equal.any(2)


def mask_shared_negatives(scores: Tensor, positives: Positives, negatives: Negatives) -> Tensor:
    """Mask the same items, and any that the user has seen, in the `(Q, N)` scores, in place."""
    items = positives.latest_and_items  # (Q, 1 + M)
    columns = torch.searchsorted(negatives.shared, items).clamp(max=len(negatives.shared) - 1)
    is_negative = gather_rows(negatives.shared, columns) == items
    penalties = is_negative.to(scores.dtype) * MASK_VALUE
    scores.scatter_add_(1, columns, penalties)
    if negatives.seen_mask is None:
        return scores
    if not positives.is_sliding:
        return scores.add_(negatives.seen_mask, alpha=MASK_VALUE)

    # In a sliding window, each event masks its item for the queries that end at or after it.
    causal_mask = positives.window.get_causal_mask().to(scores.dtype)  # (B, L, L)
    event_columns = columns[:, 0].view(len(causal_mask), 1, -1).expand_as(causal_mask)
    event_penalties = penalties[:, 0].view(len(causal_mask), 1, -1) * causal_mask
    window_scores = scores.view(*positives.window.items.shape, -1)  # (B, L, N)
    window_scores.scatter_add_(2, event_columns, event_penalties)
    # The events before the window belong to the user of its first event.
    seen_penalties = negatives.seen_mask[:, None].to(scores.dtype) * MASK_VALUE  # (B, 1, N)
    window_scores.addcmul_(causal_mask[:, :, :1], seen_penalties)
    return scores
