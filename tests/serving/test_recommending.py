"""Lists, related items and id lookup through `Recommender`."""

import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_CONFIG, generate_shop_log, get_item_sequences, load_metrics
from pandas.testing import assert_frame_equal
from sklearn.metrics.pairwise import cosine_similarity

from pinsage.system.console import InputError
from recommender import Recommender

SHOP_COLUMNS = {"user": "user", "item": "item", "time": "time", "weight": "weight", "text": "title"}


def get_clusters(frame):
    """The generated MovieLens data has clusters of 25 consecutive ids."""
    return (frame["item_id"].astype(int) - 1) // 25


def replace_log(model, **fields):
    return replace(model, run=replace(model.run, log=replace(model.run.log, **fields)))


def remove_blend(model):
    return replace(model, run=replace(model.run, counts=None))


def test_history_list_stays_in_its_cluster(recommender):
    assert set(get_clusters(recommender.recommend(history=[77, 80, 78]))) == {3}


def test_related_items_stay_in_their_cluster_and_are_sorted(recommender):
    related = recommender.similar_items("saga3 épisode 2")
    assert set(get_clusters(related)) == {3}
    assert "77" not in set(related["item_id"])
    assert related["rank"].tolist() == list(range(1, 11))
    assert related["score"].is_monotonic_decreasing


def test_seen_items_are_listed_only_with_include_seen(recommender, dataset):
    unseen_items = set(dataset.items.ids) - set(get_item_sequences(dataset)["1"])
    assert set(recommender.recommend(user=1, k=999)["item_id"]) == unseen_items
    assert len(recommender.recommend(user=1, k=999, include_seen=True)) == 200


def test_list_depends_on_more_than_the_latest_item(recommender):
    first = recommender.recommend(history=[2, 3, 77], include_seen=True)
    second = recommender.recommend(history=[150, 151, 77], include_seen=True)
    assert list(first["item_id"]) != list(second["item_id"])


def test_list_is_an_ordinary_writable_frame(recommender):
    frame = recommender.recommend(user=1, explain=True)
    assert_frame_equal(frame, pd.DataFrame(frame.to_dict("list")).astype({"score": np.float32}))
    expected = frame.copy()
    frame.loc[0, ["rank", "item_id", "score"]] = [0, "changed", 0.0]
    frame.columns.name = "changed"
    assert_frame_equal(recommender.recommend(user=1, explain=True), expected)


def test_lists_have_the_hit_rate_that_training_reports(recommender, run_dir):
    run = recommender.run.with_cutoff("test")
    known = run.log.get_history("test")
    test_users = np.flatnonzero(run.log.num_test)
    user_ids = recommender.user_ids[test_users]
    target_ids = recommender.item_ids[known.items[known.ends[test_users]]]
    candidates = recommender.item_ids[known.count_degrees(run.log.num_items) > 0]
    model = replace_log(replace(recommender, run=run), histories=known)
    lists = model.recommend_all(users=user_ids, only=candidates)
    hits = lists.merge(pd.DataFrame({"user_id": user_ids, "item_id": target_ids}))
    assert len(hits) / len(test_users) == pytest.approx(load_metrics(run_dir)["test"]["hit@10"])


def test_users_are_ids_in_a_list_and_positions_in_a_slice(recommender):
    lists = recommender.recommend_all(2, users=[42, "1", 7.0])
    assert list(lists["user_id"]) == ["42", "42", "1", "1", "7", "7"]
    assert list(lists["item_id"][:2]) == list(recommender.recommend(42, k=2)["item_id"])
    assert list(recommender.recommend_all(1, users=slice(1, 3))["user_id"]) == ["2", "3"]
    assert recommender.recommend_all(users=[], explain=True).empty


def test_unknown_users_get_the_bestsellers_and_are_counted(recommender, caplog):
    lists = recommender.recommend_all(users=["guest", 1, 0]).groupby("user_id", sort=False)
    assert "2 user ids are unknown" in caplog.text
    anonymous = recommender.recommend_histories(pd.DataFrame({"user_id": ["x"], "item_id": "?!"}))
    assert lists["item_id"].agg(list).to_dict() == {
        "guest": list(anonymous["item_id"]),
        "1": list(recommender.recommend(1)["item_id"]),
        "0": list(anonymous["item_id"]),
    }


