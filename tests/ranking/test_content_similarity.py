import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfVectorizer

from pinsage.data.columns import Column
from pinsage.data.features import fit_feature
from pinsage.ranking.content_similarity import (
    build_content_neighbors,
    build_content_similarity,
    decode_tags,
)


def build_similarity(kind, values):
    feature, encoded = fit_feature("column", values)
    return build_content_similarity([Column("column", kind)], [feature], [encoded], len(values))


def test_text_similarity_equals_tf_idf_cosine():
    titles = np.array(["red wool hat", "red wool scarf", "red cup", "blue cup", "lamp"], object)
    vectors = TfidfVectorizer(binary=True).fit_transform(titles).toarray()
    expected = vectors @ vectors.T - np.eye(5)
    assert build_similarity("text", titles).toarray() == pytest.approx(expected, abs=1e-3)


def test_rare_tag_links_its_items():
    tags = np.zeros((2000, 1), np.float32)
    tags[:8] = 1
    similarity = build_similarity("tags", tags)
    assert similarity[:8, :8].toarray() == pytest.approx(1 - np.eye(8), abs=1e-3)
    assert similarity.nnz == 8 * 7


@pytest.mark.parametrize("frequencies", [[0.004], [0.996], [0.0, 0.002, 1.0], [0.5, 0.1, 0.001]])
def test_decode_tags_inverts_encoding(frequencies):
    tags = np.random.default_rng(0).random((2000, len(frequencies))) < frequencies
    feature, encoded = fit_feature("tags", tags.astype(np.float32))
    assert np.array_equal(decode_tags(feature, encoded.numpy()), tags)


def test_vector_similarity_is_highest_within_a_cluster():
    rng = np.random.default_rng(0)
    clusters = np.arange(300) % 10
    vectors = rng.normal(size=(10, 16))[clusters] + 0.05 * rng.normal(size=(300, 16))
    nearest = build_similarity("vectors", vectors).toarray().argmax(axis=1)
    assert np.array_equal(clusters[nearest], clusters)


def test_content_neighbor_weights_decrease_with_degree():
    similarity = sp.csr_matrix(np.array([[0, 0.8, 0.2], [0.8, 0, 0], [0, 0, 0]], np.float32))
    neighbors, weights = build_content_neighbors(similarity, np.array([0, 3, 1]), 1, 10)
    assert neighbors[:2, 0].tolist() == [1, 0]
    assert weights[:, 0].tolist() == pytest.approx([8, 2, 0])


def test_items_without_features_have_no_content_neighbors():
    similarity = build_content_similarity([], [], [], 3)
    assert build_content_neighbors(similarity, np.ones(3), 2, 10) is None
