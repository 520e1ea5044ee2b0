"""The form that every score has, and the terms that it is a sum of.

    score(history, i) = offsets[snapshot(history), i] + Σ weight × term(history, i)

A scorer encodes its histories once, into terms on its device. The terms then give either all the
items' scores for a few histories at a time, or the scores of given pairs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pinsage.data.histories import Histories

T = TypeVar("T")
Cache = dict[Hashable, Any]  # what scorers have computed from one `Histories`, for reuse
Outputs = Sequence[tuple[Tensor, float]]  # `(rows, items)` scores, each with the term's weight

# The size of a chunk of work, in floats: a part of a processor's cache, or of a small GPU's memory.
FLOATS_PER_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 25}
MAX_PRECOMPUTED_FLOATS = 1 << 26
FLOATS_PER_CACHE_LINE = 16


def split_range(count: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` indices that cover `range(count)`."""
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def get_cached(cache: Cache, key: Hashable, compute: Callable[[], T]) -> T:
    """Return `cache[key]`, after storing `compute()` there if it is missing."""
    if key not in cache:
        cache[key] = compute()
    result: T = cache[key]
    return result


def to_tensor(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Return `array` on `device`. On the CPU the two share their memory."""
    return torch.from_numpy(array).to(device)


def create_score_buffer(row_count: int, num_items: int, device: torch.device) -> Tensor:
    """Return `(row_count, num_items)` zeros in which every row starts on a cache line.

    MKL writes a matrix product to aligned rows up to 1.7 times as fast.
    """
    padding = -num_items % FLOATS_PER_CACHE_LINE
    return torch.zeros(row_count, num_items + padding, device=device)[:, :num_items]


def flatten_scores(scores: Tensor) -> Tensor:
    """Return a flat view in which `scores[row, item]` has the index `row * stride(0) + item`."""
    row_count, num_items = scores.shape
    return scores.as_strided([(row_count - 1) * scores.stride(0) + num_items], [1])


@dataclass(frozen=True)
class ItemPairs:
    """(history, item) pairs on a device, ordered by history."""

    row_indices: Tensor  # (pairs,) ascending
    items: Tensor  # (pairs,)
    row_starts: np.ndarray  # (histories + 1,) on the host, so that slicing never waits for a GPU

    @classmethod
    def from_arrays(
        cls, row_indices: np.ndarray, items: np.ndarray, row_count: int, device: torch.device
    ) -> "ItemPairs":
        """Sort the pairs by `row_indices`, keeping the order within a row."""
        if (row_indices[1:] < row_indices[:-1]).any():
            order = np.argsort(row_indices, kind="stable")
            row_indices = row_indices[order]
            items = items[order]
        return cls(
            to_tensor(row_indices.astype(np.int64), device),
            to_tensor(items.astype(np.int64), device),
            row_indices.searchsorted(np.arange(row_count + 1)),
        )

    @classmethod
    def from_matrix(cls, items: Tensor) -> "ItemPairs":
        """Pair history `h` with each of `items[h]`, where `items` is `(histories, columns)`."""
        row_count, column_count = items.shape
        row_indices = torch.arange(row_count, device=items.device)[:, None].expand_as(items)
        return cls(row_indices.flatten(), items.flatten(), np.arange(row_count + 1) * column_count)

    def __len__(self) -> int:
        return len(self.items)

    def get_range(self, rows: slice) -> slice:
        """Return the indices of the pairs of these histories."""
        return slice(int(self.row_starts[rows.start]), int(self.row_starts[rows.stop]))

    def get_flat_indices(self, rows: slice, row_stride: int) -> Tensor:
        """Return these histories' pairs as indices into their flattened `(rows, items)` scores."""
        pair_range = self.get_range(rows)
        flat_indices = self.items[pair_range].add(self.row_indices[pair_range], alpha=row_stride)
        return flat_indices.sub_(rows.start * row_stride)


class Term(ABC):
    """One summand of the score, for a fixed sequence of histories."""

    @abstractmethod
    def add_to(self, outputs: Outputs, rows: slice) -> None:
        """Add the term's values for the histories in `rows` to each output, times its weight."""

    @abstractmethod
    def score_pairs(self, pairs: ItemPairs) -> Tensor:
        """Return the term's `(pairs,)` values."""


@dataclass(frozen=True, eq=False)
class ProductTerm(Term):
    """The dot product of a history's query and an item's embedding."""

    queries: Tensor  # (histories, dims)
    item_embeddings: Tensor  # (items, dims)

    def add_to(self, outputs: Outputs, rows: slice) -> None:
        if len(outputs) == 1:
            scores, weight = outputs[0]
            scores.addmm_(self.queries[rows], self.item_embeddings.T, alpha=weight)
            return
        products = self.queries[rows] @ self.item_embeddings.T
        for scores, weight in outputs:
            scores.add_(products, alpha=weight)

    def score_pairs(self, pairs: ItemPairs) -> Tensor:
        values = self.queries.new_empty(len(pairs))
        chunk_size = max(1, FLOATS_PER_CHUNK[values.device.type] // (4 * self.queries.shape[1]))
        for chunk in split_range(len(pairs), chunk_size):
            queries = self.queries.index_select(0, pairs.row_indices[chunk])
            embeddings = self.item_embeddings.index_select(0, pairs.items[chunk])
            values[chunk] = queries.mul_(embeddings).sum(1)
        return values


@dataclass(frozen=True, eq=False)
class MatrixTerm(Term):
    """A term whose values are computed for all the items at once."""

    compute_rows: Callable[[slice], Tensor]  # the `(rows, items)` values of a slice of histories
    num_items: int

    def add_to(self, outputs: Outputs, rows: slice) -> None:
        values = self.compute_rows(rows)
        for scores, weight in outputs:
            scores.add_(values, alpha=weight)

    def score_pairs(self, pairs: ItemPairs) -> Tensor:
        values = pairs.items.new_empty(len(pairs), dtype=torch.float32)
        chunk_size = max(1, FLOATS_PER_CHUNK[values.device.type] // self.num_items)
        for rows in split_range(len(pairs.row_starts) - 1, chunk_size):
            flat_indices = pairs.get_flat_indices(rows, self.num_items)
            values[pairs.get_range(rows)] = self.compute_rows(rows).flatten()[flat_indices]
        return values


@dataclass(frozen=True)
class EncodedScores:
    """The scores of a sequence of histories, not yet evaluated."""

    offsets: Tensor  # (snapshots, items) the part of the score that depends on no history's items
    snapshot_indices: Tensor  # (histories,) each history's row of `offsets`
    terms: dict[Term, float]  # each with its weight

    @classmethod
    def from_biases(
        cls, biases: Tensor, row_count: int, terms: dict[Term, float]
    ) -> "EncodedScores":
        """Give all `row_count` histories the same `(items,)` offsets."""
        return cls(biases[None], biases.new_zeros(row_count, dtype=torch.int64), terms)

    def score_pairs(self, pairs: ItemPairs) -> Tensor:
        """Return the `(pairs,)` scores."""
        scores = self.offsets[self.snapshot_indices[pairs.row_indices], pairs.items]
        for term, weight in self.terms.items():
            scores.add_(term.score_pairs(pairs), alpha=weight)
        return scores


def fill_scores(encodings: Sequence[EncodedScores], rows: slice, outputs: Sequence[Tensor]) -> None:
    """Write each encoding's `(rows, items)` scores to its output. A shared term runs once."""
    outputs_by_term: dict[Term, list[tuple[Tensor, float]]] = {}
    for encoded, scores in zip(encodings, outputs, strict=True):
        torch.index_select(encoded.offsets, 0, encoded.snapshot_indices[rows], out=scores)
        for term, weight in encoded.terms.items():
            outputs_by_term.setdefault(term, []).append((scores, weight))
    for term, term_outputs in outputs_by_term.items():
        term.add_to(term_outputs, rows)


def precompute_terms(encoded: EncodedScores, cache: Cache) -> None:
    """Replace the terms in `cache` by their dense values, if they fit `MAX_PRECOMPUTED_FLOATS`.

    The blend's fit scores its histories four times, and gains 1.4 times. A product stays as it is,
    since it is as quick to compute as to read.
    """
    row_count = len(encoded.snapshot_indices)
    num_items = encoded.offsets.shape[1]
    keys = [key for key, term in cache.items() if isinstance(term, Term) and term in encoded.terms]
    keys = [key for key in keys if not isinstance(cache[key], ProductTerm)]
    if len(keys) * row_count * num_items > MAX_PRECOMPUTED_FLOATS:
        return
    chunk_size = max(64, FLOATS_PER_CHUNK[encoded.offsets.device.type] // num_items // 64 * 64)
    for key in keys:
        values = encoded.offsets.new_zeros(row_count, num_items)
        for rows in split_range(row_count, chunk_size):
            cache[key].add_to([(values[rows], 1.0)], rows)
        cache[key] = MatrixTerm(values.__getitem__, num_items)


class TermScorer(ABC):
    """A scorer that is a sum of terms. It holds no state of a call, so threads may share it."""

    @abstractmethod
    def encode(self, histories: Histories, cache: Cache) -> EncodedScores:
        """Encode `histories`. Scorers that are given the same `cache` share their terms."""

    def __call__(self, histories: Histories) -> Tensor:
        """Return the `(histories, items)` scores."""
        encoded = self.encode(histories, {})
        scores = encoded.offsets.new_empty(len(histories), encoded.offsets.shape[1])
        fill_scores([encoded], slice(0, len(histories)), [scores])
        return scores
