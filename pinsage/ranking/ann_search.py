"""Approximate top-K search with a faiss index.

The index proposes candidates on the host. The top items of the blend's sparse components and of
its offsets join them, and all are then scored exactly.
"""

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from pinsage.data.arrays import pack_pairs
from pinsage.data.histories import Histories
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import TRANSFORMS
from pinsage.ranking.retrieval import ItemFilter, PairArrays, compute_top_items, select_top_k
from pinsage.ranking.scorers import EmbeddingScorer, LatestItemScorer
from pinsage.ranking.tables import LowRank
from pinsage.ranking.terms import Cache, EncodedScores, ItemPairs, ProductTerm, to_tensor
from pinsage.system.console import InputError

CANDIDATES_PER_RESULT = 6
MAX_EXTRA_CANDIDATES = 200  # to make up for those that a history excludes

# Each has `item_embeddings`, and `queries` whose products with them are part of its score.
SearchableScorer = Blend | EmbeddingScorer | LatestItemScorer


def import_faiss() -> Any:
    # On macOS faiss brings a second OpenMP runtime, which is safe only if it starts no thread.
    if sys.platform == "darwin":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    try:
        import faiss
    except ImportError:
        raise InputError('approximate search needs faiss: pip install ".[faiss]"') from None
    if sys.platform == "darwin":
        faiss.omp_set_num_threads(1)
    return faiss


def append_column(embeddings: Tensor, column: Tensor) -> np.ndarray:
    """Return `[embeddings, column]`, padded with zeros to a width that faiss scans quickly.

    With it, `q · z + b` is the dot product of `[q, 1]` and `[z, b]`.
    """
    padding = embeddings.new_zeros(len(embeddings), -(embeddings.shape[1] + 1) % 16)
    return torch.cat([embeddings, column[:, None], padding], dim=1).cpu().numpy()


