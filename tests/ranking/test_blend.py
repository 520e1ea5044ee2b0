"""The blend of a trained run, and the fit of its weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import torch
from helpers import (
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    generate_shop_log,
    load_metrics,
    preprocess_log,
)

from evaluation import evaluate
from pinsage.data.popularity import HALF_LIVES
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import COMPONENTS
from pinsage.ranking.counts import Counts
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.fitting import L2_PENALTY, MIN_USERS, fit_ensemble_weights, get_prior_weights
from pinsage.ranking.refinement import refine_for_ndcg
from recommender import Recommender
from train import train


def score_all_components(blend, histories):
    """Return each component's unweighted `(histories, items)` values."""
    items = torch.arange(blend.counts.num_items).repeat(len(histories), 1)
    return {name: value.numpy() for name, value in blend.score_components(histories, items).items()}


@pytest.mark.parametrize("run", ["run_dir", "shop_run"])
def test_score_is_weighted_sum_of_components(request, run):
    model = Recommender.load(request.getfixturevalue(run))
    histories = EvaluationSet.from_log(model.run.log, "test").histories
    names = list(get_prior_weights(model.run.log, include_seen=True))
    weights = dict(zip(names, np.linspace(-1, 2.1, len(names)).tolist(), strict=True))
    log = model.run.log
    blend = Blend(model.network, Counts.of(log.histories, log.num_items, log.question), weights)
    values = score_all_components(blend, histories)
    np.testing.assert_allclose(values["network"], model.network(histories), atol=1e-4)
    expected = sum(weights[name] * values[name] for name in names)
    np.testing.assert_allclose(blend(histories), expected, atol=1e-4)


@pytest.mark.parametrize("dataset_fixture", ["dataset_dir", "shop", "baskets"])
@pytest.mark.parametrize("query", ["latest", "history"])
def test_components_read_only_latest_item_under_query_latest(
    request, tmp_path, dataset_fixture, query
):
    dataset_directory = request.getfixturevalue(dataset_fixture)
    model = Recommender.load(train(dataset_directory, tmp_path, **SMALL_CONFIG, query=query))
    histories = EvaluationSet.from_log(model.run.log, "test").histories
    latest_events = histories.get_last_events(1)
    blend = model.run.build_scorer(model.network, "any")
    whole = score_all_components(blend, histories)
    latest = score_all_components(blend, latest_events)
    differing = {name for name in whole if not np.allclose(whole[name], latest[name], atol=1e-5)}
    if query == "history":
        assert differing > {"network"}
    else:
        assert not differing
    assert torch.allclose(blend(histories), blend(latest_events), atol=1e-5) == (query == "latest")


def generate_log(rule):
    """Return 600 users with 8 events among 300 items, in which all is noise but the rule."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(600):
        items = rng.choice(300, 8, replace=False)
        for index in range(1, 8):
            if rule == "transitions" and rng.random() < 0.6:
                items[index] = (items[index - 1] + 7) % 300
            if rule == "repeats" and rng.random() < 0.6:
                items[index] = items[0]
        if rule == "titles":  # the last three items share a title, and occur together nowhere else
            items[5:] = 300 + 3 * user + np.arange(3)
            rows += [(f"once {item}", item, START_TIMESTAMP) for item in items[6:]]
        rows += [
            (user, item, START_TIMESTAMP + index * SECONDS_PER_DAY)
            for index, item in enumerate(items)
        ]
    events = pd.DataFrame(rows, columns=["user", "item", "time"])
    return events.assign(title="w" + (events["item"] // 3).astype(str))


@pytest.mark.parametrize(
    ("rule", "tables"),
    [("transitions", ["forward"]), ("repeats", ["itself", "habit"]), ("titles", ["likeness"])],
)
def test_fit_weights_informative_component_and_ignores_noise(tmp_path, rule, tables):
    flags = ("--time", "time", "--text", "title", "--split", "last-event")
    preprocess_log(tmp_path, generate_log(rule), *flags)
    model = Recommender.load(train(tmp_path, **SMALL_CONFIG, lr=1e-9))  # the network is noise
    queries = EvaluationSet.from_log(model.run.log, "val", include_seen=rule == "repeats")
    candidate_mode = "any" if queries.include_seen else "new"
    blend = model.run.with_cutoff("val").build_scorer(model.network, candidate_mode)
    assert evaluate(blend, queries, 10)["hit@10"] > 0.5

    values = score_all_components(blend, queries.histories)
    weighted = {name: blend.weights[name] * value for name, value in values.items()}
    informative = [
        name for name in weighted if name in COMPONENTS and COMPONENTS[name].table in tables
    ]
    signal = sum(weighted[name] for name in informative)
    lift = signal[queries.get_target_pairs()].mean() - signal.mean()
    weighted["priors"] = sum(weighted[name] for name in HALF_LIVES)  # these can cancel each other
    # Under "titles" the targets are rare items, so there the popularity is informative too.
    noise = ["network"] if rule == "titles" else ["network", "likeness", "priors"]
    assert lift > 2
    assert max(weighted[name].std(1).mean() for name in noise) < lift / 8


def test_newton_fit_reaches_scipy_minimum():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 200, 10)).astype(np.float32)
    logits = np.tensordot([2.0, -1.0, 0.0], scores, 1) + rng.gumbel(size=(200, 10))
    targets = logits == logits.max(1, keepdims=True)
    candidate_mask = targets | (rng.random((200, 10)) < 0.8)
    scores *= candidate_mask
    prior = np.array([0.0, 5.0, 1.0])
    penalties = L2_PENALTY * (scores[:, candidate_mask] ** 2).mean(1) + 0.02

    def compute_loss(weights):
        logits = np.where(candidate_mask, np.tensordot(weights, scores, 1), -np.inf)
        cross_entropy = -scipy.special.log_softmax(logits, 1)[targets].sum()
        return cross_entropy + penalties @ (weights - prior) ** 2 / 2

    arguments = (scores, candidate_mask, targets.astype(np.float32), prior)
    actual = fit_ensemble_weights(*map(torch.from_numpy, arguments)).numpy()
    assert actual == pytest.approx(scipy.optimize.minimize(compute_loss, prior).x, abs=0.02)


def test_fit_prunes_redundant_and_noise_components():
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2, 5000, 10)).astype(np.float32)
    logits = 2 * signal + rng.gumbel(size=signal.shape)
    targets = (logits == logits.max(1, keepdims=True)).astype(np.float32)
    scores = np.stack([signal, signal + 0.01 * noise, noise])
    arguments = (scores, np.ones(signal.shape, bool), targets, np.zeros(3))
    actual = fit_ensemble_weights(*map(torch.from_numpy, arguments), prunable=[1, 2])
    assert actual[0] == pytest.approx(2, abs=0.1)
    assert actual[1:].tolist() == [0, 0]


def generate_candidates(seed):
    """Return `(2, 500, 30)` scores, of which only the first finds the targets, and both masks."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(2, 500, 30)).astype(np.float32)
    logits = 3 * scores[0] + rng.gumbel(size=(500, 30))
    targets = (logits == logits.max(1, keepdims=True)).astype(np.float32)
    return [torch.from_numpy(array) for array in (scores, np.ones((500, 30), bool), targets)]


