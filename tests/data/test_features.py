"""Encoding item features, and projecting them to the model's input."""

import numpy as np
import pytest
import torch

from layers import BagOfWords, LinearProjector
from pinsage.data.features import fit_feature

HIDDEN_DIMS = 4


def project_columns(**columns):
    """Return the input embeddings of three items with these features, and the projector."""
    fitted = [fit_feature(name, values) for name, values in columns.items()]
    features = [feature for feature, _ in fitted]
    inputs = [encoded for _, encoded in fitted]
    projector = LinearProjector(features=features, hidden_dims=HIDDEN_DIMS)
    return projector(torch.arange(3), inputs), projector


def build_texts(*values):
    return np.array(values, object)


@pytest.mark.parametrize("token_ids", [[1, 3], [1, 3, 0, 0, 0]])
def test_text_embedding_is_token_mean_regardless_of_padding(token_ids):
    bag = BagOfWords(vocabulary_size=5, hidden_dims=HIDDEN_DIMS)
    expected = bag.words.weight[[1, 3]].mean(0)
    torch.testing.assert_close(bag(torch.tensor([token_ids]))[0], expected)


def test_each_text_column_contributes_to_embedding():
    embeddings, _ = project_columns(
        title=build_texts("a", "a", "b"), plot=build_texts("c", "d", "c")
    )
    assert len(embeddings.unique(dim=0)) == 3


def test_tokenizer_ignores_case_and_punctuation_and_splits_chinese():
    feature, _ = fit_feature("title", build_texts("Toy-Story!", "toy 玩具"))
    assert sorted(feature.vocabulary) == ["story", "toy", "具", "玩"]


@pytest.mark.parametrize("name", ["id", "type", "a.b"])
@pytest.mark.parametrize(
    ("values", "distinct_count"),
    [
        (np.array([0.5, 1e30, -3]), 2),
        (np.array([[1, 2], [3, 4], [5, 7]], np.float64), 3),
        (np.array([1, 2, 2], np.int32), 2),
        (np.array([True, False, True]), 2),
        (np.array([[True, False], [False, False], [True, True]]), 3),
        (np.array([7.0, 7, 7]), 1),
        (np.array([1, np.nan, 5], np.float32), 3),
        (np.full(3, np.nan), 1),
        (np.array([-1, 10**9, 0]), 3),
        (build_texts("", None, "word"), 2),
        (build_texts("", "", ""), 1),
    ],
)
def test_any_column_gives_finite_embeddings_from_small_tables(name, values, distinct_count):
    embeddings, projector = project_columns(**{name: values})
    assert embeddings.isfinite().all()
    assert len(embeddings.unique(dim=0)) == distinct_count
    assert sum(parameter.numel() for parameter in projector.parameters()) <= 4 * HIDDEN_DIMS


def test_unknown_category_or_token_contributes_zero():
    category, _ = fit_feature("category", np.array([5, 9]))
    text, _ = fit_feature("text", build_texts("old"))
    inputs = [category.encode(np.array([9, 6])), text.encode(build_texts("new old", "new"))]
    assert [values.tolist() for values in inputs] == [[2, 0], [[1], [0]]]

    projector = LinearProjector(features=[category, text], hidden_dims=HIDDEN_DIMS)
    for parameter in projector.parameters():
        parameter.data.fill_(1)
    assert projector(torch.arange(2), inputs).tolist() == [[2] * HIDDEN_DIMS, [0] * HIDDEN_DIMS]


def test_numbers_are_standardized_clipped_and_imputed_with_mean():
    feature, encoded = fit_feature("price", np.array([10, np.nan, 30]))
    assert encoded.flatten().tolist() == [-1, 0, 1]
    assert feature.encode(np.array([40.0, 1e9])).tolist() == [[2], [5]]


@pytest.mark.parametrize("values", [np.array([1.0, 2]), np.array([1, 2]), build_texts("a", "b")])
def test_feature_encodes_zero_items(values):
    feature, _ = fit_feature("feature", values)
    assert len(feature.encode(values[:0])) == 0
