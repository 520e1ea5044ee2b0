"""Content similarity: the cosine of the items' TF-IDF vectors. It needs no interactions.

Every kind of feature becomes tokens: words, categories and tags as they are, a number as its
quantile bin, and a vector as its locality-sensitive hashes.
"""

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from pinsage.data.columns import Column
from pinsage.data.features import Feature
from pinsage.ranking.graph_filters import multiply_top_k
from pinsage.training.batches import Block

NUM_QUANTILE_BINS = 10
NUM_HASHES = 16
ITEMS_PER_HASH_BUCKET = 30
# The most frequent tokens are skipped until the number of compared item pairs is within both limits.
MAX_PAIRS_PER_ITEM = 3000
MAX_PAIRS = 1_000_000_000
TIE_BREAK_SCALE = 1e-4


def decode_tags(feature: Feature, encoded: np.ndarray) -> np.ndarray:
    """Return the `(num_items, num_tags)` boolean matrix that `feature.encode` turned into `encoded`.

    Encoding centers, scales and clips the values. Clipping cannot be inverted, but it keeps the sign.
    """
    is_on_every_item = np.array(feature.mean) >= 1
    return np.where(is_on_every_item, encoded >= 0, encoded > 0)


def _hash_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `(num_items, NUM_HASHES)` token ids from 1, by the signs of random projections (SimHash)."""
    num_items, num_dimensions = vectors.shape
    num_bits = max(2, int(np.log2(num_items / ITEMS_PER_HASH_BUCKET)))
    rng = np.random.default_rng(0)
    projections = rng.normal(size=(NUM_HASHES, num_dimensions, num_bits)).astype(np.float32)
    bit_values = 1 << np.arange(num_bits)
    buckets = np.stack(
        [(vectors @ projection > 0) @ bit_values for projection in projections], axis=1
    )
    hash_offsets = np.arange(NUM_HASHES) << num_bits
    return buckets + hash_offsets + 1


def _tokenize_feature(feature: Feature, encoded: np.ndarray) -> np.ndarray:
    """Return `(num_items, max_tokens)` token ids, with 0 for padding and for missing values."""
    if feature.kind != "number":
        return encoded.reshape(len(encoded), -1)
    is_present = encoded.any(axis=1, keepdims=True)  # a missing value is encoded as 0
    if feature.size > 1:
        return np.where(is_present, _hash_vectors(encoded), 0)
    quantiles = pd.DataFrame(encoded).rank(pct=True).to_numpy()
    bins = np.ceil(quantiles * NUM_QUANTILE_BINS).astype(int)
    return np.where(is_present, bins, 0)


def _build_token_matrix(column: Column, feature: Feature, encoded: np.ndarray) -> sp.csr_matrix:
    """Return the `(num_items, num_tokens)` boolean matrix of one feature."""
    if column.kind == "tags":
        return sp.csr_matrix(decode_tags(feature, encoded))
    token_ids = _tokenize_feature(feature, encoded)
    items, positions = token_ids.nonzero()
    entries = (np.ones(len(items), bool), (items, token_ids[items, positions]))
    return sp.csr_matrix(entries, shape=(len(encoded), token_ids.max() + 1))


def build_content_similarity(
    columns: list[Column], features: list[Feature], inputs: list[Tensor], num_items: int
) -> sp.csr_matrix:
    """Return the `(num_items, num_items)` cosines of each item with its most similar other items.

    Args:
        columns: the item columns. Features beyond them, such as the degree, are ignored.
        inputs: each feature's encoded values, `(num_items, ...)`.
    """
    if not columns:
        return sp.csr_matrix((num_items, num_items), dtype=np.float32)
    token_matrices = [
        _build_token_matrix(column, feature, encoded.cpu().numpy())
        for column, feature, encoded in zip(columns, features, inputs, strict=False)
    ]
    tokens = sp.hstack(token_matrices, "csr").astype(np.float32)  # (num_items, num_tokens)
    frequencies = np.bincount(tokens.indices, minlength=tokens.shape[1])
    idf = np.log((1 + num_items) / (1 + frequencies)) + 1
    vectors = tokens @ sp.diags(idf, dtype=np.float32)
    squared_norms = np.maximum(vectors.power(2).sum(axis=1).A1, 1e-12)
    vectors = sp.diags(squared_norms**-0.5) @ vectors

    rarest_first = np.argsort(frequencies, kind="stable")
    pair_counts = np.cumsum(frequencies[rarest_first] ** 2)
    compared_tokens = rarest_first[pair_counts <= min(MAX_PAIRS_PER_ITEM * num_items, MAX_PAIRS)]
    inverted_index = vectors[:, compared_tokens].T.tocsr()  # (num_compared_tokens, num_items)
    # Without noise, ties would be broken by item index, which can correlate with the targets.
    tie_break_noise = 1 - TIE_BREAK_SCALE * np.random.default_rng(0).random(num_items, np.float32)
    return multiply_top_k(inverted_index, inverted_index @ sp.diags(tie_break_noise))


def build_content_neighbors(
    similarity: sp.csr_matrix,
    item_degrees: np.ndarray,
    num_neighbors: int,
    num_random_walks: int,
) -> Block | None:
    """Select the `num_neighbors` most similar items in each row of `similarity`, or None if it is empty.

    An edge's weight is `similarity * num_random_walks / (1 + item_degrees)`, on the scale of
    random-walk visit counts. Short rows are padded with weight 0.
    """
    if not similarity.nnz:
        return None
    row_lengths = np.diff(similarity.indptr)
    is_filled = np.arange(max(num_neighbors, row_lengths.max())) < row_lengths[:, None]
    candidates = np.zeros(is_filled.shape, np.int32)
    candidates[is_filled] = similarity.indices
    cosines = np.zeros(is_filled.shape, np.float32)
    cosines[is_filled] = similarity.data

    top_cosines, top_columns = torch.from_numpy(cosines).topk(num_neighbors)
    neighbors = torch.from_numpy(candidates).gather(1, top_columns).long()
    visits_per_cosine = torch.from_numpy(num_random_walks / (1 + item_degrees)).float()
    return Block(neighbors, top_cosines * visits_per_cosine[:, None])
