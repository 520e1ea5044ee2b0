"""Related items: a blend for a history of one item, or the cosine of the embeddings alone."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.ranking.blend import ITEM_PRIORS, Blend
from pinsage.ranking.counts import LOW_PASS
from pinsage.ranking.run import Run
from pinsage.ranking.scorers import EmbeddingScorer, LatestItemScorer, Scorer
from pinsage.system.console import InputError

METHODS = ("blend", "cosine")
# The fitted weights suit users' histories. For one item, the network's query and its biases mostly
# find bestsellers, so "network" is the cosine of the embeddings here.
RELATED_WEIGHTS = {"network": 2.0, "walks": 12.0, "likeness": 2.0}
ITEM_PRIOR_SHARE = 0.4  # of their fitted weights, which keeps items that are out of season down


class CosineScorer(LatestItemScorer):
    """The cosine of the embeddings of an item and of the history's latest item."""

    @classmethod
    def from_embeddings(cls, item_embeddings: Tensor) -> "CosineScorer":
        return cls(F.normalize(item_embeddings), item_embeddings.new_zeros(len(item_embeddings)))


def create_single_item_histories(items: np.ndarray) -> Histories:
    """Return one history for each of `items`, with no time and no rating."""
    starts = np.arange(len(items))
    unknown = np.full(len(items), np.nan, np.float32)
    return Histories(starts, starts + 1, items, unknown, unknown)


def get_default_method(run: Run) -> str:
    """Return "blend", or "cosine" for a run that has no blend or predates that method."""
    return "blend" if run.counts is not None and run.counts.long_rows else "cosine"


def build_related_scorer(run: Run, network: EmbeddingScorer, method: str | None = None) -> Scorer:
    """Return the scorer of `create_single_item_histories`.

    Args:
        method: one of `METHODS`, or None for the run's default.
    """
    method = get_default_method(run) if method is None else method
    if method not in METHODS:
        raise InputError(f"related items are ranked by {' or '.join(METHODS)}, got {method!r}")
    cosine_scorer = CosineScorer.from_embeddings(network.item_embeddings)
    if method == "cosine":
        return cosine_scorer
    if run.counts is None:
        raise InputError("this run has no blend to rank related items by; use 'cosine'")
    fitted = run.blend["new"]
    prior_weights = {
        name: ITEM_PRIOR_SHARE * fitted[name] for name in ITEM_PRIORS if name in fitted
    }
    # Without the low-pass factors, both methods have the same item embeddings, and share an index.
    tables = {name: table for name, table in run.counts.tables.items() if name != LOW_PASS}
    counts = replace(run.counts, tables=tables)
    return Blend(cosine_scorer, counts, RELATED_WEIGHTS | prior_weights)
