"""Item-item matrices computed from the user-item graph, with no training.

With X the binary user-item matrix and D the degrees, one traversal from item to user to item is
Rᵀ R, where R = D_user^-½ X D_item^-½. Its largest entries are a sparse table. Its top eigenvectors
are a low-pass filter, which also relates items that share no user.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from sparse_dot_topn import sp_matmul_topn
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.system.hardware import get_openmp_thread_count

MIN_NEIGHBORS = 20
MAX_NEIGHBORS = 100
MAX_MATRIX_ENTRIES = 20_000_000  # large catalogs get shorter rows

MIN_RANK = 8
MAX_RANK = 256
ITEMS_PER_DIMENSION = 40
PAIRS_PER_DIMENSION = 2000  # few (user, item) pairs determine few dimensions,
MIN_SPARSE_RANK = 48  # but that limit never goes below this rank
MAX_FACTOR_ENTRIES = 32_000_000  # large catalogs get a lower rank
OVERSAMPLING = 16  # extra dimensions during the iteration
# A sparse graph has a flat spectrum, whose eigenvectors take more iterations to separate.
SPARSE_GRAPH_ITERATIONS = 6
DENSE_GRAPH_ITERATIONS = 3
DENSE_GRAPH_DEGREE = 50
MIN_RELATIVE_EIGENVALUE = 1e-6  # a weaker direction is rounding error in float32


def build_interaction_matrix(histories: Histories, num_items: int) -> sp.csr_matrix:
    """Return the `(histories, items)` number of events."""
    positions, row_indices = histories.get_positions()
    entries = (np.ones(len(positions), np.float32), (row_indices, histories.items[positions]))
    return sp.csr_matrix(entries, shape=(len(histories), num_items))


def multiply_top_k(
    left: sp.csr_matrix, right: sp.csr_matrix, max_neighbors: int = MAX_NEIGHBORS
) -> sp.csr_matrix:
    """Return the largest entries in each row of `left.T @ right`, without the diagonal.

    Args:
        left, right: `(rows, items)`.
        max_neighbors: entries per row. Fewer are kept if they would exceed `MAX_MATRIX_ENTRIES`.
    """
    num_items = left.shape[1]
    num_neighbors = min(max_neighbors, max(MIN_NEIGHBORS, MAX_MATRIX_ENTRIES // num_items))
    product = sp_matmul_topn(
        left.T.tocsr(), right.tocsr(), num_neighbors + 1, n_threads=get_openmp_thread_count()
    )
    row_indices = np.repeat(np.arange(num_items, dtype=np.int32), np.diff(product.indptr))
    product.data[product.indices == row_indices] = 0
    product.eliminate_zeros()
    return product


def select_rank(item_degrees: np.ndarray) -> int:
    """Return the number of dimensions of the low-pass filter."""
    item_count = max(1, int(np.count_nonzero(item_degrees)))
    supported_rank = max(MIN_SPARSE_RANK, item_degrees.sum() // PAIRS_PER_DIMENSION)
    rank = min(item_count // ITEMS_PER_DIMENSION, supported_rank, MAX_FACTOR_ENTRIES // item_count)
    return int(np.clip(rank, MIN_RANK, MAX_RANK))


def normalize_interactions(interactions: sp.csr_matrix) -> sp.csr_matrix:
    """Return R for a binary `(users, items)` matrix, with the mean degree added to every degree.

    Without that regularization, each small isolated group of items would get an eigenvector.
    """

    def compute_scales(degrees: np.ndarray) -> np.ndarray:
        mean_degree = max(1, degrees.sum() / max(1, np.count_nonzero(degrees)))
        return ((degrees + mean_degree) ** -0.5).astype(np.float32)

    user_degrees = np.diff(interactions.indptr)
    item_degrees = np.bincount(interactions.indices, minlength=interactions.shape[1])
    values = compute_scales(user_degrees).repeat(user_degrees)
    values *= compute_scales(item_degrees)[interactions.indices]
    return sp.csr_matrix((values, interactions.indices, interactions.indptr), interactions.shape)


def _build_multiplier(
    matrix: sp.csr_matrix, device: torch.device | str
) -> Callable[[Tensor], Tensor]:
    """Return the function `dense -> matrix @ dense` on `device`."""
    columns, offsets, values = (
        torch.from_numpy(array).to(device)
        for array in (matrix.indices, matrix.indptr[:-1], matrix.data)
    )
    return lambda dense: F.embedding_bag(
        columns, dense, offsets, mode="sum", per_sample_weights=values
    )


def _decompose_gram(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the descending eigenvalues and the eigenvectors of `vectors.T @ vectors`, on the CPU.

    Directions in which `vectors` has no extent are left out.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh((vectors.T @ vectors).cpu().double())
    keep_mask = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    return eigenvalues[keep_mask].flip(0), eigenvectors[:, keep_mask].flip(1)


def compute_spectrum(
    matrix: sp.csr_matrix, rank: int, device: torch.device | str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate the top eigenpairs of `matrix.T @ matrix` by seeded subspace iteration.

    Returns:
        The `(rank,)` descending eigenvalues, relative to the largest, and the `(items, rank)`
        eigenvectors. Both are padded with zeros if `matrix` has a lower rank.
    """
    num_items = matrix.shape[1]
    eigenvalues = np.zeros(rank, np.float32)
    eigenvectors = np.zeros((num_items, rank), np.float32)
    if not matrix.nnz:
        return eigenvalues, eigenvectors
    multiply = _build_multiplier(matrix, device)
    multiply_transposed = _build_multiplier(matrix.T.tocsr(), device)
    has_events = matrix.getnnz(axis=0) > 0
    is_dense = matrix.nnz > DENSE_GRAPH_DEGREE * has_events.sum()

    noise = np.random.default_rng(0).random((num_items, rank + OVERSAMPLING), np.float32)
    noise -= 0.5
    noise *= has_events[:, None]
    basis = torch.from_numpy(noise).to(device)  # (items, dims)
    del noise
    shift = 0.0
    for iteration in range(DENSE_GRAPH_ITERATIONS if is_dense else SPARSE_GRAPH_ITERATIONS):
        basis = multiply_transposed(multiply(basis)).sub_(basis, alpha=shift)
        squared_norms, directions = _decompose_gram(basis)
        basis = basis @ (directions / squared_norms.sqrt()).float().to(device)  # orthonormal
        if iteration:
            # Centering the unwanted eigenvalues on 0 about doubles the rate of convergence.
            shift = (float(squared_norms[-1].sqrt()) + shift) / 2

    values, rotation = _decompose_gram(multiply(basis))
    count = min(rank, len(values))
    eigenvalues[:count] = (values[:count] / values[0]).numpy()
    eigenvectors[:, :count] = (basis @ rotation[:, :count].float().to(device)).cpu().numpy()
    return eigenvalues, eigenvectors


def compute_gram_matrix(interactions: sp.csr_matrix, device: torch.device | str) -> Tensor:
    """Return the dense `(items, items)` numbers of common users, on `device`."""
    return torch.from_numpy((interactions.T @ interactions).toarray()).to(device)


def compute_ease(gram_matrix: Tensor, l2_penalty: float) -> np.ndarray:
    """Return EASE's `(items, items)` table: each item's ridge regression on all the others."""
    precision = gram_matrix.clone()
    precision.diagonal().add_(l2_penalty)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(precision))
    table = precision.div_(-precision.diagonal())
    table.diagonal().zero_()
    return table.contiguous().cpu().numpy()
