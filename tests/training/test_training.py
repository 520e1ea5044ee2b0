import multiprocessing

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    MINI_BATCH_CONFIG,
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    call_script,
    generate_shop_log,
    get_error_message,
    have_same_weights,
    load_metrics,
    preprocess_log,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import script_validation

import baselines
import evaluation
import train as training
from benchmarks.harness import create_untrained_trainer
from pinsage.data.dataset import load_dataset
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.system.storage import load_json, load_tensors
from pinsage.training.checkpoint import Checkpoint
from recommender import Recommender
from train import train

PRESET_SETTINGS = [
    {},
    {"query": "latest"},
    {"preset": "paper"},
    {"preset": "best", "history_length": 8},
    {"preset": "example", "lr": 0.02},
]


def add_late_pair(day):
    """Return the shop's log, in which only sessions on `day` show that two new items go together."""
    log = generate_shop_log()
    rows = [
        (user, item, START_TIMESTAMP + day * SECONDS_PER_DAY, 1, "")
        for user in range(30)
        for item in (1000, 1001)
    ]
    return pd.concat([log, pd.DataFrame(rows, columns=log.columns)])


def are_neighbors(run_directory, first, second):
    model = Recommender.load(run_directory)
    neighbors, visits = (column[model.find_item(first)] for column in model.run.neighborhoods)
    return model.find_item(second) in neighbors[visits > 0]


def test_run_directory_holds_metrics_config_and_weights(run_dir):
    result = load_metrics(run_dir)
    assert result["steps"] == 200
    assert result["train_seconds"] > 0
    assert {"hit@10", "ndcg@10", "mrr"} <= set(result["test"])
    assert load_json(run_dir / "config.json")["num_layers"] == 2
    assert np.load(run_dir / "item_embeddings.npy").shape == (200, 32)
    assert "sage.convs.1.Q.weight" in torch.load(run_dir / "weights.pt", weights_only=True)


@pytest.mark.parametrize(
    ("fixture", "settings"),
    [
        (fixture, settings)
        for fixture in ("dataset_dir", "shop", "baskets")
        for settings in PRESET_SETTINGS
    ]
    + [("dataset_dir", {"loss": "softmax"})],
    ids=str,
)
def test_model_learns_the_synthetic_clusters(request, fixture, settings, tmp_path):
    directory = request.getfixturevalue(fixture)
    settings = SMALL_CONFIG | {"batches_per_epoch": 50} | settings
    run_directory = train(directory, tmp_path, **settings)
    log = load_dataset(directory).log
    popularity = evaluation.evaluate(
        evaluation.build_popularity_scorer(log), EvaluationSet.from_log(log, "test"), 10
    )
    assert load_metrics(run_directory)["test-network"]["hit@10"] > 2 * popularity["hit@10"]


def test_large_catalog_gets_sparse_updates(dataset, monkeypatch):
    monkeypatch.setattr(training, "MIN_SPARSE_ITEMS", 100)
    trainer = create_untrained_trainer(dataset, **MINI_BATCH_CONFIG, num_neighbors=1)
    initial_weight = trainer.model.proj.ids.weight.detach().clone()
    list(trainer.run_steps(range(1)))
    num_changed_rows = (trainer.model.proj.ids.weight != initial_weight).any(1).sum()
    assert 0 < num_changed_rows < 80  # a dense step's weight decay would change all 200


def test_seed_determines_the_weights(dataset_dir, tmp_path):
    first, repeated, other = (
        train(dataset_dir, tmp_path / name, **SMALL_CONFIG, seed=seed)
        for name, seed in zip("abc", [1, 1, 2], strict=True)
    )
    assert have_same_weights(first, repeated)
    assert not have_same_weights(first, other)


@pytest.mark.parametrize(
    ("method", "fixture", "settings", "num_workers"),
    [("fork", "dataset_dir", SMALL_CONFIG, 2), ("spawn", "shop", MINI_BATCH_CONFIG, 1)],
)
@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
def test_workers_change_no_weight(request, tmp_path, method, fixture, settings, num_workers):
    directory = request.getfixturevalue(fixture)
    settings = settings | {"resample_every": 4}
    initial_method = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        with_workers = train(directory, tmp_path / "a", **settings, num_workers=num_workers)
    finally:
        multiprocessing.set_start_method(initial_method, force=True)
    assert have_same_weights(with_workers, train(directory, tmp_path / "b", **settings))


