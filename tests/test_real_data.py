"""Results on real datasets. A test is skipped if its dataset is not in PINSAGE_DATA."""

import pytest
from helpers import SMALL_CONFIG, call_script, load_metrics

import process_movielens1m
from companions import gcn, metapath2vec
from evaluation import build_popularity_scorer, evaluate
from pinsage.data.dataset import load_dataset
from pinsage.ranking.evaluation_sets import EvaluationSet
from recommender import Recommender
from train import train

# Test hit@10 on MovieLens-1M in row order, measured by an independent script.
POPULARITY_HIT_RATE = 0.037
MARKOV_CHAIN_HIT_RATE = 0.227


def test_short_run_on_movielens_1m_beats_the_baselines(find_real_dataset, tmp_path):
    call_script(process_movielens1m, find_real_dataset("ml-1m"), tmp_path, "--keep-row-order")
    log = load_dataset(tmp_path).log
    assert len(log.histories) == 6040
    assert log.num_items == 3706
    assert len(log.histories.items) == 1_000_209
    popularity = evaluate(build_popularity_scorer(log), EvaluationSet.from_log(log, "test"), 10)
    assert popularity["hit@10"] == pytest.approx(POPULARITY_HIT_RATE, abs=0.002)

    run_directory = train(tmp_path, num_epochs=1, batches_per_epoch=150)
    run_metrics = load_metrics(run_directory)
    for key in ("test-network", "test-baseline"):
        assert run_metrics["test"]["hit@10"] > run_metrics[key]["hit@10"] > MARKOV_CHAIN_HIT_RATE
    related_items = Recommender.load(run_directory).similar_items("toy story", k=20)
    assert "Toy Story 2 (1999)" in set(related_items["title"])


def test_output_of_the_dgl_example_can_be_trained_on(find_real_dataset, tmp_path):
    recommender = Recommender.load(
        train(find_real_dataset("example-output"), tmp_path, **SMALL_CONFIG)
    )
    assert list(recommender.user_ids) == [str(index) for index in range(200)]
    assert load_metrics(tmp_path)["test"]["users"] == 200
    assert len(recommender.recommend(user=0)) == 10


@pytest.mark.parametrize("model_name", ["gcn", "sage"])
def test_accuracy_on_cora_exceeds_80_percent(find_real_dataset, tmp_path, model_name):
    call_script(gcn, find_real_dataset("cora"), "--model", model_name, "--run-dir", tmp_path)
    assert load_metrics(tmp_path)["test_accuracy"] > 0.8


def test_metapath2vec_classifies_dblp_authors(find_real_dataset, tmp_path):
    call_script(metapath2vec, find_real_dataset("dblp-four-area"), "--run-dir", tmp_path)
    assert load_metrics(tmp_path)["micro_f1"] > 0.92
