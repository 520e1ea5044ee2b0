"""The metrics, the evaluation sets, the example's evaluation, and evaluation.py."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from helpers import (
    SECONDS_PER_DAY,
    build_session_log,
    build_training_log,
    call_script,
    generate_shop_log,
    get_error_message,
    get_item_lists,
    load_metrics,
    preprocess_log,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, precision_score, recall_score

import evaluation
from evaluation import (
    NON_CANDIDATE_SHARE,
    LatestNNRecommender,
    evaluate,
    evaluate_nn,
    latest_item_dot,
    prec,
    user_metrics,
)
from pinsage.data.dataset import load_dataset, load_example_dataset
from pinsage.ranking.evaluation_sets import EvaluationSet, build_evaluation_sets
from pinsage.ranking.scorers import ConstantScorer
from pinsage.system.dgl_import import dgl

# A user's scores of five items, and their targets.
USER = st.tuples(
    st.lists(st.integers(-1, 1), min_size=5, max_size=5), st.sets(st.integers(1, 4), min_size=1)
)
# Users a and b have the test targets 1 and 3. The users with one event make those candidates.
TINY_LOG = "user,item,time\na,0,1\na,1,2\nb,2,1\nb,3,2\nc,1,1\nd,3,1\n"
TINY_FLAGS = ("--time", "time", "--split", "last-event")


def compute_user_metrics(scores, targets, k, include_seen, allowed=None):
    """Score users who have all seen item 0. A history's time is its user's index."""
    histories = build_training_log([[0]] * len(scores)).histories
    target_histories = build_training_log(targets).histories
    queries = EvaluationSet(histories, target_histories, len(scores[0]), include_seen, allowed)
    table = torch.tensor(scores).float()
    return user_metrics(lambda rows: table[rows.times[rows.starts].astype(int)], queries, k)


def compute_ranking_metrics(ranking, targets, cutoffs):
    ranks = np.array([ranking.index(item) + 1 if item in ranking else np.inf for item in targets])
    values = []
    for k in cutoffs:
        top_ranks = ranks[ranks <= k]
        ideal_ranks = np.arange(min(k, len(targets))) + 1
        ndcg = (1 / np.log2(top_ranks + 1)).sum() / (1 / np.log2(ideal_ranks + 1)).sum()
        values += [len(top_ranks) > 0, ndcg, len(top_ranks) / len(targets), len(top_ranks) / k]
    return [*values, 1 / ranks.min()]


@settings(max_examples=150)
@given(
    users=st.lists(USER, min_size=1, max_size=3),
    cutoffs=st.lists(st.integers(1, 6), min_size=1, max_size=3, unique=True),
    include_seen=st.booleans(),
    non_candidates=st.sets(st.integers(1, 4), max_size=2),
)
def test_metrics_equal_mean_over_all_tie_orders(users, cutoffs, include_seen, non_candidates):
    allowed = ~np.isin(np.arange(5), list(non_candidates))
    all_scores = [scores for scores, _ in users]
    all_targets = [list(targets) for _, targets in users]
    result = compute_user_metrics(all_scores, all_targets, cutoffs, include_seen, allowed)
    candidates = set(range(0 if include_seen else 1, 5)) - non_candidates
    for (scores, targets), *actual in zip(users, *result.values(), strict=True):
        orders = itertools.permutations(candidates)
        rankings = (sorted(order, key=lambda item: -scores[item]) for order in orders)
        expected = [compute_ranking_metrics(ranking, targets, cutoffs) for ranking in rankings]
        assert actual == pytest.approx(np.mean(expected, axis=0))


def test_metrics_equal_scikit_learn_across_chunks():
    rng = np.random.default_rng(0)
    relevance = rng.random((600, 2000)) < rng.random((600, 1)) / 20
    relevance[:, 7] = True
    scores = rng.permuted(np.tile(np.arange(2000), (600, 1)), axis=1)
    targets = [np.flatnonzero(row) for row in relevance]
    tied = compute_user_metrics(scores // 3, targets, 5, True)
    assert tied["ndcg@5"].mean() == pytest.approx(ndcg_score(relevance, scores // 3, k=5))
    result = compute_user_metrics(scores, targets, 5, True)
    for name, score in {"recall@5": recall_score, "precision@5": precision_score}.items():
        expected = score(sp.csr_matrix(relevance), sp.csr_matrix(scores >= 1995), average="samples")
        assert result[name].mean() == pytest.approx(expected)


@pytest.mark.parametrize("targets", [[1], [1, 2]])
def test_nan_scores_are_misses(targets):
    result = compute_user_metrics([[np.nan] * 5], [targets], 3, False)
    assert not any(values[0] for values in result.values())


def test_repeats_are_targets_only_for_any_item():
    log = build_session_log([[0, 1], [2], [1, 2, 3]], [[0], [4], [0]])
    log.num_val[:] = 1
    log.num_test[:] = [3, 1]
    validation = build_evaluation_sets(log, "val")
    test = build_evaluation_sets(log, "test")
    assert list(validation) == ["new"]
    assert get_item_lists(validation["new"].histories) == [[0, 1], [0]]
    assert get_item_lists(test["new"].histories) == [[0, 1, 2]]
    assert get_item_lists(test["new"].targets) == [[3]]
    assert get_item_lists(test["any"].targets) == [[1, 2, 3], [0]]
    assert test["any"].histories.query_times.tolist() == [2, 2]


@pytest.mark.parametrize(("split", "mrr"), [("val", (0 + 1) / 2), ("test", (0 + 1 / 2) / 2)])
def test_item_without_known_event_is_no_candidate_and_is_a_miss(split, mrr):
    # Item 3 has only a validation event, and item 4 only a test event.
    log = build_training_log([[0, 3, 4], [1, 2, 0], [2]])
    log.num_val[:2] = 1
    log.num_test[:2] = 1
    result = evaluate(ConstantScorer(torch.arange(5.0)), EvaluationSet.from_log(log, split), 10)
    assert result["mrr"] == mrr
    assert result["hit@10"] == 0.5
    assert result[NON_CANDIDATE_SHARE] == 0.5


def test_test_from_scores_only_known_users_and_items(tmp_path):
    rows = "a,0,1 a,1,2 b,2,1 b,3,12 a,3,20 a,4,21 a,3,25 b,4,22 c,0,23".replace(" ", "\n")
    log = preprocess_log(
        tmp_path, f"user,item,time\n{rows}\n", "--time", "time", "--test-from", 20
    ).log
    queries = EvaluationSet.from_log(log, "test")
    assert get_item_lists(queries.targets) == [[3]]
    assert queries.histories.query_times.tolist() == [20]
    assert evaluate(ConstantScorer(torch.tensor([9.0, 9, 2, 1, 9])), queries, 10)["mrr"] == 1 / 2


def test_equal_scores_are_at_chance_and_users_without_target_do_not_count():
    log = build_training_log([[0, 1], *([item] for item in range(101))])
    log.num_test[0] = 1
    result = evaluate(ConstantScorer(torch.zeros(101)), EvaluationSet.from_log(log, "test"), 10)
    assert result["hit@10"] == pytest.approx(0.1)
    assert result["users"] == 1


def test_large_catalog_is_validated_on_fixed_sample():
    log = build_training_log([[0, 1, 2, 3]] * 3000, num_items=10**6)
    log.num_val[:] = 1
    first, second = (EvaluationSet.from_log(log, "val").histories for _ in range(2))
    assert len(first) == 1000
    assert (first.starts == second.starts).all()


@pytest.mark.parametrize(
    ("num_users", "expected"),
    [(4, f"1.0000 ± {1.96 * (6 / 8 * 2 / 8 / 8) ** 0.5:.4f}"), (100, "1.0000")],
)
def test_interval_is_shown_only_for_few_users(num_users, expected):
    histories, targets = (build_training_log([[item]] * num_users).histories for item in (0, 1))
    scorer = ConstantScorer(torch.tensor([0.0, 2, 1]))
    result = evaluate(scorer, EvaluationSet(histories, targets, 3), 1)
    assert evaluation.format_metric(result, "hit@1") == expected


def test_prec_is_hit_rate_among_users_with_target():
    ground_truth = sp.coo_matrix([[0, 1, 1], [0, 0, 0], [0, 0, 1], [1, 0, 0]])
    recommendations = np.array([[1, 2], [0, 1], [0, -1], [2, 0]])
    assert prec(recommendations, ground_truth) == pytest.approx(2 / 3)


def test_latest_nn_recommender_ranks_unseen_items_by_latest_item():
    # User 0's latest item is 1. User 1 has no edge, and neither has item 4.
    edges = {("user", "watched", "item"): ([0, 0, 2, 2], [1, 0, 2, 3])}
    graph = dgl.heterograph(edges, {"user": 3, "item": 5})
    graph.edata["time"] = torch.tensor([9, 5, 1, 1])
    h_item = torch.tensor([[-1.0], [1], [2], [3], [4]])
    recommender = LatestNNRecommender("user", "item", "watched", "time", 1)
    actual = recommender.recommend(graph, 3, None, h_item)
    assert actual.tolist() == [[3, 2, -1], [-1, -1, -1], [1, 0, -1]]


@pytest.mark.parametrize("dataset_fixture", ["dataset_dir", "shop", "baskets", None])
def test_evaluate_nn_equals_general_evaluation(request, tmp_path, dataset_fixture):
    directory = request.getfixturevalue(dataset_fixture) if dataset_fixture else tmp_path
    if not dataset_fixture:
        events = generate_shop_log(num_items=1000)
        preprocess_log(
            directory, events, "--time", "time", "--test-from", events["time"].max() - 10**6
        )
    log = load_dataset(directory).log
    generator = torch.Generator().manual_seed(0)
    h_item = torch.randn(log.num_items, 4, generator=generator)
    biases = torch.randn(log.num_items, generator=generator)
    expected = evaluate(latest_item_dot(h_item, biases), EvaluationSet.from_log(log, "val"), 30)
    actual = evaluate_nn(load_example_dataset(directory), h_item, 30, 64, biases=biases)
    assert actual == pytest.approx(expected["hit@30"])


def test_evaluate_nn_gives_chance_for_equal_scores(tmp_path):
    # Every validation target is item 0, which a tie broken by index would always select.
    rows = [
        (user, item, day * SECONDS_PER_DAY)
        for user in range(4000)
        for day, item in enumerate((1, 3, 0, 2))
    ]
    rows += [(f"once {item}", item, 0) for item in range(51)]
    preprocess_log(tmp_path, pd.DataFrame(rows, columns=["user", "item", "time"]), *TINY_FLAGS)
    actual = evaluate_nn(load_example_dataset(tmp_path), torch.ones(51, 2), 10, 256)
    assert actual == pytest.approx(10 / 49, abs=0.02)


@pytest.mark.parametrize(
    ("run", "keys"),
    [("run_dir", ["val", "test"]), ("shop_run", ["val", "val-any", "test", "test-any"])],
)
def test_script_prints_metrics_that_training_stored(request, run, keys, capsys):
    run_directory = request.getfixturevalue(run)
    capsys.readouterr()
    call_script(evaluation, run_directory, "-k", "10,20")
    for line, key in zip(capsys.readouterr().out.splitlines(), keys, strict=True):
        assert line.startswith(key[:3])
        assert "query history" in line
        assert ("any item" in line) == ("any" in key)
        assert "recall@20" in line
        for name in ("hit@10", "ndcg@10", "recall@10", "mrr"):
            assert f"{name} {load_metrics(run_directory)[key][name]:.4f} " in line


def test_script_scores_embeddings_by_latest_item(tmp_path, capsys):
    preprocess_log(tmp_path, TINY_LOG, *TINY_FLAGS)
    np.save(tmp_path / "v.npy", [[1, 0], [2, 0], [0.1, 1], [0, -1]])
    call_script(evaluation, tmp_path / "data.pkl", tmp_path / "v.npy", "-k", 1)
    expected = "test, query latest (dot product), items new to the user, 2 users: hit@1 0.5000"
    assert expected in capsys.readouterr().out


def test_script_prints_share_of_non_candidate_targets(tmp_path, capsys):
    preprocess_log(tmp_path, TINY_LOG.removesuffix("d,3,1\n"), *TINY_FLAGS)
    np.save(tmp_path / "v.npy", np.ones((4, 2)))
    call_script(evaluation, tmp_path / "data.pkl", tmp_path / "v.npy")
    assert "50.00% of the targets are items with no known event" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("embeddings", "cause"),
    [
        (np.ones((3, 2)), "each of 4 items"),
        (np.full((4, 2), np.nan), "row 0 is not finite"),
        (np.full((4, 2), "text"), "array of numbers"),
    ],
)
def test_script_rejects_invalid_embeddings(tmp_path, embeddings, cause):
    preprocess_log(tmp_path, TINY_LOG, *TINY_FLAGS)
    np.save(tmp_path / "v.npy", embeddings)
    assert cause in get_error_message(evaluation, tmp_path / "data.pkl", tmp_path / "v.npy")
