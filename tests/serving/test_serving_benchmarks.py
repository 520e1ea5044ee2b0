"""The serving and cold-start benchmarks, on generated data."""

import pytest
from helpers import SMALL_CONFIG, load_metrics

from benchmarks import new_items, serving, serving_quality


@pytest.fixture(scope="module")
def run_without_new_items(movielens, tmp_path_factory):
    directory = tmp_path_factory.mktemp("new_items")
    return new_items.train_without_new_items(movielens, directory, SMALL_CONFIG)


@pytest.mark.parametrize("split", ["val", "test"])
def test_cold_start_benchmark_hides_every_target(
    movielens, run_without_new_items, monkeypatch, split
):
    def count_known_targets(scorer, model, targets, num_old_items):
        histories = model.run.log.histories
        positions, users = histories.get_positions()
        item_ids = model.item_ids[histories.items[positions]]
        known_pairs = set(zip(model.user_ids[users], item_ids, strict=True))
        target_pairs = set(zip(targets["user_id"], targets["item_id"], strict=True))
        return {"known targets": len(known_pairs & target_pairs), "known pairs": len(known_pairs)}

    monkeypatch.setattr(new_items, "compute_hit_rates", count_known_targets)
    rows = new_items.score_new_items(movielens, run_without_new_items, split)
    assert {row["known targets"] for row in rows} == {0}
    assert rows[-1]["known pairs"] - rows[0]["known pairs"] == 5 * 20  # a tenth of 200 movies


def test_tradeoff_benchmark_agrees_with_the_stored_metrics(shop_run):
    rows = serving_quality.measure_tradeoff(shop_run, "test")
    stored = load_metrics(shop_run)
    assert rows[0]["ndcg@10"] == pytest.approx(stored["test"]["ndcg@10"], abs=1e-4)
    assert rows[-1]["ndcg@10"] == pytest.approx(stored["test-network"]["ndcg@10"], abs=1e-4)


def test_query_benchmark_runs_every_query_through_both_interfaces(run_dir):
    table = serving.measure_queries(run_dir, "cpu").set_index("query")
    table = table.drop(["load", "save", "the matrix product of --all-items"])
    assert len(table) == 17
    assert table.notna().all(axis=None)
