"""Cold start: embeddings and statistics for items that were added after training.

A cold item has no ID embedding, so its embedding comes from its features and its neighbors. The
embeddings of the warm items, which the model was trained on, do not change.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
import torch.nn.functional as F
from torch import Tensor

from pinsage.ranking.counts import Counts
from pinsage.ranking.run import Run
from pinsage.ranking.tables import LowRank, Table

# In place of an ID embedding, a cold item gets this fraction of its neighbors' deviation from the
# mean embedding. A higher value of either weight shows cold items more, at the cost of warm ones.
IMPUTATION_WEIGHT = 0.6
# The neighbors' mean statistic is far below the best neighbor's, so this weight is above 1.
STATISTICS_IMPUTATION_WEIGHT = 1.5
SHRINKAGE_COUNT = 30  # with this many events of its own, an item gets half the imputed statistics
# These tables do not describe relations between different items' events. All others are imputed.
UNIMPUTED_TABLES = ("likeness", "itself", "habit")


def _get_warm_neighbors(run: Run, start_index: int) -> tuple[Tensor, Tensor]:
    """Return the `(items - start_index, T)` neighbors, and weights that sum to 1 over warm ones."""
    neighbors = run.neighborhoods.neighbors[start_index:]
    visit_counts = run.neighborhoods.weights[start_index:]
    return neighbors.long(), F.normalize(visit_counts * (neighbors < run.num_trained_items), p=1)


def impute_cold_embeddings(run: Run, item_embeddings: Tensor, start_index: int) -> Tensor:
    """Add the warm neighbors' mean-centered average to `item_embeddings[start_index:]`, in place."""
    if start_index < len(item_embeddings) and run.config.num_layers and run.config.id_vectors:
        neighbors, weights = _get_warm_neighbors(run, start_index)
        neighbors = neighbors.to(item_embeddings.device)
        weights = weights.to(item_embeddings.device)
        average = F.embedding_bag(
            neighbors, item_embeddings, mode="sum", per_sample_weights=weights
        )
        mean_embedding = item_embeddings[: run.num_trained_items].mean(0)
        deviation = average - weights.sum(1, keepdim=True) * mean_embedding
        item_embeddings[start_index:] += IMPUTATION_WEIGHT * deviation
    return item_embeddings


def impute_cold_statistics(run: Run, counts: Counts) -> Counts:
    """Give each cold item its warm neighbors' statistics, which shrink as its own events grow."""
    start_index = run.num_trained_items
    num_items = run.log.num_items
    if start_index == num_items:
        return counts
    neighbors, weights = (part.cpu().numpy() for part in _get_warm_neighbors(run, start_index))
    weights = weights / (1 + run.log.count_degrees()[start_index:, None] / SHRINKAGE_COUNT)
    cold_items = np.arange(start_index, num_items).repeat(weights.shape[1])
    entries = (weights.ravel(), (neighbors.ravel(), cold_items))
    imputation = sp.csr_matrix(entries, (num_items, num_items), np.float32)  # (warm, cold)

    tables = {
        name: table if name in UNIMPUTED_TABLES else _impute_columns(table, imputation)
        for name, table in counts.tables.items()
    }
    log_popularity = counts.trend.log_popularity.copy()
    rows = log_popularity.reshape(-1, num_items)
    rows += rows @ imputation - rows * imputation.sum(0).A1
    return replace(
        counts, tables=tables, trend=replace(counts.trend, log_popularity=log_popularity)
    )


def _impute_columns(table: Table, imputation: sp.csr_matrix) -> Table:
    """Add `table @ imputation` to the table. A sparse table gets a multiple of it."""
    if isinstance(table, LowRank):
        return table._replace(item_factors=table.item_factors + imputation.T @ table.item_factors)
    return table + table @ (imputation * np.float32(STATISTICS_IMPUTATION_WEIGHT))


def update_statistics(run: Run, content_similarity: sp.csr_matrix | None = None) -> Run:
    """Return the run with the statistics of its present log, if it has any.

    Args:
        content_similarity: replaces the stored table. It is required if items were added.
    """
    if run.counts is None:
        return run
    if content_similarity is None:
        content_similarity = run.counts.table("likeness")
    counts = run.build_counts(run.log.histories, content_similarity, keep_low_pass=True)
    return replace(run, counts=impute_cold_statistics(run, counts))