class AnnSearch:
    """One call's approximate search, which runs on a block of histories at a time."""

    def __init__(
        self, faiss_index: Any, scorer: SearchableScorer, item_filter: ItemFilter, k: int
    ) -> None:
        self.faiss_index = faiss_index
        self.scorer = scorer
        self.item_filter = item_filter
        self.k = k
        self.device = scorer.item_embeddings.device
        self.column_offsets = item_filter.build_column_offsets(self.device)

    def run(self, histories: Histories, exclude: PairArrays | None) -> tuple[Tensor, Tensor]:
        """Return the `(histories, k)` top scores and items, on the CPU."""
        excluded_keys = np.zeros(0, np.int64) if exclude is None else pack_pairs(*exclude)
        if not self.item_filter.include_seen:
            excluded_keys = np.append(excluded_keys, pack_pairs(*histories.get_seen_pairs()))
        excluded_counts = np.bincount(excluded_keys >> 32, minlength=len(histories))
        extra_count = min(int(np.quantile(excluded_counts, 0.95)), MAX_EXTRA_CANDIDATES)
        count = CANDIDATES_PER_RESULT * self.k + extra_count

        cache: Cache = {}
        encoded = self.scorer.encode(histories, cache)
        queries = self.scorer.queries(histories, cache)
        component_sums = self._sum_components(histories, cache)
        has_offsets = bool(encoded.offsets[-1].any())
        retrieved = self._query_index(queries, has_offsets, count + self.faiss_index.nprobe)
        candidates = [retrieved, *self._select_unindexed(encoded, queries, count)]
        candidates.append(_select_largest_entries(component_sums, count))
        items = np.sort(np.hstack(candidates))  # -1 is padding
        is_valid = (np.diff(items, prepend=-1) > 0) & ~_is_excluded(items, excluded_keys)
        scores, top_items = self._rank_candidates(encoded, component_sums, items.clip(0), is_valid)

        is_usable = (retrieved >= 0) & ~_is_excluded(retrieved, excluded_keys)
        short_rows = np.flatnonzero(is_usable.sum(1) < self.k)
        if len(short_rows):
            scores[short_rows], top_items[short_rows] = self._search_exactly(
                histories, short_rows, exclude
            )
        return scores, top_items

    def _rank_candidates(
        self,
        encoded: EncodedScores,
        component_sums: sp.csr_matrix,
        items: np.ndarray,
        is_valid: np.ndarray,
    ) -> tuple[Tensor, Tensor]:
        """Return the top `k` of the `(histories, candidates)` items, by their exact scores."""
        device_items = to_tensor(items, self.device)
        products: Any = {
            term: weight for term, weight in encoded.terms.items() if isinstance(term, ProductTerm)
        }
        pairs = ItemPairs.from_matrix(device_items)
        scores = replace(encoded, terms=products).score_pairs(pairs).view(items.shape)
        if self.column_offsets is not None:
            scores += self.column_offsets[device_items]
        scores = scores.cpu() + torch.from_numpy(_gather_entries(component_sums, items, is_valid))
        scores, columns = scores.where(torch.from_numpy(is_valid), -torch.inf).topk(self.k)
        return scores, torch.from_numpy(items).gather(1, columns)

    def _search_exactly(
        self, histories: Histories, rows: np.ndarray, exclude: PairArrays | None
    ) -> tuple[Tensor, Tensor]:
        if exclude is not None:
            row_indices, items = exclude
            keep_mask = np.isin(row_indices, rows)
            exclude = (rows.searchsorted(row_indices[keep_mask]), items[keep_mask])
        item_filter = replace(self.item_filter, exclude=exclude)
        scores, top_items = compute_top_items([self.scorer], histories[rows], self.k, item_filter)
        return scores[0].cpu(), top_items[0].cpu()

    def _query_index(self, queries: Tensor, has_offsets: bool, count: int) -> np.ndarray:
        """Return `(queries, count)` allowed items, or -1.

        A scorer without offsets, such as that of related items, ignores those in the index.
        """
        faiss = import_faiss()
        allowed = self.item_filter.allowed
        nprobe = self.faiss_index.nprobe
        selector = None
        if allowed is not None:  # the fewer items are allowed, the more clusters are scanned
            nprobe = int(min(self.faiss_index.nlist, nprobe / max(allowed.mean(), 1e-9)))
            selector = faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little"))
        if self.item_filter.item_offsets is not None:
            # The index does not know these offsets, so the top items lie deeper in its ranking.
            count *= 4
            nprobe = min(self.faiss_index.nlist, 2 * nprobe)
        points = append_column(queries, queries.new_full((len(queries),), float(has_offsets)))
        parameters = faiss.SearchParametersIVF(nprobe=nprobe, sel=selector)
        items: np.ndarray = self.faiss_index.search(points, count, params=parameters)[1]
        return items

    def _select_unindexed(
        self, encoded: EncodedScores, queries: Tensor, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the items with the highest present offsets, and the top items added later."""
        snapshots, rows = encoded.snapshot_indices.unique(return_inverse=True)
        offsets = encoded.offsets[snapshots]
        if self.column_offsets is not None:
            offsets += self.column_offsets
        popular_items = select_top_k(offsets, 2 * self.k)[1][rows]
        start_index = self.faiss_index.ntotal
        scores = offsets[rows, start_index:] + queries @ self.scorer.item_embeddings[start_index:].T
        added_items = start_index + select_top_k(scores, count)[1]
        return popular_items.cpu().numpy(), added_items.cpu().numpy()

    def _sum_components(self, histories: Histories, cache: Cache) -> sp.csr_matrix:
        """Return the `(histories, items)` weighted sum of the components that are no products.

        It stays sparse, so its cost does not grow with the catalog.
        """
        shape = (len(histories), len(self.scorer.item_embeddings))
        totals = sp.csr_matrix(shape, dtype=np.float32)
        if not isinstance(self.scorer, Blend):
            return totals
        blend = self.scorer
        for name, component in blend.active_components.items():
            table = blend.counts.tables[component.table]
            if isinstance(table, LowRank):
                continue
            row_indices, items, weights, _ = blend.get_event_weights(component, histories, cache)
            row_starts = row_indices.searchsorted(np.arange(len(histories) + 1))
            sums = sp.csr_matrix(sp.csr_matrix((weights, items, row_starts), shape) @ table)
            if component.popularity_exponent:
                item_scales = blend.counts.get_item_scales(component.popularity_exponent)
                sums.data *= item_scales[sums.indices]
            if transform := TRANSFORMS[component.transform]:
                sums.data = transform(torch.from_numpy(sums.data)).numpy()
            sums.data *= blend.weights[name]
            totals = totals + sums if totals.nnz else sums
        if self.item_filter.allowed is not None:
            totals.data *= self.item_filter.allowed[totals.indices]
        return totals


def _is_excluded(items: np.ndarray, excluded_keys: np.ndarray) -> np.ndarray:
    """Return whether each of the `(histories, columns)` items is among the packed pairs."""
    keys = np.arange(len(items))[:, None] << 32 | items
    return pd.Index(keys.ravel()).isin(excluded_keys).reshape(items.shape)


def _select_largest_entries(matrix: sp.csr_matrix, count: int) -> np.ndarray:
    """Return the columns of each row's up to `count` largest positive entries, padded with -1."""
    lengths = np.diff(matrix.indptr)
    is_filled = np.arange(lengths.max()) < lengths[:, None]
    values = np.zeros(is_filled.shape, np.float32)
    values[is_filled] = matrix.data
    top_values, indices = select_top_k(torch.from_numpy(values), count)
    columns = matrix.indices.take(matrix.indptr[:-1, None] + indices.numpy(), mode="clip")
    return np.where(top_values.numpy() > 0, columns, -1)


def _gather_entries(matrix: sp.csr_matrix, columns: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `matrix[row, columns[row]]` where `mask` is set, for distinct masked columns."""
    if not matrix.nnz:
        return np.zeros(columns.shape, np.float32)
    # A look-up scans its whole row, so the rows are first reduced to the requested columns.
    rows = np.arange(len(columns) + 1)
    arrays = (mask.ravel(), columns.ravel(), rows * columns.shape[1])
    requested = matrix.multiply(sp.csr_matrix(arrays, matrix.shape))
    entries: np.ndarray = requested[rows[:-1, None], columns].toarray()
    return entries