def test_known_user_without_events_gets_the_bestsellers(shop_run):
    model = Recommender.load(shop_run)
    histories = model.run.log.histories
    _, users = histories.get_positions()
    model = replace_log(model, histories=histories.filter_by_mask(users != 0))
    anonymous = model.recommend_histories(pd.DataFrame({"user_id": ["x"], "item_id": "unknown"}))
    assert list(model.recommend(0)["item_id"]) == list(anonymous["item_id"])
    assert list(model.recommend_all()["item_id"][:10]) == list(anonymous["item_id"])


def test_history_is_appended_to_a_known_users_events(recommender, dataset):
    seen_items = get_item_sequences(dataset)["1"]
    appended_items = [item for item in map(str, range(176, 200)) if item not in seen_items][:4]
    original = recommender.recommend(1)
    frame = recommender.recommend(1, appended_items, k=999)
    assert set(frame["item_id"]) == set(dataset.items.ids) - {*seen_items, *appended_items}
    assert get_clusters(frame[:10]).mode()[0] == 7
    assert_frame_equal(recommender.recommend(1, []), original)


def test_related_items_by_cosine_match_brute_force(recommender):
    related = recommender.titled(recommender.similar_all(3, method="cosine"))
    vectors = recommender.item_vectors()
    cosines = cosine_similarity(vectors) - 2 * np.eye(len(vectors))
    assert list(related) == ["item_id", "rank", "similar_id", "score", "title", "similar_title"]
    assert list(related["similar_id"]) == list(vectors.index[np.argsort(-cosines)[:, :3].ravel()])
    np.testing.assert_allclose(related["score"], -np.sort(-cosines)[:, :3].ravel(), atol=1e-5)
    for id_column, title_column in (("item_id", "title"), ("similar_id", "similar_title")):
        expected = [f"Saga{(int(item_id) - 1) // 25}" for item_id in related[id_column]]
        assert list(related[title_column].str[:5]) == expected


def test_titled_matches_integer_ids_and_leaves_unknown_ids_missing(recommender):
    titles = recommender.titled(pd.DataFrame({"item_id": [77, 999, None]}, [5, 3, 1]))["title"]
    assert titles[5] == "Saga3 Épisode 2 (1971)"
    assert titles[[3, 1]].isna().all()


@pytest.mark.parametrize("run_fixture", ["run_dir", "shop_run"])
@pytest.mark.parametrize("row_order", [False, True])
def test_order_of_simultaneous_events_changes_no_score(run_fixture, row_order, request):
    model = Recommender.load(request.getfixturevalue(run_fixture))
    log = model.run.log
    model = replace_log(model, question=replace(log.question, row_order=row_order))
    rng = np.random.default_rng(0)
    time = np.nanmax(log.histories.times)
    rows = [
        (user, item, time) for user in range(8) for item in rng.permutation([3, 30, 55, 77, 101])
    ]
    lists = model.recommend_histories(pd.DataFrame(rows, columns=["user_id", "item_id", "time"]))
    assert np.ptp(lists["score"].to_numpy().reshape(8, 10), axis=0).max() < 1e-5


def test_anonymous_copy_of_a_known_user_gets_the_same_scores(shop_run):
    model = Recommender.load(shop_run)
    anonymous = model.recommend_histories(
        generate_shop_log().sample(frac=1, random_state=0), include_seen=True
    )
    merged = anonymous.merge(model.recommend_all(include_seen=True), on=["user_id", "rank"])
    assert len(merged) == 2000
    np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=0.05)


def test_explanations_name_the_history_item_of_the_same_cluster(recommender):
    pairs = [(f"new{user}", item) for user in range(60) for item in (30, 199)]  # different clusters
    model = recommender.with_events(pd.DataFrame(pairs, columns=["user_id", "item_id"]))

    def get_reasons(model):
        frame = model.recommend(history=[80, 30, 130], k=200, explain=True)
        return frame.set_index("item_id")["because"]

    assert list(get_reasons(model)[["79", "129", "199"]]) == ["80", "130", "30"]
    assert list(get_reasons(remove_blend(model))[["79", "129"]]) == ["80", "130"]