@pytest.mark.parametrize("seed", range(3))
def test_refinement_removes_harmful_weight(seed):
    weights = refine_for_ndcg(*generate_candidates(seed), torch.tensor([1.0, 3.0]))
    assert weights[0] > 5 * weights[1].abs()


@pytest.mark.parametrize("seed", range(3))
def test_refinement_keeps_optimal_weights(seed):
    weights = refine_for_ndcg(*generate_candidates(seed), torch.tensor([3.0, 0.0]))
    assert weights.tolist() == [3, 0]


def test_log_with_few_users_keeps_prior_weights(tmp_path):
    dataset = preprocess_log(tmp_path, generate_shop_log(MIN_USERS - 1), "--time", "time")
    result = load_metrics(train(tmp_path, **SMALL_CONFIG))
    assert result["blend"]["new"] == get_prior_weights(dataset.log, include_seen=False)
    assert result["test"]["hit@10"] > 0.5


@pytest.mark.parametrize(
    "flags", [{"blend": False}, {"preset": "example"}, {"preset": "paper"}], ids=str
)
def test_run_without_blend_ranks_by_network_alone(shop, tmp_path, flags):
    model = Recommender.load(train(shop, tmp_path, **SMALL_CONFIG | flags))
    query = model.network.queries(model.run.log.histories[:1])[0].numpy()
    scores = np.load(tmp_path / "item_embeddings.npy") @ query + model.network.biases.numpy()
    actual = model.recommend(user=0, k=120, include_seen=True)["score"].tolist()
    assert actual == pytest.approx(np.sort(scores)[::-1], abs=1e-4)
    result = load_metrics(tmp_path)
    assert result["test"] == result["test-network"]
    assert not result["blend"]
    assert "test-counts" not in result


def test_ablation_metrics_depend_only_on_their_own_part(run_dir, recommender):
    run = recommender.run.with_cutoff("test")
    network = recommender.network
    queries = EvaluationSet.from_log(run.log, "test")
    stored = load_metrics(run_dir)
    assert evaluate(network, queries, 10) == pytest.approx(stored["test-network"], abs=1e-3)
    permuted = replace(
        network, item_embeddings=network.item_embeddings.flip(0), biases=network.biases.flip(0)
    )
    actual = evaluate(run.build_scorer(permuted, alone="counts"), queries, 10)
    assert actual == pytest.approx(stored["test-counts"], abs=1e-3)


def test_update_keeps_low_pass_factors(tmp_path):
    dataset = preprocess_log(tmp_path, generate_shop_log(MIN_USERS - 1), "--time", "time")
    model = Recommender.load(train(tmp_path, **SMALL_CONFIG))
    log = dataset.log
    counts = Counts.of(log.histories, log.num_items, log.question)
    blend = {"new": {"low-pass": 1.0}}
    model = replace(model, run=replace(model.run, counts=counts, blend=blend))
    events = pd.DataFrame(
        {"user_id": "new", "item_id": ["1", "50"], "time": START_TIMESTAMP + 101 * SECONDS_PER_DAY}
    )
    updated = model.with_events(events).run.counts
    assert updated.item_degrees.sum() == counts.item_degrees.sum() + 2
    assert np.array_equal(updated.table("low-pass"), counts.table("low-pass"))


@pytest.mark.parametrize("name", ["whole-history walks", "low-pass", "low-pass walks"])
def test_table_entries_add_up_to_component_value(dataset, name):
    log = dataset.log
    blend = Blend(None, Counts.of(log.train, log.num_items, log.question), {name: 1.0})
    component = COMPONENTS[name]
    events = blend.get_event_weights(component, log.train[:1], {})
    entries = blend.get_table_entries(component, events.items, np.full(len(events.items), 7))
    total = events.weights @ entries
    expected = np.sqrt(total) if component.transform else total
    assert float(blend(log.train[:1])[0, 7]) == pytest.approx(expected, abs=1e-4)