def test_early_stopping_returns_to_the_best_epoch(dataset_dir, dataset, tmp_path, monkeypatch):
    script_validation(monkeypatch, [0.2, 0.5, 0.4, 0.3])
    saved_weights = []
    monkeypatch.setattr(
        Checkpoint,
        "save",
        lambda checkpoint: (checkpoint.path.touch(), saved_weights.append(checkpoint.weights)),
    )
    settings = SMALL_CONFIG | {"resample_every": 10}
    run_directory = train(dataset_dir, tmp_path, **settings | {"num_epochs": 9}, patience=2)
    assert len(saved_weights) == 4
    assert load_metrics(run_directory)["best_epoch"] == 2
    torch.testing.assert_close(load_tensors(run_directory / "weights.pt"), saved_weights[1])
    trainer = create_untrained_trainer(dataset, **settings)
    list(trainer.loader.iterate(range(10, 11)))  # the walks of epoch 2
    stored_neighborhoods = Recommender.load(run_directory).run.neighborhoods
    torch.testing.assert_close(
        list(stored_neighborhoods), list(trainer.collator.sampler.neighborhoods)
    )


def test_training_continues_while_validation_rises_steeply(dataset_dir, tmp_path, monkeypatch):
    script_validation(monkeypatch, [0.1, 0.2, 0.3, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4])
    settings = SMALL_CONFIG | {"num_epochs": 6, "max_epochs": 20, "batches_per_epoch": 2}
    assert (
        len(load_metrics(train(dataset_dir, tmp_path, **settings))["epochs"]) == 9
    )  # epochs 3 to 5 are steep


def test_run_prints_its_batch_mode_sources_and_selection_metric(dataset_dir, tmp_path, capsys):
    train(dataset_dir, tmp_path, **SMALL_CONFIG, k=(5, 20))
    output = capsys.readouterr().out
    assert "full-batch mode" in output
    assert "set by flags: num_random_walks 30" in output
    assert "validation ndcg@5" in output
    assert {"recall@5", "recall@20"} <= set(load_metrics(tmp_path)["test"])


def test_callback_gets_each_epoch_and_can_stop_training(dataset_dir, tmp_path):
    epochs = []

    def record_epoch(epoch):
        epochs.append(epoch)
        return epoch["epoch"] == 2

    train(dataset_dir, tmp_path, **SMALL_CONFIG | {"num_epochs": 5}, on_epoch_end=record_epoch)
    assert [epoch["epoch"] for epoch in epochs] == [1, 2]
    assert epochs == load_metrics(tmp_path)["epochs"]


def test_skip_test_leaves_the_test_for_evaluation(dataset_dir, tmp_path, capsys):
    train(dataset_dir, tmp_path, **SMALL_CONFIG, skip_test=True)
    assert not [key for key in load_metrics(tmp_path) if key.startswith(("test", "verdict"))]
    assert "test, query" not in capsys.readouterr().out
    call_script(evaluation, tmp_path)
    assert "test, query" in capsys.readouterr().out


