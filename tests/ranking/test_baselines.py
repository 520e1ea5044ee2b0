"""The baselines, and the blend's results against them."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    build_training_log,
    call_script,
    get_error_message,
    load_metrics,
    preprocess_log,
)

import baselines
from evaluation import build_popularity_scorer
from pinsage.data.histories import Histories
from pinsage.data.protocol import SplitConfig
from pinsage.ranking import baseline_scorers
from pinsage.ranking.baseline_scorers import BASELINES, RP3BETA_EXPONENTS, build_baseline_scorer
from pinsage.ranking.counts import Counts
from train import train

BASELINES_BY_NAME = {baseline.name: baseline for baseline in BASELINES}
EVENT_TYPE_FLAGS = ("--time", "time", "--event-type", "event", "--target-events", "buy")


def generate_cart_log():
    """Each user views and carts random items, and buys the latest cart's item a day later."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(300):
        for day, (cart, *views) in enumerate(rng.choice(200, (5, 4), replace=False)):
            time = START_TIMESTAMP + 2 * day * SECONDS_PER_DAY
            rows.append((user, cart, time, "cart"))
            rows += [(user, item, time + 10, "view") for item in views]
            rows.append((user, cart, time + SECONDS_PER_DAY, "buy"))
    return pd.DataFrame(rows, columns=["user", "item", "time", "event"])


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [({"lr": 1e-9, "blend": False, "num_layers": 0}, "loses to"), ({}, "beats")],
)
def test_verdict_names_best_baseline_and_winner(
    dataset_dir, tmp_path, capsys, monkeypatch, flags, outcome
):
    if outcome == "beats":
        monkeypatch.setattr(baseline_scorers, "BASELINES", BASELINES[:1])  # the bestsellers alone
    result = load_metrics(train(dataset_dir, tmp_path, **SMALL_CONFIG | flags))
    line = capsys.readouterr().out.splitlines()[-1]
    best = result["test-baseline"]
    assert f"{outcome} the best baseline, {best['name']} (hit@10 {best['hit@10']:.4f}" in line
    assert f"PinSAGE (hit@10 {result['test']['hit@10']:.4f}" in line
    assert line.count("recall@10") == 2
    assert (best["name"] == "recent bestsellers") == (outcome == "beats")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("recent bestsellers", 2),
        ("buy again", 0),
        ("item-kNN", 3),
        ("item-kNN with a decay", 3),
        ("RP3beta", 3),
        ("Markov chain", 4),
        ("Markov chain with a decay", 4),
    ],
)
def test_baseline_ranks_its_synthetic_item_first(name, expected):
    # 1 is an old bestseller and 2 a recent one. 3 comes long after 0, and 4 directly but rarely.
    fillers = [list(range(10 + 8 * index, 18 + 8 * index)) for index in range(23)]
    histories = [[0, *items, 3] for items in fillers[:20]] + [
        [0, 4, *items] for items in fillers[20:]
    ]
    log = build_training_log([[1]] * 90 + histories + [[2]] * 40)
    counts = Counts.of(log.train, log.num_items, SplitConfig())
    query = Histories.from_items(np.array([2, 0]))
    scorer = build_baseline_scorer(BASELINES_BY_NAME[name].settings[0], counts)
    assert scorer(query)[0].argmax() == expected
    assert build_popularity_scorer(log)(query)[0, :5].tolist() == [23, 90, 40, 20, 3]


@pytest.mark.parametrize("index", range(len(RP3BETA_EXPONENTS)))
def test_rp3beta_is_proportional_to_its_definition(index):
    rng = np.random.default_rng(0)
    interactions = rng.random((60, 15)) < np.linspace(0.2, 0.7, 15)
    log = build_training_log([np.flatnonzero(row) for row in interactions])
    counts = Counts.of(log.train, 15, log.question)
    degrees = interactions.sum(0)
    walks = (interactions / degrees).T @ (interactions / interactions.sum(1, keepdims=True))
    expected = (walks[0] + walks[1]) / degrees ** RP3BETA_EXPONENTS[index]
    scorer = build_baseline_scorer(BASELINES_BY_NAME["RP3beta"].settings[index], counts)
    ratios = scorer(Histories.from_items(np.array([0, 1, 0])))[0, 2:].numpy() / expected[2:]
    assert ratios == pytest.approx(ratios[0], rel=1e-3)


def test_table_has_run_metric_intervals_and_exposure(run_dir, tmp_path):
    call_script(baselines, run_dir, "-k", "10,20", "--output", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv", index_col="model")
    test_metrics = load_metrics(run_dir)["test"]
    hit = test_metrics["hit@10"]
    expected_interval = 1.96 * (hit * (1 - hit) / test_metrics["users"]) ** 0.5
    assert table.loc["PinSAGE", "hit@10"] == pytest.approx(hit)
    assert table.loc["PinSAGE", "± 95%"] == pytest.approx(expected_interval, rel=0.02)
    assert (table["recall@20"] > table["recall@10"]).all()
    assert table.loc["popularity", "coverage"] < table.loc["PinSAGE", "coverage"] <= 1
    assert table["mean popularity"].idxmax() == "popularity"
    for name in ("RP3beta", "PureSVD", "EASE"):
        assert table.loc[name, "ndcg@10"] > 2 * table.loc["popularity", "ndcg@10"], name


def test_output_cannot_overwrite_run_file(run_dir):
    message = get_error_message(baselines, run_dir, "--output", run_dir / "items.parquet")
    assert "would overwrite a file of that run" in message


def test_exposure_matches_worked_example():
    item_degrees = np.arange(200)  # the top 1% are the items 198 and 199
    actual = baselines.measure_exposure(np.array([199, 199, 198, 4]), item_degrees)
    assert actual == {"coverage": 3 / 200, "mean popularity": 150, "top 1% share": 0.75}


def test_names_select_baselines(dataset):
    fitted = baselines.fit_baselines(dataset.log, "val", "new", 10, names=["item-kNN"])
    assert [baseline.name for baseline in fitted] == ["item-kNN"]


def test_rule_and_blend_find_the_carted_item(tmp_path):
    preprocess_log(tmp_path, generate_cart_log(), *EVENT_TYPE_FLAGS)
    result = load_metrics(train(tmp_path, **SMALL_CONFIG))
    assert result["test-baseline"]["name"] == "latest non-target events"
    assert result["test-baseline"]["ndcg@10"] == pytest.approx(1)  # with views it would be 0.43
    assert result["test"]["ndcg@10"] > 0.98


@pytest.mark.parametrize("split", ["random", "last-event"])
@pytest.mark.parametrize("num_clusters", [1, 10, 150])
def test_blend_with_untrained_network_matches_best_baseline(tmp_path, split, num_clusters):
    rng = np.random.default_rng(num_clusters)
    cluster_size = 900 // num_clusters
    users = np.arange(1500).repeat(6)
    offsets = (cluster_size * rng.random(len(users)) ** 3).astype(int)
    events = pd.DataFrame({"user": users, "item": users % num_clusters * cluster_size + offsets})
    events = events.drop_duplicates().assign(time=lambda rows: rng.integers(10**6, size=len(rows)))
    preprocess_log(tmp_path, events, "--time", "time", "--split", split)
    result = load_metrics(train(tmp_path, **SMALL_CONFIG | {"num_epochs": 1, "lr": 1e-9}))
    best = result["test-baseline"]
    assert result["test"]["ndcg@10"] > best["ndcg@10"] - best["ndcg@10 interval"]
