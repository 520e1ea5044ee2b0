"""Adding events to a run, saving it, and the nightly job that the manual describes."""

import importlib
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    call_script,
    generate_shop_log,
    get_error_message,
    load_metrics,
    preprocess_log,
)
from pandas.testing import assert_frame_equal

import evaluation
import inference
import recommend
import report
from benchmarks.harness import format_flags
from pinsage.ranking.counts import Counts
from recommender import Recommender

UPDATE_TIME = START_TIMESTAMP + 100 * SECONDS_PER_DAY  # after all of `shop_log`
STANDARD_NAMES = {"user": "user_id", "item": "item_id"}
TRAINING_NAMES = {"user": "Käufer", "item": "sku", "time": "ordered", "weight": "quantity"}


def test_new_events_update_histories_statistics_and_trend(shop_run, tmp_path, caplog):
    model = Recommender.load(shop_run)
    rows = [(user, item, UPDATE_TIME, 1) for user in [*range(1, 100), 200] for item in (7, 119)]
    day = pd.DataFrame([*rows, (0, "deleted", UPDATE_TIME, 1)], columns=[*TRAINING_NAMES])
    updated = model.with_events(day)
    assert "1 rows with an unknown item" in caplog.text
    assert "200" not in model.user_ids
    assert {"7", "119"}.isdisjoint(updated.recommend(200, k=120)["item_id"])
    bestsellers = updated.recommend_all(2, users=["guest"], explain=True)
    assert set(bestsellers["item_id"]) == {"7", "119"}
    assert set(bestsellers["because"]) == {"popular now"}

    flags = ["--time", "time", "--weight", "weight"]
    log = preprocess_log(tmp_path, pd.concat([generate_shop_log(), day[:-1]]), *flags).log
    expected = Counts.of(log.histories, log.num_items, log.question)
    actual = updated.run.counts
    np.testing.assert_allclose(
        actual.table("forward").toarray(), expected.table("forward").toarray(), atol=1e-6
    )
    np.testing.assert_allclose(
        actual.trend.log_popularity, expected.trend.log_popularity, atol=1e-5
    )


def test_item_with_a_negative_weight_is_not_recommended_to_that_user(shop_run):
    model = Recommender.load(shop_run)
    top_items = model.recommend_all(1, users=[0, "guest"])[["user_id", "item_id"]]
    returns = top_items.assign(time=UPDATE_TIME, weight=-1)
    updated = model.with_events(returns)
    for lists in (updated.recommend_all(120), model.recommend_histories(returns, 120)):
        assert {"0", "guest"} <= set(lists["user_id"])
        assert lists.merge(top_items).empty
    assert top_items["item_id"][0] not in set(updated.recommend(0, [5], k=120)["item_id"])
    assert updated.recommend_all(1, users=["other guest"])["item_id"][0] == top_items["item_id"][1]


@pytest.fixture(scope="module")
def renamed_run(tmp_path_factory):
    """Trained on a cp1252 file with its own column names and zero-padded ids."""
    directory = tmp_path_factory.mktemp("renamed")
    events = generate_shop_log(60, 40).astype({"user": str, "item": str})
    events = events.assign(user=events["user"].str.zfill(5), item=events["item"].str.zfill(3))
    events.rename(columns=TRAINING_NAMES).to_csv(directory / "log.csv", encoding="cp1252")
    flags = TRAINING_NAMES | SMALL_CONFIG | {"encoding": "cp1252", "text": "title"}
    Recommender.fit(directory / "log.csv", directory / "run", **flags)
    return directory / "run"


@pytest.mark.parametrize(
    "flags",
    [
        "--all-users --new-events",
        "--histories",
        "--all-users --only",
        "--all-users --exclude",
        "--score-pairs",
    ],
)
def test_files_may_have_the_training_names_and_encoding(renamed_run, tmp_path, flags):
    times = UPDATE_TIME + SECONDS_PER_DAY * np.arange(6)
    events = pd.DataFrame({"user": "00042", "item": ["007", "021"] * 3, "time": times, "weight": 2})
    variants = [
        (STANDARD_NAMES, "utf-8", []),
        (TRAINING_NAMES, "cp1252", []),
        (TRAINING_NAMES, "cp850", ["--encoding", "cp850"]),
    ]
    results = set()
    for names, encoding, encoding_flags in variants:
        events.rename(columns=names).to_csv(tmp_path / "input.csv", index=False, encoding=encoding)
        arguments = [*flags.split(), tmp_path / "input.csv", *encoding_flags]
        call_script(recommend, renamed_run, *arguments, "--output", tmp_path / "result.csv")
        results.add((tmp_path / "result.csv").read_text())
    assert len(results) == 1


