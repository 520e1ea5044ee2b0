"""Refine the blend's weights by a greedy search on validation NDCG.

Cross-entropy estimates the weights with little noise, but its optimum is not NDCG's where the
components' scales differ among users. The search takes only steps whose gain is significant.
"""

import torch
from torch import Tensor

MAX_STEPS = 8
MIN_Z_SCORE = 1.8  # a step's gain over its standard error
MAX_TARGETS = 3000
CUTOFF = 20
STEP_SIZES = (-0.5, 0.5)  # in standard deviations of a component among a user's candidates


def _list_moves(weights: Tensor, deviations: Tensor) -> Tensor:
    """Return `(moves, components)`: `weights`, then each one changed, and each component alone."""
    diagonal = weights.diag()
    scaled = [weights + (factor - 1) * diagonal for factor in (0, 0.5, 2)]
    shifted = [weights + (size / deviations).diag() for size in STEP_SIZES]
    alone = (1 / deviations).diag()
    return torch.cat([weights[None], *scaled, *shifted, alone])


def refine_for_ndcg(
    scores: Tensor, candidate_mask: Tensor, target_weights: Tensor, initial_weights: Tensor
) -> Tensor:
    """Return `initial_weights` after the search.

    Args:
        scores: `(components, users, columns)` unweighted values, centered within each user.
        candidate_mask: `(users, columns)`, False for padding.
        target_weights: `(users, columns)`, 0 except for targets. The square is a target's gain.
        initial_weights: `(components,)` on the CPU.
    """
    users, columns = target_weights.nonzero()[:MAX_TARGETS].unbind(1)
    # The margin of each target over each candidate of its user: (components, targets × columns).
    margins = (scores[:, users, columns, None] - scores[:, users]).flatten(1)
    is_competitor = candidate_mask[users].scatter(1, columns[:, None], False).float()
    gains = target_weights[users, columns].square()
    deviations = (scores.square().sum((1, 2)) / candidate_mask.sum()).sqrt().cpu()

    weights = initial_weights.float()
    for _ in range(MAX_STEPS):
        moves = _list_moves(weights, deviations)
        signs = (moves.to(scores.device) @ margins).sign_().view(len(moves), *is_competitor.shape)
        ranks = (is_competitor.sum(1) - signs.mul_(is_competitor).sum(2)) / 2  # a tie counts half
        target_gains = gains / (ranks + 2).log2() * (ranks < CUTOFF)  # (moves, targets)
        user_gains = scores.new_zeros(len(moves), len(candidate_mask))
        user_gains.index_add_(1, users, target_gains)
        changes = (user_gains - user_gains[0]).cpu()
        totals = changes.sum(1)
        is_significant = totals > MIN_Z_SCORE * changes.norm(dim=1)
        if not is_significant.any():
            break
        weights = moves[(totals * is_significant).argmax()]
    return weights.double()
