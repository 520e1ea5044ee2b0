"""Operations whose stock versions are slow. Each computes what its docstring says."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

MIN_SPARSE_PRODUCT_SIZE = 50_000  # gathered floats; below this, indexing is faster
MAX_COMPARED_BOUNDARIES = 64  # above this, a binary search is faster
COMPARISONS_PER_CHUNK = 1 << 19


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, with a backward pass that neither sorts nor waits for the GPU."""
    if rows.dim() == 1:
        return table.index_select(0, rows)
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


def get_first_rows(table: Tensor, count: int) -> Tensor:
    """Return `table[:count]`. If that is all of it, the backward pass copies nothing."""
    return table if count == len(table) else table[:count]


def weighted_sum(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return `(table[rows] * weights[..., None]).sum(1)`, without the gathered tensor on the CPU.

    Args:
        table: `(table rows, dims)`.
        rows: `(outputs, slots)`.
        weights: `(outputs, slots)`.
    """
    is_large = rows.numel() * table.shape[1] > MIN_SPARSE_PRODUCT_SIZE
    if table.is_cpu and is_large and not weights.requires_grad:
        return _WeightedSum.apply(table, rows, weights)
    return (gather_rows(table.float(), rows) * weights[..., None]).sum(1).to(table.dtype)


class _WeightedSum(torch.autograd.Function):
    """A sparse matrix times a table. The gradient is the transpose's product, so a gather too."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.num_inputs = len(table)
        return F.embedding_bag(
            rows, table.detach(), mode="sum", per_sample_weights=weights.to(table.dtype)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        row_starts = np.arange(len(rows) + 1) * rows.shape[1]
        entries = (weights.numpy().flatten(), rows.numpy().flatten(), row_starts)
        matrix = sp.csr_matrix(entries, (len(rows), ctx.num_inputs))
        matrix.eliminate_zeros()
        transposed = matrix.tocsc()
        table_grad = F.embedding_bag(
            torch.from_numpy(transposed.indices),
            grad.contiguous(),
            torch.from_numpy(transposed.indptr[:-1]),
            mode="sum",
            per_sample_weights=torch.from_numpy(transposed.data).to(grad.dtype),
        )
        return table_grad, None, None


def search_sorted_rows(boundaries: Tensor, values: Tensor) -> Tensor:
    """Return `torch.searchsorted(boundaries, values)`, for `(rows, M)` and `(rows, N)` floats.

    A CPU compares a value with a dozen boundaries 2.6 times as fast as it searches them.
    """
    if not values.is_cpu or boundaries.shape[1] > MAX_COMPARED_BOUNDARIES:
        return torch.searchsorted(boundaries, values)
    counts = np.empty(values.shape, np.int64)
    chunk_size = 1 + COMPARISONS_PER_CHUNK // (boundaries.shape[1] * values.shape[1])
    for start in range(0, len(values), chunk_size):
        rows = slice(start, start + chunk_size)
        is_above = values.numpy()[rows, None] > boundaries.numpy()[rows, :, None]  # (chunk, M, N)
        counts[rows] = is_above.view(np.uint8).sum(1, np.uint8)
    return torch.from_numpy(counts)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """`F.dropout`. The CPU takes eight decisions from each random number, so p is rounded to n/256."""
    if not training or not p or not x.is_cpu:
        return F.dropout(x, p, training)
    threshold = min(255, round(p * 256))
    random_words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    random_bytes = random_words.view(torch.uint8)[: x.numel()].view(x.shape)
    keep_mask = random_bytes.to(x.dtype).ge_(threshold)
    return x * keep_mask.mul_(256 / (256 - threshold))