def test_tensorboard_gets_each_epochs_metrics(dataset_dir, tmp_path):
    train(dataset_dir, tmp_path, **SMALL_CONFIG, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("validation/ndcg@10")
    expected = [epoch["val"]["ndcg@10"] for epoch in load_metrics(tmp_path)["epochs"]]
    assert [event.value for event in events] == pytest.approx(expected)


@pytest.mark.parametrize("blend", [True, False])
def test_train_on_all_reports_no_held_out_metric(dataset_dir, dataset, tmp_path, capsys, blend):
    train(dataset_dir, tmp_path, **SMALL_CONFIG, train_on_all=True, blend=blend)
    assert not {"val", "test"} & set(load_metrics(tmp_path))
    assert "hit@" not in capsys.readouterr().out
    assert Recommender.load(tmp_path).run.log.count_degrees().sum() == len(
        dataset.log.histories.items
    )
    assert "no held-out" in get_error_message(evaluation, tmp_path)


def test_train_on_all_fits_the_blend_on_validation_and_then_learns_all_events(tmp_path):
    preprocess_log(tmp_path, add_late_pair(day=200), "--time", "time")
    default_run = train(tmp_path, **SMALL_CONFIG)
    full_run = train(tmp_path, **SMALL_CONFIG, train_on_all=True)
    assert load_metrics(full_run)["blend"] == load_metrics(default_run)["blend"]
    assert not are_neighbors(default_run, 1000, 1001)
    assert are_neighbors(full_run, 1000, 1001)
    # The item-item statistics use all the events either way.
    assert Recommender.load(default_run).recommend(history=[1000])["item_id"][0] == "1001"


def test_refit_runs_as_many_epochs_as_validated_best(shop, tmp_path, monkeypatch):
    script_validation(monkeypatch, [0.2, 0.5, 0.4])
    train(shop, tmp_path, **SMALL_CONFIG | {"num_epochs": 3}, train_on_all=True)
    assert len(load_metrics(tmp_path)["epochs"]) == 2


def test_test_from_scores_a_model_that_has_learned_the_validation_period(tmp_path, capsys):
    preprocess_log(
        tmp_path,
        add_late_pair(day=70),
        "--time",
        "time",
        "--test-from",
        START_TIMESTAMP + 80 * SECONDS_PER_DAY,
    )
    run_directory = train(tmp_path, **SMALL_CONFIG)
    assert are_neighbors(run_directory, 1000, 1001)
    capsys.readouterr()
    call_script(evaluation, run_directory)
    output = capsys.readouterr().out
    assert f"ndcg@10 {load_metrics(run_directory)['test']['ndcg@10']:.4f}" in output
    assert "validation" not in output
    assert "validation events" in get_error_message(baselines, run_directory, "--split", "val")


def test_session_model_is_validated_with_its_popularity_prior(shop, tmp_path):
    model = Recommender.load(train(shop, tmp_path, **SMALL_CONFIG | {"num_epochs": 1}))
    scorer = model.run.with_cutoff("val").build_scorer(model.network, "new", "network")
    evaluation_set = EvaluationSet.from_log(model.run.log, "val")
    validation = load_metrics(tmp_path)["epochs"][0]["val"]
    assert validation == pytest.approx(evaluation.evaluate(scorer, evaluation_set, 10), abs=1e-4)
    assert validation != pytest.approx(
        evaluation.evaluate(model.network, evaluation_set, 10), abs=1e-3
    )


DEGENERATE_LOGS = {
    "pairs": [(user, item, 0) for user in range(60) for item in (user % 7, 7 + user % 5)],
    "repeats": [(user, user % 9, time) for user in range(60) for time in range(4)],
    "two items": [(user, (user + time) % 2, time) for user in range(60) for time in range(4)],
    "one item": [(user, 0, time) for user in range(60) for time in range(4)],
    "one user": [(0, item, item) for item in range(30)],
    "one basket": [(0, item, 0) for item in range(30)],
    "singles": [(user, user % 9, 0) for user in range(60)],
    "tiny": [(0, 0, 0), (0, 1, 1), (0, 2, 2), (0, 3, 3), (1, 1, 0)],
    "three items": [(user, (user + time) % 3, time) for user in range(60) for time in (0, 1, 2, 4)],
    "disjoint": [(user, user * 4 + time, time) for user in range(10) for time in range(4)],
}


@pytest.mark.parametrize("name", DEGENERATE_LOGS)
@pytest.mark.parametrize("split", ["last-event", "last-visit", "random"])
@pytest.mark.filterwarnings("error")
def test_degenerate_log_trains_or_is_rejected_in_one_line(tmp_path, name, split):
    frame = pd.DataFrame(DEGENERATE_LOGS[name], columns=["user", "item", "time"])
    histories = preprocess_log(tmp_path, frame, "--time", "time", "--split", split).log.train
    flags = (
        tmp_path,
        "--run-dir",
        tmp_path / "run",
        "--num-epochs",
        1,
        "--batches-per-epoch",
        2,
        "--hidden-dims",
        8,
    )
    if histories.lengths.max() < 2:
        assert "no pair to learn from" in get_error_message(training, *flags)
        return
    call_script(training, *flags)
    recommendations = Recommender.load(tmp_path / "run").recommend_all(1, include_seen=True)
    assert len(recommendations) == frame["user"].nunique()
    assert "NaN" not in (tmp_path / "run" / "metrics.json").read_text()


@pytest.mark.parametrize("train_on_all", [False, True])
def test_log_without_validation_trains_to_the_last_epoch(shop, tmp_path, monkeypatch, train_on_all):
    dataset = load_dataset(shop)
    dataset.log.num_val[:] = 0
    monkeypatch.setattr(training, "load_dataset", lambda _: dataset)
    result = load_metrics(train(shop, tmp_path, **SMALL_CONFIG, train_on_all=train_on_all))
    assert result["best_epoch"] == 2
    assert "val" not in result
    assert ("test" in result) != train_on_all
    assert len(Recommender.load(tmp_path).recommend(user=0, include_seen=True)) == 10


@pytest.mark.parametrize(
    "split_flags",
    [
        ["--split", "random"],
        ["--test-from", START_TIMESTAMP + 80 * SECONDS_PER_DAY],
        ["--split", "last-event"],
    ],
    ids=str,
)
def test_train_on_all_works_under_every_split(tmp_path, split_flags):
    log = preprocess_log(tmp_path, generate_shop_log(60), "--time", "time", *split_flags).log
    model = Recommender.load(train(tmp_path, **SMALL_CONFIG, train_on_all=True))
    categories = model.recommend(user=1)["item_id"].astype(int) // 20
    assert model.run.log.question == log.question
    assert model.run.log.count_degrees().sum() == len(log.histories.items)
    assert (categories == 1).sum() >= 4  # user 1 buys from category 1


def test_directories_may_be_strings(shop, tmp_path):
    assert train(str(shop / "data.pkl"), str(tmp_path), **SMALL_CONFIG) == tmp_path


def test_given_pairs_are_learned(dataset_dir, tmp_path):
    (tmp_path / "pairs.csv").write_text("query,item\n1,190\n60,5\n")
    model = Recommender.load(
        train(dataset_dir, tmp_path / "run", **SMALL_CONFIG, pairs_file=tmp_path / "pairs.csv")
    )
    assert [model.recommend(history=[query])["item_id"][0] for query in (1, 60)] == ["190", "5"]


@pytest.mark.parametrize("preset", ["default", "example"])
def test_given_pair_with_unknown_item_is_rejected(dataset_dir, tmp_path, preset):
    (tmp_path / "pairs.csv").write_text("query,item\n1,190\n60,x\n")
    message = get_error_message(
        training, dataset_dir, "--preset", preset, "--pairs-file", tmp_path / "pairs.csv"
    )
    assert "row 3, column 'item': 'x'" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--random-walk-restart-prob", 1], "must be at least 0 and below 1"),
        (["--lr", "nan"], "--lr must be"),
        (["--pooling", "sum"], "invalid choice"),
        (["--device", "cuda:99"], "use --device cpu"),
        (["--hidden-dims", 10**6], "GB of memory"),
        (["--resume"], "no unfinished run"),
    ],
)
def test_invalid_flag_is_rejected_and_leaves_no_directory(dataset_dir, tmp_path, flags, cause):
    assert cause in get_error_message(training, dataset_dir, "--run-dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_finished_run_is_never_overwritten(dataset_dir, run_dir):
    assert "never overwritten" in get_error_message(training, dataset_dir, "--run-dir", run_dir)


@pytest.mark.parametrize("directory_fixture", ["dataset_dir", "shop"])
def test_bfloat16_steps_have_the_losses_of_float32_steps(request, directory_fixture, monkeypatch):
    dataset = load_dataset(request.getfixturevalue(directory_fixture))
    monkeypatch.setattr(training, "has_bfloat16", lambda _: True)
    losses = {}
    for mixed_precision in (False, True):
        trainer = create_untrained_trainer(dataset, **SMALL_CONFIG, mixed_precision=mixed_precision)
        losses[mixed_precision] = [float(loss) for loss in trainer.run_steps(range(4))]
    assert losses[True] != losses[False]
    assert losses[True] == pytest.approx(losses[False], rel=0.05)
