"""The learning rate of each step, and the number of epochs, which follows validation."""

import math
from collections.abc import Sequence

from pinsage.training.config import Config

STEEP_GAIN = 1.15  # validation NDCG over the best of at least two epochs earlier


def plan_epochs(num_epochs: int, max_epochs: int, validation_scores: Sequence[float]) -> int:
    """Return the number of epochs to plan for, given the validation scores of those so far.

    The second half of the plan is put off by one epoch for as long as validation rises steeply.
    Gains within that half do not count, because they come from the falling learning rate.
    """
    half = num_epochs // 2
    planned_epochs = num_epochs
    for epoch, score in enumerate(validation_scores, 1):
        is_at_midpoint = epoch > 2 and epoch == planned_epochs - half
        if is_at_midpoint and score > STEEP_GAIN * max(validation_scores[: epoch - 2]):
            planned_epochs += 1
    return max(num_epochs, min(planned_epochs, max_epochs))


def get_learning_rate(config: Config, step: int, planned_epochs: int) -> float:
    """Warm up over the first epoch (at most a tenth of the run), then decay to zero."""
    if config.schedule == "constant":
        return config.lr
    total_steps = planned_epochs * config.batches_per_epoch
    warmup_steps = min(config.batches_per_epoch, total_steps / 10)
    warmup_factor = (step + 1) / warmup_steps
    decay_factor = min(1, (total_steps - step) / (total_steps - warmup_steps))
    if config.schedule == "cosine":
        decay_factor = (1 - math.cos(math.pi * decay_factor)) / 2
    return config.lr * min(warmup_factor, decay_factor)
