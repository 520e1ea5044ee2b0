import errno
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from helpers import (
    MINI_BATCH_CONFIG,
    ROOT,
    SECONDS_PER_DAY,
    SMALL_CONFIG,
    START_TIMESTAMP,
    call_script,
    generate_shop_log,
    get_error_message,
    have_same_weights,
    interrupt_after,
    load_metrics,
    preprocess_log,
)

import evaluation
import train as training
from benchmarks.harness import format_flags
from pinsage.system.console import InputError
from pinsage.system.storage import load_tensors
from recommender import Recommender
from train import train


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_live_run_is_locked_and_stopped_run_resumes_to_equal_weights(
    dataset_dir, tmp_path, stop_signal
):
    settings = SMALL_CONFIG | {
        "num_epochs": 5,
        "batches_per_epoch": 20,
        "resample_every": 25,
        "query_dropout": 0.2,
    }
    arguments = (dataset_dir, "--run-dir", tmp_path / "stopped")
    command = [sys.executable, ROOT / "model.py", *arguments, *format_flags(settings)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith(b"epoch 2/"))
        process.send_signal(signal.SIGSTOP)
        try:
            assert "in use by another" in get_error_message(training, *arguments)
            assert "in use by another" in get_error_message(training, *arguments, "--resume")
        finally:
            process.send_signal(stop_signal)
            process.send_signal(signal.SIGCONT)
    assert process.returncode != 0
    assert "--resume" in get_error_message(evaluation, tmp_path / "stopped")
    assert "add --resume" in get_error_message(training, *arguments)
    assert "started with --lr" in get_error_message(training, *arguments, "--resume", "--lr", 1)
    call_script(training, *arguments, "--resume")
    assert have_same_weights(
        tmp_path / "stopped", train(dataset_dir, tmp_path / "unbroken", **settings)
    )


def test_full_disk_loses_one_epoch(dataset_dir, tmp_path, monkeypatch):
    def save_partly(value, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space.*checkpoint.pt"):
        train(
            dataset_dir,
            tmp_path / "a",
            **MINI_BATCH_CONFIG,
            on_epoch_end=lambda _: monkeypatch.setattr(torch, "save", save_partly),
        )
    monkeypatch.undo()
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == [
        "checkpoint.pt",
        "config.json",
    ]
    resumed = train(dataset_dir, tmp_path / "a", resume=True)
    assert have_same_weights(resumed, train(dataset_dir, tmp_path / "b", **MINI_BATCH_CONFIG))


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(dataset_dir, tmp_path, monkeypatch):
    run_steps = training.Trainer.run_steps

    def run_steps_with_nan(trainer, steps, planned_epochs):
        if steps.start:
            trainer.model.proj.ids.weight.data[1:] = torch.nan
        return run_steps(trainer, steps, planned_epochs)

    monkeypatch.setattr(training.Trainer, "run_steps", run_steps_with_nan)
    with pytest.raises(InputError, match="NaN or infinite in epoch 2"):
        train(dataset_dir, tmp_path, **SMALL_CONFIG)
    weights = load_tensors(tmp_path / "checkpoint.pt")["weights"]
    assert all(value.isfinite().all() for name, value in weights.items() if "edges" not in name)


@pytest.mark.parametrize("num_checkpoints", [1, 2, 3])  # model selection saves two
def test_train_on_all_resumes_in_either_stage(shop, tmp_path, num_checkpoints):
    settings = SMALL_CONFIG | {"train_on_all": True, "lr": 0.003}
    unbroken = train(shop, tmp_path / "a", **settings)
    with interrupt_after(num_checkpoints):
        train(shop, tmp_path / "b", **settings)
    resumed = train(shop, tmp_path / "b", resume=True)
    assert have_same_weights(unbroken, resumed)
    assert load_metrics(resumed)["blend"] == load_metrics(unbroken)["blend"]
    assert (
        Recommender.load(resumed).recommend_all().equals(Recommender.load(unbroken).recommend_all())
    )


def test_refit_before_a_dated_test_resumes_to_equal_metrics(tmp_path):
    preprocess_log(
        tmp_path,
        generate_shop_log(),
        "--time",
        "time",
        "--test-from",
        START_TIMESTAMP + 80 * SECONDS_PER_DAY,
    )
    with interrupt_after(3):
        train(tmp_path, tmp_path / "resumed", **SMALL_CONFIG)
    resumed = train(tmp_path, tmp_path / "resumed", resume=True)
    unbroken = train(tmp_path, **SMALL_CONFIG)
    assert have_same_weights(unbroken, resumed)
    assert load_metrics(unbroken)["val"] == load_metrics(resumed)["val"]
    assert load_metrics(unbroken)["test"] == load_metrics(resumed)["test"]


def test_example_preset_resumes_to_equal_weights(dataset_dir, tmp_path):
    settings = SMALL_CONFIG | {"preset": "example", "k": (10, 20)}
    with interrupt_after(1):
        train(dataset_dir, tmp_path / "a", **settings)
    resumed = train(dataset_dir, tmp_path / "a", resume=True, k=(10, 20))
    assert have_same_weights(resumed, train(dataset_dir, tmp_path / "b", **settings))


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, []),
        ({"title": "another"}, ["--text", "title"]),
        ({"time": lambda log: log["time"] + 1}, ["--text", "title"]),
        ({}, ["--text", "title", "--split", "last-event"]),
    ],
    ids=["no features", "other features", "other events", "other split"],
)
def test_run_resumes_only_on_its_original_dataset(tmp_path, changes, flags):
    preprocess_log(tmp_path, generate_shop_log(30), "--time", "time", "--text", "title")
    with interrupt_after(1):
        train(tmp_path, **SMALL_CONFIG)
    preprocess_log(tmp_path, generate_shop_log(30).assign(**changes), "--time", "time", *flags)
    assert "cannot resume" in get_error_message(training, tmp_path, "--resume")
    preprocess_log(tmp_path, generate_shop_log(30), "--time", "time", "--text", "title")
    assert load_metrics(train(tmp_path, resume=True))["steps"] == 20


def test_run_with_another_runs_file_is_rejected(tmp_path):
    shifted_log = generate_shop_log(30).assign(
        user=lambda log: log.user + 1, item=lambda log: log.item + 1
    )
    runs = []
    for seed, log in enumerate([generate_shop_log(30), shifted_log]):
        preprocess_log(tmp_path / str(seed), log, "--time", "time")
        runs.append(train(tmp_path / str(seed), **SMALL_CONFIG, seed=seed))
    for foreign_file in runs[1].iterdir():
        mixed_run = shutil.copytree(runs[0], tmp_path / foreign_file.name)
        shutil.copy(foreign_file, mixed_run)
        assert "from another run" in get_error_message(evaluation, mixed_run)


def test_checkpoint_that_is_written_during_later_steps_holds_its_own_epoch(
    dataset_dir, tmp_path, monkeypatch
):
    second_epoch_ended = threading.Event()
    save = torch.save
    validate = training.validate

    def save_late(value, file):
        assert second_epoch_ended.wait(timeout=60)
        save(value, file)

    def interrupt_second_validation(job, trainer, evaluation_set):
        if job.checkpoint.epochs:
            second_epoch_ended.set()
            raise KeyboardInterrupt
        return validate(job, trainer, evaluation_set)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_late)
        patch.setattr(training, "validate", interrupt_second_validation)
        train(dataset_dir, tmp_path / "a", **SMALL_CONFIG)
    resumed = train(dataset_dir, tmp_path / "a", resume=True)
    assert have_same_weights(resumed, train(dataset_dir, tmp_path / "b", **SMALL_CONFIG))