def test_integer_ids_match_zero_padded_ids(renamed_run):
    model = Recommender.load(renamed_run)
    queries = [
        lambda pairs: model.recommend(pairs["user_id"][0], pairs["item_id"]),
        lambda pairs: model.recommend_all(users=pairs["user_id"], exclude=pairs["item_id"]),
        lambda pairs: model.recommend_all(include_seen=True, only=pairs),
        lambda pairs: model.similar_items(pairs["item_id"][0]),
        lambda pairs: model.embed_users(pairs["user_id"]),
        lambda pairs: model.with_events(pairs.assign(time=UPDATE_TIME)).recommend_all(),
        lambda pairs: model.titled(pairs)[["title"]],
        model.score_pairs,
    ]
    pairs = pd.DataFrame({"user_id": ["00042", "00003"], "item_id": ["007", "021"]})
    for query in queries:
        assert_frame_equal(query(pairs.astype(int)), query(pairs))


def test_only_target_events_count_as_seen_in_updates_and_histories():
    events = generate_shop_log(60, 40)
    events["action"] = np.where(events["weight"] > 2, "buy", "view")
    flags = {"user": "user", "item": "item", "time": "time", "event_type": "action"}
    model = Recommender.fit(events, target_events="buy", **flags, **SMALL_CONFIG)
    day = pd.DataFrame(
        {"user": "new", "item": [1, 2], "time": UPDATE_TIME, "action": ["view", "buy"]}
    )
    updated = model.with_events(day)
    for lists in (model.recommend_histories(day, 40), updated.recommend("new", k=40)):
        assert set(model.item_ids) - set(lists["item_id"]) == {"2"}
    assert set(model.item_ids) - set(updated.recommend("new", [3], 40)["item_id"]) == {"2", "3"}
    assert len(updated.similar_items(1)) == 10


def test_saved_run_is_complete_and_has_no_stale_metrics(shop_run, tmp_path):
    model = Recommender.load(shop_run)
    for name, neighbor in (("first", 3), ("second", "first")):
        events = pd.DataFrame(
            {"user_id": name, "item_id": [neighbor, name, 4], "time": UPDATE_TIME}
        )
        model = model.with_items(
            pd.DataFrame({"item_id": [name], "title": "aisle0 novelty"}), events
        )
    saved_run = tmp_path / "saved"
    model.save(saved_run)
    assert_frame_equal(Recommender.load(saved_run).recommend_all(), model.recommend_all())
    call_script(inference, saved_run, tmp_path / "embeddings.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "embeddings.npy"), model.item_vectors(), atol=1e-5
    )
    call_script(report, saved_run)
    assert "hit@10" in str(load_metrics(shop_run))
    assert "hit@10" not in str(load_metrics(saved_run))
    assert "no held-out" in get_error_message(evaluation, saved_run)


def test_format_1_run_accepts_events_and_is_saved(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "format-1.tar.xz", tmp_path, filter="data")
    model = Recommender.load(tmp_path / "default")
    expected = model.recommend_all()
    model.save(tmp_path / "copy")
    assert_frame_equal(Recommender.load(tmp_path / "copy").recommend_all(), expected)
    events = pd.DataFrame({"user_id": "new", "item_id": model.item_ids[:2]})
    model.with_events(events).save(tmp_path / "updated")
    assert_frame_equal(Recommender.load(tmp_path / "updated").recommend_all()[:-10], expected)


def test_nightly_job_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    orders = generate_shop_log().rename(
        columns={"user": "customer", "item": "product", "time": "date"}
    )
    orders.to_csv("orders.csv")
    catalog = orders[["product", "title"]].drop_duplicates()
    pd.concat([catalog, pd.DataFrame({"product": [120], "title": "aisle0"})]).to_csv("catalog.csv")
    pd.DataFrame({"customer": [1, "new"], "product": 5, "date": UPDATE_TIME}).to_csv("today.csv")
    pd.DataFrame({"customer": "cart", "product": [1, 2]}).to_csv("carts.csv")
    pd.DataFrame({"product": range(60)}).to_csv("stock.csv")
    page = (ROOT / "docs" / "nightly.md").read_text()
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", page)).replace("\\\n", "").splitlines():
        _, script, *arguments = shlex.split(line, comments=True)
        if script == "model.py":
            script = "train.py"
            arguments += format_flags(SMALL_CONFIG)
        call_script(importlib.import_module(script.removesuffix(".py")), *arguments)
    namespace = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], namespace)

    lists, related, carts = (
        pd.read_csv(f"{name}.csv") for name in ("lists", "related", "cart_lists")
    )
    assert [len(lists), len(namespace["lists"]), len(related), len(carts)] == [2010, 2010, 1210, 10]
    assert pd.concat([lists["item_id"], related["similar_id"], carts["item_id"]]).max() < 60
    assert {"because", "title"} <= set(lists)