def test_explanations_mark_only_seen_items_as_had_before(shop_run):
    seen_items = generate_shop_log().query("user == 0")["item"].astype(str)
    frame = Recommender.load(shop_run).recommend(0, k=120, include_seen=True, explain=True)
    reasons = frame.set_index("item_id")["because"]
    assert reasons[seen_items.mode()[0]] == "had before"
    assert set(reasons.index[reasons == "had before"]) <= set(seen_items)
    assert set(reasons) <= {*seen_items, "had before", "popular now"}


def test_items_are_found_by_title_or_part_of_a_title(recommender, caplog):
    movies = pd.DataFrame(
        {"item_id": ["a", "b"], "title": ["1984", "Matrix, The (1999)"], "genre": ""}
    )
    model = recommender.with_items(movies)
    indices = [model.find_item(name) for name in ("1984", "the matrix", "ATRI")]
    assert list(model.item_ids[indices]) == ["a", "b", "b"]
    assert "'ATRI' is 'Matrix, The (1999) [id b]'" in caplog.text
    with pytest.raises(InputError, match=r"or such a title$"):
        model.find_item("The Sea Episodes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": []}, "history is empty"),
        ({"user": 1, "k": 0}, "k must be an integer of at least 1, got 0"),
        ({"user": 1, "max_per_category": "genre"}, "must be a column and an integer"),
        ({"user": 1, "max_per_category": ("brand", 1)}, "no column 'brand'.*'genre'"),
        ({"user": 1, "popularity_penalty": np.nan}, "must be finite"),
        ({"user": 1, "only": pd.DataFrame({"sku": [1]})}, "only: has no column .*'item_id'"),
    ],
)
def test_invalid_arguments_raise_input_error(recommender, arguments, message):
    with pytest.raises(InputError, match=message):
        recommender.recommend(**arguments)


def test_threads_that_share_a_new_recommender_get_the_sequential_results(run_dir):
    def run_query(model, user):
        match user % 4:
            case 0:
                return model.recommend(user, include_seen=user % 8 == 0, explain=True)
            case 1:
                return model.recommend(user, [77], max_per_category=("genre", 3), exclude=[user])
            case 2:
                return model.similar_items("Saga3 Épisode 2", k=user, popularity_penalty=0.2)
        return model.score_pairs(pd.DataFrame({"user_id": user, "item_id": [1, 2, 3]}))

    users = range(1, 49)
    shared_model = Recommender.load(run_dir)  # its lazy attributes are built under contention
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda user: run_query(shared_model, user), users))
    private_model = Recommender.load(run_dir)
    for user, result in zip(users, results, strict=True):
        assert_frame_equal(result, run_query(private_model, user))


def test_fit_matches_the_scripts_and_has_no_side_effects(shop_run, tmp_path, monkeypatch, caplog):
    def fail(*arguments, **keywords):
        pytest.fail("fit on the CPU touched CUDA or the allocator")

    class GuardedLibrary(ctypes.CDLL):
        mallopt = fail

    monkeypatch.setattr(ctypes, "CDLL", GuardedLibrary)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", fail)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    rng_state = torch.get_rng_state()
    events = generate_shop_log().assign(unused=1j)  # a dtype that Arrow rejects
    model = Recommender.fit(events, **SHOP_COLUMNS, **SMALL_CONFIG | {"batches_per_epoch": 30})

    assert torch.equal(rng_state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())
    assert "wrote" not in caplog.text
    if (memory_maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) not in memory_maps.read_text()
    assert_frame_equal(model.recommend_all(), Recommender.load(shop_run).recommend_all())


def test_fit_writes_run_dir_and_passes_training_keywords_on(tmp_path):
    epochs = []
    options = SMALL_CONFIG | {"on_epoch_end": epochs.append, "skip_test": True}
    model = Recommender.fit(generate_shop_log(60, 40), tmp_path / "run", **SHOP_COLUMNS, **options)
    assert [epoch["epoch"] for epoch in epochs] == [1, 2]
    assert "test" not in model.metrics
    assert_frame_equal(model.recommend_all(), Recommender.load(tmp_path / "run").recommend_all())


def test_fit_rejects_an_unknown_keyword():
    with pytest.raises(InputError, match="'epochs'"):
        Recommender.fit(generate_shop_log(60, 40), **SHOP_COLUMNS, epochs=3)
