import numpy as np
import pytest
import scipy.sparse as sp
from helpers import build_session_log

from pinsage.ranking.blend import Blend
from pinsage.ranking.counts import Counts
from pinsage.ranking.graph_filters import (
    compute_ease,
    compute_gram_matrix,
    compute_spectrum,
    multiply_top_k,
    normalize_interactions,
)


def generate_clustered_interactions(seed, num_users=400, num_items=120, num_clusters=6):
    user_clusters = np.arange(num_users)[:, None] % num_clusters
    probabilities = np.where(user_clusters == np.arange(num_items) % num_clusters, 0.4, 0.01)
    is_present = np.random.default_rng(seed).random(probabilities.shape) < probabilities
    return sp.csr_matrix(is_present, dtype=np.float32)


def test_multiply_top_k_keeps_largest_entries_of_each_row():
    left = sp.random(30, 400, 0.5, "csr", np.float32, 0)
    actual = multiply_top_k(left, left, 50).toarray()
    full = (left.T @ left).toarray() * (1 - np.eye(400))
    is_kept = actual > 0
    assert actual == pytest.approx(full * is_kept, abs=1e-5)
    assert set(is_kept.sum(1)) <= {50, 51}
    assert (np.where(is_kept, full, np.inf).min(1) >= (full * ~is_kept).max(1) - 1e-5).all()


@pytest.mark.parametrize("seed", range(3))
def test_spectrum_matches_dense_svd(seed):
    matrix = normalize_interactions(generate_clustered_interactions(seed))
    eigenvalues, eigenvectors = compute_spectrum(matrix, 6)
    _, singular_values, right_vectors = np.linalg.svd(matrix.toarray(), full_matrices=False)
    expected_projection = right_vectors[:6].T @ right_vectors[:6]
    assert eigenvalues == pytest.approx((singular_values[:6] / singular_values[0]) ** 2, abs=0.01)
    assert eigenvectors @ eigenvectors.T == pytest.approx(expected_projection, abs=0.005)


@pytest.mark.parametrize("rows", [[[0, 0, 0]], [[1, 1, 0]], [[1, 1, 0], [1, 1, 0], [1, 0, 0]]])
def test_spectrum_of_low_rank_matrix_is_padded_with_zeros(rows):
    matrix = np.array(rows, np.float32)
    eigenvalues, eigenvectors = compute_spectrum(sp.csr_matrix(matrix), 8)
    assert np.count_nonzero(eigenvalues) == np.linalg.matrix_rank(matrix)
    assert matrix @ eigenvectors @ eigenvectors.T == pytest.approx(matrix, abs=1e-4)


def test_low_pass_relates_items_that_share_no_user():
    # Two clusters of 20 items. Items 0 and 1 are in the first, but nobody has both.
    rng = np.random.default_rng(0)
    baskets = [20 * (user % 2) + rng.choice(20, 5, replace=False) for user in range(400)]
    log = build_session_log(*([basket] for basket in baskets if not {0, 1} <= set(basket)))
    counts = Counts.of(log.histories, 40, log.question)
    scores = Blend(None, counts, {"low-pass walks": 1.0})(build_session_log([[0]]).histories)[0]
    assert counts.table("walks")[0, 1] == 0
    assert scores[1] > 10 * scores[20:].abs().max()


def test_ease_column_equals_ridge_regression_on_other_items():
    interactions = generate_clustered_interactions(0, num_items=12)
    table = compute_ease(compute_gram_matrix(interactions, "cpu"), 5.0)
    target, others = np.split(interactions.toarray(), [1], axis=1)
    expected = np.linalg.solve(others.T @ others + 5 * np.eye(11), others.T @ target)
    assert table[:, 0] == pytest.approx(np.append(0, expected), abs=1e-4)
