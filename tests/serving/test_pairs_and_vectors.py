"""Pair scores, exported embeddings and the item table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import call_script
from pandas.testing import assert_frame_equal

import inference
import recommend
from pinsage.data.columns import Column
from pinsage.data.features import fit_feature
from pinsage.data.item_decoding import decode_feature
from recommender import Recommender


@pytest.fixture(params=["run_dir", "shop_run"])
def run_directory(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("include_seen", [False, True])
def test_pair_scores_equal_list_scores(run_directory, include_seen):
    model = Recommender.load(run_directory)
    lists = model.recommend_all(50, include_seen, users=[5, 1, "guest", 9])
    expected = lists.drop(columns="rank").sample(150, replace=True, random_state=0)
    scores = model.score_pairs(expected.assign(score="of another system"), include_seen)
    assert_frame_equal(scores, expected, atol=1e-4)


def test_pair_with_an_unknown_item_keeps_its_row_and_has_no_score(recommender, caplog):
    pairs = pd.DataFrame({"user_id": 1, "item_id": [999, 5]})
    scores = recommender.score_pairs(pairs)
    assert list(scores["item_id"]) == ["999", "5"]
    assert list(scores["score"].isna()) == [True, False]
    assert "1 item ids are unknown" in caplog.text
    assert recommender.score_pairs(pairs[:0]).empty


def test_exported_vectors_reproduce_the_network_scores(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(recommend, "USERS_PER_PART", 70)
    vectors = {}
    for entity in ("user", "item"):
        path = tmp_path / f"{entity}s.parquet"
        call_script(
            recommend, run_directory, f"--{entity}-vectors", "--with-bias", "--output", path
        )
        vectors[entity] = pd.read_parquet(path).set_index(f"{entity}_id")
    model = Recommender.load(run_directory)
    expected = model.run.build_scorer(model.network, alone="network")(model.run.log.histories)
    assert vectors["item"]["bias"].abs().max() > 0.01
    assert list(vectors["user"].index) == list(model.user_ids)
    np.testing.assert_allclose(vectors["user"] @ vectors["item"].T, expected, atol=1e-4)


def test_unblended_list_score_is_the_dot_product_plus_the_bias(recommender):
    model = replace(recommender, run=replace(recommender.run, counts=None))
    expected = model.item_vectors() @ model.embed_users([1]).loc["1"] + model.network.biases.numpy()
    scores = model.recommend(user=1, k=200, include_seen=True).set_index("item_id")["score"]
    np.testing.assert_allclose(scores[model.item_ids], expected, atol=1e-4)


def test_unknown_user_has_a_zero_embedding(recommender):
    assert recommender.embed_users(["guest", 1]).any(axis=1).to_dict() == {
        "guest": False,
        "1": True,
    }


def test_recomputed_and_exported_item_vectors_equal_the_stored_ones(run_dir, recommender, tmp_path):
    call_script(inference, run_dir, tmp_path / "recomputed.npy")
    call_script(recommend, run_dir, "--item-vectors", "--output", tmp_path / "vectors.parquet")
    stored = np.load(run_dir / "item_embeddings.npy")
    exported = pd.read_parquet(tmp_path / "vectors.parquet").set_index("item_id")
    np.testing.assert_allclose(np.load(tmp_path / "recomputed.npy"), stored, atol=1e-6)
    np.testing.assert_array_equal(exported, stored)
    assert list(exported.index) == list(recommender.item_ids)


def test_items_hold_the_feature_columns_even_if_the_run_stored_none(recommender):
    expected = {"title": "Saga3 Épisode 2 (1971)", "year": "1971", "genre": "Horror"}
    old_model = replace(recommender, stored_items=recommender.items[["item_id", "title"]])
    for model in (recommender, old_model):
        assert model.items.set_index("item_id").loc["77", list(expected)].to_dict() == expected


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("category", ["b", "", "a"], ["b", None, "a"]),
        ("tags", ["b|a", "", "c"], ["a|b", None, "c"]),
        ("number", [19.99, np.nan, 2.5], [19.99, None, 2.5]),
        ("text", ["Red mug!", "", "mug"], ["red mug", "", "mug"]),
    ],
)
def test_decoding_inverts_the_feature_encoding(kind, cells, expected):
    cells = pd.Series(cells)
    is_labeled = kind in ("category", "tags")
    column = Column.from_labels("feature", cells) if is_labeled else Column("feature", kind)
    feature, values = fit_feature("feature", column.to_array(cells))
    pd.testing.assert_series_equal(
        decode_feature(column, feature, values.numpy()), pd.Series(expected)
    )
