"""Filters, category caps and the popularity penalty, with exact and with approximate search."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, SMALL_CONFIG, call_script, get_error_message, get_item_sequences
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import approximate
import recommend
from pinsage.data.dataset import load_dataset
from pinsage.ranking.rules import CategoryLabels
from pinsage.system.storage import load_json
from recommender import Recommender
from train import train

CARTS = pd.DataFrame({"user_id": ["a", "a", "b", "c"], "item_id": [77, 78, 3, "unknown"]})
QUERIES = {
    "user": lambda model, **options: model.recommend(1, **options),
    "history": lambda model, **options: model.recommend(history=[77, 78], **options),
    "users": lambda model, **options: model.recommend_all(users=[1, 2, "guest"], **options),
    "histories": lambda model, **options: model.recommend_histories(CARTS, **options),
    "item": lambda model, **options: model.similar_items(77, **options),
    "items": lambda model, **options: model.similar_all(**options),
}
for_each_query = pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)


@pytest.fixture(scope="module")
def indexed_run(run_dir, tmp_path_factory):
    run_directory = shutil.copytree(run_dir, tmp_path_factory.mktemp("indexed") / "run")
    call_script(approximate, run_directory, "--recall", 0.9)
    return run_directory


def get_listed_ids(frame):
    return frame["similar_id" if "similar_id" in frame else "item_id"]


def get_list_ids(frame):
    return (frame["rank"] == 1).cumsum()


def get_user_lists(frame):
    return frame.groupby("user_id")["item_id"].agg(list).to_dict()


@for_each_query
def test_filters_apply_before_the_top_k(query, recommender, indexed_run):
    only = [*range(1, 201, 2), "unknown"]
    exclude = pd.DataFrame({"item_id": np.arange(60.0, 90)})
    eligible_ids = set(map(str, set(only) - set(range(60, 90))))
    ranking = query(recommender, k=200)
    expected = ranking[get_listed_ids(ranking).isin(eligible_ids)].groupby(get_list_ids(ranking))

    exact = query(recommender, k=5, only=only, exclude=exclude)
    np.testing.assert_allclose(exact["score"], expected.head(5)["score"], atol=1e-5)
    indexed = query(
        Recommender.load(indexed_run, approximate=True), k=5, only=only, exclude=exclude
    )
    assert {*get_listed_ids(exact), *get_listed_ids(indexed)} <= eligible_ids
    assert (get_listed_ids(indexed) == get_listed_ids(exact)).mean() > 0.75


@pytest.mark.parametrize("is_approximate", [False, True])
def test_exclude_with_a_user_column_applies_to_that_user(indexed_run, is_approximate):
    model = Recommender.load(indexed_run, is_approximate)
    users = [1, 2, "guest", "other guest"]
    original = get_user_lists(model.recommend_all(3, users=users))
    rows = [(user, item) for user in ("1", "guest") for item in original[user] + original["2"]]
    exclude = pd.DataFrame(rows, columns=["user_id", "item_id"])
    filtered = get_user_lists(model.recommend_all(3, users=users, exclude=exclude))
    assert filtered["2"] == original["2"]
    assert filtered["other guest"] == original["other guest"]
    for user in ("1", "guest"):
        assert len(set(filtered[user]) - set(original[user])) == 3
    assert list(model.recommend(1, k=3, exclude=exclude)["item_id"]) == filtered["1"]


@pytest.mark.parametrize("is_approximate", [False, True])
def test_user_absent_from_a_per_user_only_gets_no_list(indexed_run, is_approximate):
    model = Recommender.load(indexed_run, is_approximate)
    only = pd.DataFrame({"user_id": [1, 1, 3, "a"], "item_id": [5, 6, 7, 8]})
    lists = get_user_lists(model.recommend_all(include_seen=True, only=only))
    assert {user: set(items) for user, items in lists.items()} == {"1": {"5", "6"}, "3": {"7"}}
    assert get_user_lists(model.recommend_histories(CARTS, only=only)) == {"a": ["8"]}
    assert model.recommend(2, only=only).empty


@pytest.mark.parametrize("name", ["only", "exclude"])
@pytest.mark.parametrize("query_name", ["history", "item", "items"])
def test_queries_without_a_user_ignore_the_user_column(recommender, query_name, name):
    pairs = pd.DataFrame({"user_id": [1, 2, 3], "item_id": [76, 79, 80]})
    query = QUERIES[query_name]
    expected = query(recommender, **{name: [76, 79, 80]})
    assert_frame_equal(query(recommender, **{name: pairs}), expected)


def select_greedily(ranked_items, item_labels, limit, k):
    """The reference for a category cap: scan the full ranking once."""
    label_counts = Counter()
    selected_items = []
    for item in ranked_items:
        if all(label_counts[label] < limit for label in item_labels[item]):
            label_counts.update(item_labels[item])
            selected_items.append(item)
    return selected_items[:k]


@given(st.integers(0, 10_000), st.integers(1, 3), st.integers(1, 6))
def test_category_cap_with_tags_matches_a_greedy_scan(seed, limit, k):
    rng = np.random.default_rng(seed)
    has_label = rng.random((200, 5)) < [0.9, 0.5, 0.1, 0.05, 0.05]  # the first fills the candidates
    item_labels = [[f"tag {index}" for index in np.flatnonzero(row)] for row in has_label]
    items = pd.DataFrame({"tags": ["|".join(labels) or None for labels in item_labels]})
    scores = rng.random((4, 200), np.float32)
    scores[rng.random(scores.shape) < [[0], [0.5], [0.98], [1]]] = -np.inf
    labels = CategoryLabels.from_column(items, "tags", torch.device("cpu"))
    top_scores, top_items = labels.select_top_items(torch.tensor(scores), k, limit)
    for row, row_scores in enumerate(scores):
        ranked_items = np.argsort(-row_scores)[: np.isfinite(row_scores).sum()]
        expected = select_greedily(ranked_items, item_labels, limit, k)
        assert top_items[row][top_scores[row].isfinite()].tolist() == expected


@for_each_query
def test_category_cap_keeps_lists_full(query, recommender):
    genres = {str(item): [(item - 1) // 25] for item in range(1, 201)}  # one for each cluster
    options = {"exclude": [1, 26], "popularity_penalty": 0.1}
    ranking = query(recommender, k=200, **options)
    capped = query(recommender, max_per_category=("genre", 2), **options)
    expected = [
        select_greedily(ranked_items, genres, 2, 10)
        for _, ranked_items in get_listed_ids(ranking).groupby(get_list_ids(ranking))
    ]
    assert set(map(len, expected)) == {10}
    assert list(get_listed_ids(capped)) == np.ravel(expected).tolist()


@pytest.mark.parametrize("penalty", [-0.1, 0.2, 0.5])
@pytest.mark.parametrize(
    ("run_name", "dataset_name"), [("run_dir", "dataset_dir"), ("shop_run", "shop")]
)
def test_each_unit_of_popularity_penalty_halves_the_mean_degree(
    run_name, dataset_name, penalty, request
):
    model = Recommender.load(request.getfixturevalue(run_name))
    user_items = get_item_sequences(load_dataset(request.getfixturevalue(dataset_name))).values()
    degrees = Counter(item for items in user_items for item in items)
    original, penalized = (
        model.recommend_all(popularity_penalty=value)["item_id"].map(degrees).mean()
        for value in (0, penalty)
    )
    assert penalized / original == pytest.approx(2**-penalty, rel=0.03)


def test_popularity_penalty_does_not_depend_on_the_scale_of_the_scores(recommender):
    blend = {
        mode: {name: 8 * weight for name, weight in weights.items()}
        for mode, weights in recommender.run.blend.items()
    }
    scaled_model = replace(recommender, run=replace(recommender.run, blend=blend))
    expected = recommender.recommend_all(popularity_penalty=0.5)["item_id"]
    assert list(scaled_model.recommend_all(popularity_penalty=0.5)["item_id"]) == list(expected)


def test_index_gives_exact_scores_and_the_recall_that_it_reports(indexed_run, recommender):
    indexed = Recommender.load(indexed_run, approximate=True).recommend_all(explain=True)
    exact = recommender.recommend_all(explain=True)
    shared = indexed.merge(exact, on=["user_id", "item_id"])
    reported = load_json(indexed_run / "index.json")
    assert reported["scanned"] < reported["clusters"]
    assert reported["recall@10"] > 0.85
    assert len(indexed) == len(exact)
    assert len(shared) / len(exact) == pytest.approx(reported["recall@10"], abs=0.04)
    np.testing.assert_allclose(shared["score_x"], shared["score_y"], atol=1e-4)
    assert shared["because_x"].equals(shared["because_y"])


def test_saved_index_finds_added_items(indexed_run, tmp_path):
    items = pd.DataFrame(
        {"item_id": ["copy"], "title": "Saga3 Épisode 2 (1971)", "genre": "Horror"}
    )
    rows = [(f"new{user}", item) for user in range(30) for item in (77, "copy")]
    events = pd.DataFrame(rows, columns=["user_id", "item_id"])
    Recommender.load(indexed_run).with_items(items, events).save(tmp_path / "run")
    model = Recommender.load(tmp_path / "run", approximate=True)
    assert "copy" in set(model.recommend(history=[77])["item_id"])
    assert "copy" in set(model.similar_items(77)["item_id"])
    assert "recall@10" not in load_json(tmp_path / "run" / "index.json")


def test_index_of_another_run_is_rejected(indexed_run, dataset_dir, tmp_path):
    other_run = train(dataset_dir, tmp_path / "other", **SMALL_CONFIG, seed=1)
    for name in ("index.faiss", "index.json"):  # first without the stored checksum, then with it
        shutil.copy(indexed_run / name, other_run)
        assert "another run" in get_error_message(
            recommend, other_run, "--user", 1, "--approximate"
        )


def test_format_1_index_is_still_searched(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "format-1.tar.xz", tmp_path, filter="data")
    run_directory = tmp_path / "default"
    call_script(approximate, run_directory)
    (run_directory / "related.faiss").unlink()
    (run_directory / "index.json").write_text('{"recall@10": 0.97}')
    indexed = Recommender.load(run_directory, approximate=True).recommend_all(3)
    exact = Recommender.load(run_directory).recommend_all(3)
    assert (indexed["item_id"] == exact["item_id"]).mean() > 0.85
