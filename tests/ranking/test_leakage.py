"""Nothing is learned from the order of a log's rows, or from its held-out events."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    generate_shop_log,
    have_same_weights,
    load_metrics,
    preprocess_log,
)

import train as training
from pinsage.data.dataset import load_dataset
from pinsage.ranking.run import load_run
from recommender import Recommender
from train import train

SPLIT_FLAGS = {
    "last-event": ["--split", "last-event"],
    "last-visit": ["--split", "last-visit"],
    "random": ["--split", "random"],
    "test-from": ["--test-from", START_TIMESTAMP + 80 * SECONDS_PER_DAY],
    "test file": ["--test", "test.csv"],
}


@pytest.fixture(params=SPLIT_FLAGS)
def flags(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test_events = generate_shop_log(seed=1).drop_duplicates("user")
    test_events[["user", "item", "weight", "title"]].to_csv("test.csv", index=False)
    return "--time", "time", "--weight", "weight", "--text", "title", *SPLIT_FLAGS[request.param]


def score_test_components(run_directory):
    """Return the value of every component of the blend, for every test query and item."""
    model = Recommender.load(run_directory)
    histories, _ = model.run.log.get_held_out("test")
    blend = model.run.with_cutoff("test").build_scorer(model.network, "any")
    items = torch.arange(model.run.log.num_items).repeat(len(histories), 1)
    return {name: value.numpy() for name, value in blend.score_components(histories, items).items()}


def test_row_order_changes_no_embedding_and_no_blend_weight(tmp_path, flags):
    logs = {
        "original": generate_shop_log(),
        "shuffled": generate_shop_log().sample(frac=1, random_state=0),
    }
    runs = []
    for name, events in logs.items():
        preprocess_log(tmp_path / name, events, *flags)
        runs.append(train(tmp_path / name, **SMALL_CONFIG))
    expected, actual = ((run / "item_embeddings.npy").read_bytes() for run in runs)
    assert actual == expected
    assert load_metrics(runs[0])["blend"] == load_metrics(runs[1])["blend"]


@pytest.mark.parametrize(
    "overrides", [{}, {"degree_feature": True, "hard_negatives": 1, "query": "latest"}], ids=str
)
def test_test_events_reach_no_weight_and_no_component(tmp_path, flags, overrides, monkeypatch):
    log = preprocess_log(tmp_path, generate_shop_log(), *flags).log
    original_run = train(tmp_path, **SMALL_CONFIG | overrides)
    changed_dataset = load_dataset(tmp_path)
    events = changed_dataset.log.histories
    test_positions = replace(events, starts=events.ends - log.num_test).get_positions()[0]
    events.items[test_positions] = np.random.default_rng(0).integers(40, size=len(test_positions))
    events.ratings[test_positions] = 99
    monkeypatch.setattr(training, "load_dataset", lambda _: changed_dataset)
    changed_run = train(tmp_path, **SMALL_CONFIG | overrides)

    assert load_metrics(changed_run)["test"] != load_metrics(original_run)["test"]
    assert have_same_weights(original_run, changed_run)
    assert load_metrics(changed_run)["blend"] == load_metrics(original_run)["blend"]
    assert load_metrics(changed_run)["val"] == load_metrics(original_run)["val"]
    np.testing.assert_equal(score_test_components(changed_run), score_test_components(original_run))


def test_validation_events_reach_nothing_that_scores_them(tmp_path, flags, monkeypatch):
    log = preprocess_log(tmp_path, generate_shop_log(), *flags).log
    config = SMALL_CONFIG | {"num_epochs": 1}
    original_run = train(tmp_path, **config)
    changed_dataset = load_dataset(tmp_path)
    positions = replace(log.histories, starts=log.train.ends).get_positions()[0]
    noise = np.random.default_rng(0).integers(log.num_items, size=len(positions))
    changed_dataset.log.histories.items[positions] = noise
    monkeypatch.setattr(training, "load_dataset", lambda _: changed_dataset)
    changed_run = train(tmp_path, **config)

    is_refitted = "--test-from" in flags  # on the validation events, after they are scored
    assert have_same_weights(original_run, changed_run) != is_refitted
    # The new targets are noise, which only a leak could predict.
    assert load_metrics(changed_run)["val"]["recall@10"] < 0.2


@pytest.mark.parametrize(
    ("session_count", "flags"),
    [
        pytest.param(1, [], id="no times"),
        pytest.param(1, ["--time", "time"], id="one session"),
        pytest.param(4, ["--time", "time"], id="sessions"),
        pytest.param(4, ["--time", "time", "--split", "last-event"], id="sessions by event"),
    ],
)
def test_random_baskets_sorted_by_id_score_at_chance(tmp_path, session_count, flags):
    rng = np.random.default_rng(0)
    rows = [
        (user, item, time)
        for user in range(1000)
        for time, basket in enumerate(rng.choice(216, (session_count, 16 // session_count), False))
        for item in np.sort(basket)
    ]
    preprocess_log(tmp_path, pd.DataFrame(rows, columns=["user", "item", "time"]), *flags)
    result = load_metrics(train(tmp_path, **SMALL_CONFIG))
    for key in ("test", "test-network", "test-counts", "test-baseline"):
        assert result[key]["recall@10"] == pytest.approx(10 / 202, abs=0.022), key


def test_sorted_baskets_score_above_chance_under_keep_row_order(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(user, item) for user in range(1000) for item in np.sort(rng.choice(216, 16, False))]
    preprocess_log(tmp_path, pd.DataFrame(rows, columns=["user", "item"]), "--keep-row-order")
    assert load_metrics(train(tmp_path, **SMALL_CONFIG))["test"]["recall@10"] > 0.2


def generate_independent_events(rng, num_users, category_size, tail_exponent):
    """Return a log whose events are independent draws from each user's category, and its ceiling.

    No recommender can do better than to list the most probable items of the user's category. The
    ceiling is a function from a user's seen item ids to the expected recall@10 of that list, among
    the items that are new to the user.
    """
    probabilities = np.arange(1, category_size + 1.0) ** -tail_exponent
    probabilities /= probabilities.sum()
    category_count = max(2, num_users // 35)
    users = np.arange(num_users).repeat(rng.integers(4, 8, num_users))
    categories = users % category_count
    items = categories * category_size + rng.choice(category_size, len(users), p=probabilities)
    events = pd.DataFrame({"user": users, "item": items, "category": categories})
    events["time"] = START_TIMESTAMP + rng.integers(100 * SECONDS_PER_DAY, size=len(users))
    events["title"] = [f"category{item // category_size} word{item % 97}" for item in items]

    def compute_ceiling(seen_ids):
        unseen = np.delete(probabilities, seen_ids % category_size)
        return unseen[:10].sum() / unseen.sum()

    return events, compute_ceiling


@pytest.mark.parametrize(
    ("split", "num_users", "category_size", "tail_exponent", "feature_flags"),
    [
        ("last-event", 600, 300, 0.0, ["--category", "category"]),
        ("last-event", 300, 400, 0.6, ["--text", "title"]),
        ("last-visit", 700, 300, 0.3, ["--text", "title", "--category", "category"]),
        ("last-visit", 40, 200, 0.0, ["--category", "category"]),
        ("random", 700, 500, 0.0, ["--text", "title"]),
        ("random", 700, 300, 1.0, []),
        ("test-from", 500, 200, 0.3, ["--category", "category"]),
        ("test file", 700, 300, 0.0, ["--category", "category"]),
    ],
)
def test_no_metric_exceeds_ceiling_of_generated_log(
    tmp_path, monkeypatch, split, num_users, category_size, tail_exponent, feature_flags
):
    rng = np.random.default_rng([num_users, category_size])
    events, compute_ceiling = generate_independent_events(
        rng, num_users, category_size, tail_exponent
    )
    monkeypatch.chdir(tmp_path)
    if split == "test file":
        test_events = events.groupby("user").tail(1)
        test_events.drop(columns="time").to_csv("test.csv", index=False)
        events = events.drop(test_events.index)
    dataset = preprocess_log(
        tmp_path, events, "--time", "time", *feature_flags, *SPLIT_FLAGS[split]
    )
    run_directory = train(tmp_path, **SMALL_CONFIG)
    log = load_run(run_directory).log
    item_ids = dataset.items.ids.astype(int).to_numpy()
    reported = load_metrics(run_directory)

    keys = ["test", "test-network", "test-counts", "test-baseline"]
    for split_name, split_keys in {"val": ["val"], "test": keys}.items():
        histories, _ = log.get_held_out(split_name)
        ceilings = [
            compute_ceiling(item_ids[histories.items[start:end]])
            for start, end in zip(histories.starts, histories.ends, strict=True)
        ]
        ceiling = np.mean(ceilings)
        if split == "test-from":  # which asks only about the known items
            known_mask = log.get_history(split_name).count_degrees(log.num_items) > 0
            _, targets = log.get_held_out(split_name)
            ceiling /= known_mask[targets.compact().items].mean()
        for key in split_keys:
            # Each user's recall lies in [0, 1], so its variance is at most a Bernoulli's.
            margin = 3 * (ceiling * (1 - ceiling) / reported[key]["users"]) ** 0.5
            assert reported[key]["recall@10"] <= ceiling + margin, key
