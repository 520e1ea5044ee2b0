"""Explain a recommendation by the history's item that contributes most to its score."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.arrays import pack_pairs
from pinsage.data.histories import Histories
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import TRANSFORMS
from pinsage.ranking.scorers import EmbeddingScorer, Scorer
from pinsage.ranking.terms import Cache

# Two explanations are no item. Their codes index `WORDS` when that is appended to the item ids.
HAD = -2
POPULAR = -1
WORDS = ["had before", "popular now"]


def explain_recommendations(
    scorer: Scorer, network: EmbeddingScorer, histories: Histories, items: Tensor
) -> np.ndarray:
    """Return, for `(histories, k)` recommended items, an item of the history, HAD or POPULAR.

    Where the blend's components support an item, the result is the history's item that contributes
    most to them. Elsewhere it is the one with the nearest embedding.
    """
    item_array = items.cpu().numpy()
    items = items.to(network.item_embeddings.device)
    causes = np.zeros(item_array.shape, np.int64)
    is_supported = np.zeros(item_array.shape, bool)
    is_popular = np.zeros(item_array.shape, bool)
    if isinstance(scorer, Blend) and scorer.active_components:
        cache: Cache = {}
        totals, causes = _attribute_components(scorer, histories, item_array, cache)
        is_supported = totals > 0
        # The network and the offsets score every item, so what counts is the lead over the mean.
        centered = network.item_embeddings[items] - network.item_embeddings.mean(0)
        queries = scorer.weights.get("network", 0) * network.queries(histories, cache)
        network_leads = (queries[:, None] * centered).sum(2).cpu().numpy()
        snapshots = scorer.get_snapshot_indices(histories, cache)[:, None]
        popularity_leads = scorer.offsets[snapshots, items] - scorer.offsets.mean(1)[snapshots]
        is_popular = popularity_leads.cpu().numpy() > totals.clip(0) + network_leads.clip(0)

    rows = np.flatnonzero((~is_supported & ~is_popular).any(1))
    if len(rows):
        nearest = _find_nearest_history_items(network, histories[rows], items[rows])
        causes[rows] = np.where(is_supported[rows], causes[rows], nearest)
    causes[is_popular] = POPULAR
    return np.where(causes == item_array, HAD, causes)


def _find_nearest_history_items(
    network: EmbeddingScorer, histories: Histories, items: Tensor
) -> np.ndarray:
    """Return, for `(histories, k)` items, the item in the query's window with the highest cosine."""
    length = min(network.query_encoder.length, int(histories.lengths.max()))
    recent_items = histories.recent(length).items.to(items.device)  # (histories, length)
    distinct_items, indices = recent_items.unique(return_inverse=True)
    recent_embeddings = F.embedding(indices, F.normalize(network.item_embeddings[distinct_items]))
    similarities = network.item_embeddings[items] @ recent_embeddings.mT
    return recent_items.gather(1, similarities.argmax(2)).cpu().numpy()


def _attribute_components(
    blend: Blend, histories: Histories, items: np.ndarray, cache: Cache
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components' weighted sum, and the history's item that contributes most to it.

    A component's value is shared among the events in proportion to what they add before its
    transform. `items` and both results have the shape `(histories, k)`.
    """
    k = items.shape[1]
    keys = []
    contributions = []
    for name, component in blend.active_components.items():
        events = blend.get_event_weights(component, histories, cache)
        cells = (events.row_indices[:, None] * k + np.arange(k)).ravel()  # indices of `items.flat`
        source_items = events.items.repeat(k)
        recommended = items.ravel()[cells]
        entries = blend.get_table_entries(component, source_items, recommended)
        summands = events.weights.repeat(k) * entries
        if transform := TRANSFORMS[component.transform]:
            sums = np.bincount(cells, summands, items.size)
            ratios = transform(torch.tensor(sums)).numpy() / np.where(sums == 0, 1, sums)
            summands = summands * ratios[cells]
        nonzero = np.flatnonzero(summands)
        keys.append(pack_pairs(cells[nonzero], source_items[nonzero]))
        contributions.append(blend.weights[name] * summands[nonzero])

    key_indices, distinct_keys = pd.factorize(np.concatenate(keys))
    gains = np.bincount(key_indices, np.concatenate(contributions))
    cells, source_items = np.divmod(distinct_keys, 1 << 32)
    best_gains = np.zeros(items.size)
    np.maximum.at(best_gains, cells, gains)
    is_best = gains == best_gains[cells]
    sources = np.zeros(items.size, np.int64)
    sources[cells[is_best]] = source_items[is_best]
    return np.bincount(cells, gains, items.size).reshape(items.shape), sources.reshape(items.shape)
