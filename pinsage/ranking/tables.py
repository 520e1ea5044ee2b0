"""Item-item tables on a device, and the terms that read them.

    term(history, i) = transform(Σ_event weight(event) × table[item(event), i])

A table is sparse, dense or low-rank. All three use only dense tensor operations, so the same code
runs on the CPU and on a GPU. The tests compare every form with the formula above.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.arrays import expand_ranges
from pinsage.ranking.terms import (
    ItemPairs,
    MatrixTerm,
    Outputs,
    ProductTerm,
    Term,
    flatten_scores,
    split_range,
    to_tensor,
)

Transform = Callable[[Tensor], Tensor]  # elementwise, perhaps in place, and maps 0 to 0

MAX_SEGMENT_WIDTH = 128
# Histories that hold this share of the catalog are multiplied as dense batches of this width. On
# MovieLens-1M's whole histories, that is 1.7 times as fast as reading segments.
MIN_HISTORY_DENSITY = 1 / 32
BATCH_WIDTH = 64
MAX_SINGLE_ROW_ITEMS = 1 << 15
ENTRIES_PER_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}
MIN_DENSE_FRACTION = 1 / 8  # a table with this share of non-zero entries is read as a dense one
# A pass over dense sums is cheaper than one over the entries up to this many scores per entry.
MAX_SCORES_PER_ENTRY = {"add": 4, "look up": 8}


class LowRank(NamedTuple):
    """The `(items, items)` table `query_factors @ item_factors.T`, of float32."""

    query_factors: np.ndarray  # (items, rank)
    item_factors: np.ndarray  # (items, rank)


Table: TypeAlias = sp.csr_matrix | np.ndarray | LowRank


class EventWeights(NamedTuple):
    """A sparse `(histories, items)` matrix in coordinate form. An item may be in a row twice."""

    row_indices: np.ndarray  # (events,) ascending
    items: np.ndarray  # (events,)
    weights: np.ndarray  # (events,) float32
    row_count: int


def multiply_columns(table: Table, item_scales: np.ndarray) -> Table:
    """Return `table @ diag(item_scales)`."""
    if isinstance(table, LowRank):
        return table._replace(item_factors=table.item_factors * item_scales[:, None])
    if isinstance(table, np.ndarray):
        return table * item_scales
    values = table.data * item_scales[table.indices]
    return sp.csr_matrix((values, table.indices, table.indptr), table.shape)


def get_entries(
    table: Table, source_items: np.ndarray, items: np.ndarray, gains: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return `table[source_items[n], items[n]]` for every `n`.

    Args:
        gains: `(rank,)` factors on the dimensions of a low-rank table.
    """
    if not len(items):
        return np.zeros(0, np.float32)
    if isinstance(table, np.ndarray):
        return table[source_items, items]
    # Cut out the block of the requested rows and columns. A small one is cheapest in dense form.
    rows, distinct_sources = pd.factorize(source_items)
    columns, distinct_items = pd.factorize(items)
    is_small = len(distinct_sources) * len(distinct_items) <= 32 * len(items)
    if not isinstance(table, LowRank):
        block = table[distinct_sources][:, distinct_items]
        return np.asarray((block.toarray() if is_small else block)[rows, columns]).ravel()
    query_factors = table.query_factors[distinct_sources] * gains
    item_factors = table.item_factors[distinct_items]
    if is_small:
        return (query_factors @ item_factors.T)[rows, columns]
    chunks = [
        np.einsum("nr,nr->n", query_factors[rows[chunk]], item_factors[columns[chunk]])
        for chunk in split_range(len(items), 1024)
    ]
    return np.concatenate(chunks)


def _build_row_sum(table: Tensor, events: EventWeights) -> Callable[[slice], Tensor]:
    """Return a function that gives `events[rows] @ table` for a slice of histories."""
    row_starts = events.row_indices.searchsorted(np.arange(events.row_count + 1))
    offsets = to_tensor(row_starts, table.device)
    items = to_tensor(events.items.astype(np.int64), table.device)
    weights = to_tensor(events.weights, table.device)

    def sum_rows(rows: slice) -> Tensor:
        start = int(row_starts[rows.start])
        stop = int(row_starts[rows.stop])
        return F.embedding_bag(
            items[start:stop],
            table,
            offsets[rows] - start,
            mode="sum",
            per_sample_weights=weights[start:stop],
        )

    return sum_rows


