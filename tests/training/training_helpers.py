"""Helpers that the tests of the sampler, the losses and the training loop share."""

import pandas as pd
import torch

from pinsage.training.config import Config
from pinsage.training.pairs import StepPairs, assign_user_folds, create_pair_sampler


def create_step_pairs(log, rank=0, **settings):
    """Return each step's pairs as training draws them, by default from all users at once."""
    config = Config(**{"num_folds": 0} | settings)
    item_ids = pd.RangeIndex(log.num_items).astype(str)
    sampler = create_pair_sampler(log, config, item_ids, assign_user_folds(log, config))
    return StepPairs(sampler, log, config, rank)


def assert_close_with_gradients(actual, expected, inputs, **tolerances):
    direction = torch.rand_like(expected)
    results = [
        (y, *torch.autograd.grad(y, inputs, direction, retain_graph=True))
        for y in (actual, expected)
    ]
    torch.testing.assert_close(*results, **tolerances)


def script_validation(monkeypatch, scores):
    """Make each epoch's validation metrics the next of `scores`."""
    remaining_scores = iter(scores)
    names = ["ndcg@10", "hit@10", "recall@10"]
    monkeypatch.setattr("train.validate", lambda *_: dict.fromkeys(names, next(remaining_scores)))
