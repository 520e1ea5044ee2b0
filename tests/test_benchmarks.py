from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import SMALL_CONFIG, call_script, generate_shop_log, get_error_message, load_metrics

from benchmarks import ablation, future, quality, results
from benchmarks.harness import format_flags
from benchmarks.reference import TemporalHoldout
from pinsage.system.storage import load_json
from train import train

START = pd.Timestamp("2020-01-10")


@pytest.fixture
def training_commands(monkeypatch):
    """Record the training processes that a benchmark starts."""
    commands = []
    time_script = results.time_script

    def record_command(*command):
        commands.append(command)
        return time_script(*command)

    monkeypatch.setattr(results, "time_script", record_command)
    return commands


def build_holdout(rows):
    """Each row is (user, item, days after START, event)."""
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "time", "event"])
    events["time"] = START + pd.to_timedelta(events["time"], unit="D")
    return TemporalHoldout(events, START, events["time"].max())


def test_quality_reuses_a_result_only_for_the_same_settings(
    movielens, tmp_path, monkeypatch, training_commands, capsys
):
    prepare_generated = partial(quality.prepare_movielens, movielens.name)
    monkeypatch.setitem(quality.DATASETS, "generated", prepare_generated)
    for seed, split in ((5, "test"), (6, "val"), (6, "test")):
        flags = format_flags(SMALL_CONFIG | {"seed": seed, "k": 3})
        options = ["--only", "generated", "--seeds", 1, "--split", split]
        call_script(quality, movielens.parent, tmp_path, *options, *flags)
    assert len(training_commands) == 2

    lines = capsys.readouterr().out.splitlines()
    hit_row = [line.split() for line in lines if line.startswith("generated ")][-3]
    direct = load_metrics(
        train(tmp_path / "generated", tmp_path / "run", **SMALL_CONFIG, seed=6, k=3)
    )
    keys = ("test", "test-network", "test-counts", "test-baseline")
    expected = [direct[key]["hit@3"] for key in keys]
    assert [float(cell) for cell in hit_row[3:7]] == pytest.approx(expected, rel=1e-3)


def test_ablation_runs_only_the_requested_rows(dataset_dir, training_commands):
    call_script(
        ablation, dataset_dir, "--only", "no blend", "--seeds", 1, *format_flags(SMALL_CONFIG)
    )
    (result,) = map(load_json, (dataset_dir / "results").iterdir())
    assert len(training_commands) == 1
    assert not result["settings"]["blend"]
    assert result["val-network"] == pytest.approx(result["val"])
    assert "--only got 'no blnd'" in get_error_message(ablation, dataset_dir, "--only", "no blnd")


def test_holdout_ndcg_matches_worked_example():
    past = [("u", "a", -3, "buy"), ("u", "b", -2, "cart"), ("v", "c", -1, "buy")]
    later = [("u", "a", 1, "buy"), ("u", "b", 1, "buy"), ("u", "c", 1, "cart")]
    unknown = [("w", "a", 1, "buy"), ("v", "d", 1, "buy")]
    holdout = build_holdout(past + later + unknown)
    scores = sp.csr_matrix([[3.0, 1.0, 2.0], [1.0, 1.0, 1.0]])  # u's ranking is a, c, b
    assert holdout.compute_ndcg(scores, "new") == pytest.approx(1 / np.log2(3))
    assert holdout.compute_ndcg(scores, "any") == pytest.approx(1.5 / (1 + 1 / np.log2(3)))


def test_holdout_cart_rule_ranks_the_latest_unbought_item_first():
    carts = [("u", "a", -3, "cart"), ("u", "b", -2, "cart"), ("u", "c", -1.5, "cart")]
    holdout = build_holdout([*carts, ("u", "c", -1, "buy"), ("u", "b", 1, "buy")])
    assert holdout.evaluate_baselines().loc["latest cart", "new"] == 1


def test_related_items_metric_matches_worked_example():
    past = [("u", item, -1, "buy") for item in "abc"]
    later = [("u", "a", 1, "buy"), ("u", "b", 1, "buy"), ("u", "a", 3, "buy")]
    scores = sp.csr_matrix([[0, 1.0, 1.0], [1.0, 0, 0], [1.0, 0, 0]])
    actual = build_holdout(past + later).evaluate_related_items(scores)
    # b is in one of a's two later baskets, a is in b's only one, and c has none.
    assert actual["co-occurrence"] == pytest.approx((0.5 + 1) / 2 / 10)


def test_future_reports_a_gain_over_bestsellers(tmp_path, capsys):
    (tmp_path / "yelp-time").mkdir()
    generate_shop_log()[["user", "item", "time"]].to_csv(
        tmp_path / "yelp-time/events.csv.gz", index=False
    )
    call_script(future, tmp_path, "--only", "yelp-time", "--seeds", 1, *format_flags(SMALL_CONFIG))
    rows = {row[0]: row for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    product_ndcg = float(rows["any"][-5])
    assert product_ndcg > 2 * float(rows["bestsellers"][2])