@dataclass(frozen=True)
class LowRankTable:
    query_factors: Tensor  # (items, rank)
    item_factors: Tensor  # (items, rank)

    def build_term(self, events: EventWeights, transform: Transform | None) -> Term:
        if transform:
            raise ValueError(f"a low-rank table requires transform=None, got {transform}")
        queries = _build_row_sum(self.query_factors, events)(slice(0, events.row_count))
        return ProductTerm(queries, self.item_factors)


@dataclass(frozen=True)
class DenseTable:
    values: Tensor  # (items, items)

    def build_term(self, events: EventWeights, transform: Transform | None) -> Term:
        sum_rows = _build_row_sum(self.values, events)
        if transform is None:
            return MatrixTerm(sum_rows, len(self.values))
        return MatrixTerm(lambda rows: transform(sum_rows(rows)), len(self.values))


class SparseTable:
    """A CSR matrix whose rows are read as segments of a fixed width.

    A segment is a window over the CSR arrays, so reading it is one contiguous copy, and the table
    needs no padded form. A mask zeroes the part of a window that lies outside the segment.
    """

    def __init__(self, table: sp.csr_matrix, device: torch.device) -> None:
        self.num_items: int = table.shape[1]
        self.csr = table
        self.indptr: np.ndarray = table.indptr
        self.max_row_length = int(np.diff(table.indptr).max())
        segments_per_row = max(1, -(-self.max_row_length // MAX_SEGMENT_WIDTH))
        self.width = max(1, -(-self.max_row_length // segments_per_row))
        items = table.indices if table.nnz else np.zeros(1, np.int32)
        values = table.data.astype(np.float32, copy=False) if table.nnz else np.zeros(1, np.float32)
        self.item_windows = to_tensor(items, device).unfold(0, self.width, 1)
        self.value_windows = to_tensor(values, device).unfold(0, self.width, 1)
        # Row n has ones in its first n columns.
        self.masks = to_tensor(np.tri(self.width + 1, self.width, -1, np.float32), device)

    def build_term(self, events: EventWeights, transform: Transform | None) -> Term:
        """Return the term in the form that is quickest for the size of `events`."""
        if events.row_count == 1 and self.num_items <= MAX_SINGLE_ROW_ITEMS and self.masks.is_cpu:
            return self._build_single_row_term(events, transform)
        is_dense = len(events.items) >= MIN_HISTORY_DENSITY * events.row_count * self.num_items
        if is_dense and events.row_count >= BATCH_WIDTH and self.max_row_length > 1:
            return self._build_batch_term(events, transform)
        return self._build_segment_term(events, transform)

    def _build_single_row_term(self, events: EventWeights, transform: Transform | None) -> Term:
        """Sum one history's rows in NumPy, whose calls cost a fraction of PyTorch's."""
        starts = self.indptr[events.items]
        positions, event_indices = expand_ranges(starts, self.indptr[events.items + 1] - starts)
        values = self.csr.data[positions] * events.weights[event_indices]
        sums = np.bincount(self.csr.indices[positions], values, self.num_items)
        row = torch.from_numpy(sums.astype(np.float32)[None])
        row = transform(row) if transform else row
        return MatrixTerm(lambda rows: row, self.num_items)

    def _build_segment_term(self, events: EventWeights, transform: Transform | None) -> Term:
        row_indices, items, weights, row_count = events
        starts = self.indptr[items].astype(np.int64)
        lengths = self.indptr[items + 1] - starts
        has_sums = bool((row_indices[1:] == row_indices[:-1]).any())
        if self.max_row_length > self.width:
            segment_counts = -(-lengths // self.width)
            segment_indices, event_indices = expand_ranges(np.zeros_like(starts), segment_counts)
            skipped = segment_indices * self.width
            starts = starts[event_indices] + skipped
            lengths = np.minimum(lengths[event_indices] - skipped, self.width)
            row_indices = row_indices[event_indices]
            weights = weights[event_indices]
        # A segment at the very end of the arrays begins inside the last window.
        windows = np.minimum(starts, len(self.item_windows) - 1)
        mask_starts = starts - windows
        device = self.masks.device
        return SparseTerm(
            table=self,
            transform=transform,
            has_sums=has_sums,
            row_starts=row_indices.searchsorted(np.arange(row_count + 1)),
            row_indices=to_tensor(row_indices[:, None], device),
            weights=to_tensor(weights[:, None], device),
            windows=to_tensor(windows, device),
            mask_starts=to_tensor(mask_starts, device) if mask_starts.any() else None,
            mask_ends=to_tensor(mask_starts + lengths, device),
        )

    @cached_property
    def _columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """The table in CSC form: row indices, each column's start, and values."""
        columns = self.csr.tocsc()
        arrays = (columns.indices, columns.indptr[:-1], columns.data.astype(np.float32, copy=False))
        source_items, starts, values = (to_tensor(array, self.masks.device) for array in arrays)
        return source_items, starts, values

    def _build_batch_term(self, events: EventWeights, transform: Transform | None) -> Term:
        """Multiply the whole table by a batch of histories at once, as dense columns."""
        device = self.masks.device
        source_items, column_starts, values = self._columns
        pairs = ItemPairs.from_arrays(events.row_indices, events.items, events.row_count, device)
        weights = to_tensor(events.weights, device)

        def compute_rows(rows: slice) -> Tensor:
            result = values.new_empty(rows.stop - rows.start, self.num_items)
            width = BATCH_WIDTH if result.is_cpu else len(result)
            for batch in split_range(len(result), width):
                first_row = rows.start + batch.start
                pair_range = pairs.get_range(slice(first_row, rows.start + batch.stop))
                indices = pairs.items[pair_range] * width + (
                    pairs.row_indices[pair_range] - first_row
                )
                inputs = values.new_zeros(self.num_items, width)
                inputs.view(-1).scatter_add_(0, indices, weights[pair_range])
                sums = F.embedding_bag(
                    source_items, inputs, column_starts, mode="sum", per_sample_weights=values
                )  # (items, width)
                result[batch] = sums.T[: batch.stop - batch.start]
            return transform(result) if transform else result

        return MatrixTerm(compute_rows, self.num_items)


@dataclass(frozen=True, eq=False)
class SparseTerm(Term):
    """The segments of a `SparseTable` that each history reads."""

    table: SparseTable
    transform: Transform | None
    has_sums: bool  # whether any history has several events, whose entries may share an item
    row_starts: np.ndarray  # (histories + 1,) each history's first segment
    row_indices: Tensor  # (segments, 1) each segment's history
    weights: Tensor  # (segments, 1)
    windows: Tensor  # (segments,)
    mask_starts: Tensor | None  # (segments,) the first column of the window to use; None for zeros
    mask_ends: Tensor  # (segments,) the column after the last one

    def add_to(self, outputs: Outputs, rows: slice) -> None:
        for chunk in self._split_rows(rows):
            indices, values = self._expand(chunk, row_stride=outputs[0][0].stride(0))
            local_rows = slice(chunk.start - rows.start, chunk.stop - rows.start)
            flat_outputs = [
                (flatten_scores(scores[local_rows]), weight) for scores, weight in outputs
            ]
            first_scores, first_weight = flat_outputs[0]
            if self.transform is None or not self.has_sums:
                values = self.transform(values) if self.transform else values
                for scores, weight in flat_outputs:
                    scores.scatter_add_(0, indices, values * weight)
            elif len(first_scores) <= MAX_SCORES_PER_ENTRY["add"] * len(indices):
                sums = self.transform(
                    torch.zeros_like(first_scores).scatter_add_(0, indices, values)
                )
                for scores, weight in flat_outputs:
                    scores.add_(sums, alpha=weight)
            else:
                # Sum the entries in the first output's own cells, and touch no other memory.
                # Entries with the same index then write the same value back.
                previous = first_scores.index_select(0, indices)
                first_scores.scatter_(0, indices, torch.zeros_like(values))
                first_scores.scatter_add_(0, indices, values)
                sums = self.transform(first_scores.index_select(0, indices))
                first_scores.scatter_(0, indices, previous.add_(sums, alpha=first_weight))
                for scores, weight in flat_outputs[1:]:
                    previous = scores.index_select(0, indices)
                    scores.scatter_(0, indices, previous.add_(sums, alpha=weight))

    def score_pairs(self, pairs: ItemPairs) -> Tensor:
        result = self.weights.new_zeros(len(pairs))
        for rows in self._split_rows(slice(0, len(self.row_starts) - 1)):
            pair_indices = pairs.get_flat_indices(rows, self.table.num_items)
            if not len(pair_indices):
                continue
            indices, values = self._expand(rows, self.table.num_items)
            score_count = (rows.stop - rows.start) * self.table.num_items
            if score_count <= MAX_SCORES_PER_ENTRY["look up"] * len(indices):
                sums = values.new_zeros(score_count).scatter_add_(0, indices, values)
                result[pairs.get_range(rows)] = sums.index_select(0, pair_indices)
            else:
                result[pairs.get_range(rows)] = _sum_by_key(indices, values, pair_indices)
        return self.transform(result) if self.transform else result

    def _split_rows(self, rows: slice) -> Iterator[slice]:
        """Yield slices of `rows` that each read about `ENTRIES_PER_CHUNK` entries, and not none."""
        segment_count = ENTRIES_PER_CHUNK[self.weights.device.type] // self.table.width
        start = rows.start
        while self.row_starts[start] < self.row_starts[rows.stop]:
            stop = int(self.row_starts.searchsorted(self.row_starts[start] + segment_count))
            stop = min(stop, rows.stop)
            yield slice(start, stop)
            start = stop

    def _expand(self, rows: slice, row_stride: int) -> tuple[Tensor, Tensor]:
        """Return each entry's index in the flattened `(rows, items)` scores, and its value."""
        table = self.table
        segments = slice(int(self.row_starts[rows.start]), int(self.row_starts[rows.stop]))
        windows = self.windows[segments]
        row_offsets = (self.row_indices[segments] - rows.start) * row_stride
        indices = table.item_windows.index_select(0, windows).long().add_(row_offsets)
        masks = table.masks.index_select(0, self.mask_ends[segments])  # (segments, width)
        if self.mask_starts is not None:
            masks -= table.masks.index_select(0, self.mask_starts[segments])
        values = table.value_windows.index_select(0, windows)
        values.mul_(masks).mul_(self.weights[segments])
        return indices.view(-1), values.view(-1)


def _sum_by_key(keys: Tensor, values: Tensor, requested_keys: Tensor) -> Tensor:
    """Return, for each of `requested_keys`, the sum of the `values` that have that key."""
    # A bitmap of the keys' low bits discards most entries, ten times faster than a binary search.
    bit_mask = (16 << len(requested_keys).bit_length()) - 1
    bitmap = keys.new_zeros(bit_mask + 1, dtype=torch.bool)
    bitmap.index_fill_(0, requested_keys & bit_mask, True)
    kept = bitmap.index_select(0, keys & bit_mask).nonzero()[:, 0]
    keys = keys.index_select(0, kept)

    distinct_keys, inverse = requested_keys.unique(return_inverse=True)
    matches = torch.searchsorted(distinct_keys, keys).clamp_(max=len(distinct_keys) - 1)
    values = values.index_select(0, kept) * (distinct_keys.index_select(0, matches) == keys)
    return values.new_zeros(len(distinct_keys)).scatter_add_(0, matches, values)[inverse]


DeviceTable = SparseTable | DenseTable | LowRankTable


def move_table(table: Table, device: torch.device) -> DeviceTable:
    """Return `table` on `device`, in the form that is quickest to read."""
    if isinstance(table, LowRank):
        factors = (np.ascontiguousarray(factor, np.float32) for factor in table)
        return LowRankTable(*(to_tensor(factor, device) for factor in factors))
    if isinstance(table, sp.csr_matrix):
        if table.nnz < MIN_DENSE_FRACTION * table.shape[0] * table.shape[1]:
            return SparseTable(table, device)
        table = table.toarray()
    return DenseTable(to_tensor(np.ascontiguousarray(table, np.float32), device))
