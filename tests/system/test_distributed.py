"""A real Dask cluster on the loopback interface, and two `torchrun` ranks."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client
from helpers import (
    MINI_BATCH_CONFIG,
    ROOT,
    SMALL_CONFIG,
    call_script,
    get_error_message,
    load_metrics,
    read_dataset_bytes,
    run_python,
)
from worker_plugins import KillWorkerPlugin

import inference
import process_interactions
import recommend
from benchmarks.generate import generate_interactions
from benchmarks.harness import format_flags
from pinsage.system.storage import load_tensors

# Runs train.py, and saves what this rank did beside the run directory.
RANK_SOURCE = """
import os, warnings, torch, train

fit_model = train.fit_model
train_step = train.Trainer.train_step
batches = []

def record_step(trainer, batch, lr):
    batches.append(repr(batch))
    return train_step(trainer, batch, lr)

def record_fit(job, dataset):
    trained = fit_model(job, dataset)
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    record = {
        "weights": trained.run.weights,
        "first_batch": batches[0],
        "event_count": int(dataset.log.count_degrees().sum()),
        "timeout_seconds": backend.options._timeout.total_seconds(),
    }
    torch.save(record, job.run_directory.parent / f"rank{os.environ['RANK']}.pt")
    return trained

train.fit_model = record_fit
train.Trainer.train_step = record_step
train.MIN_SPARSE_ITEMS = 100
warnings.simplefilter("error")
train.main()
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of a scheduler with two worker processes, which are restarted if they die."""
    scheduler_path = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    options = ["--scheduler-file", scheduler_path, "--host", "127.0.0.1"]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    import_path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "system")])
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *options],
            env=os.environ | {"PYTHONPATH": import_path},
            stderr=subprocess.DEVNULL,
        )
        for command in (["scheduler", "--port", "0"], ["worker", "--nworkers=2", "--nthreads=1"])
    ]
    try:
        with Client(scheduler_file=str(scheduler_path), set_as_default=False) as client:
            yield client
    finally:
        for process in reversed(processes):
            process.send_signal(signal.SIGTERM)
            process.wait()


@contextmanager
def kill_one_worker(client, directory):
    """Yield the flags that select the cluster, and check that a worker was killed in the block."""
    marker_path = directory / "killed"
    client.wait_for_workers(2, timeout=60)
    client.register_plugin(KillWorkerPlugin(marker_path))
    yield ["--scheduler", client.scheduler.address]
    assert marker_path.exists()


def test_preprocessing_on_cluster_survives_worker_loss(client, tmp_path):
    events = generate_interactions(3000, 100)
    events = events.assign(time=events["time"] // 50, w=2, name=events["user"] % 3)
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    for index in range(6):
        events[index::6].to_csv(log_directory / f"{index}.csv", index=False)
    flags = ["--user=user", "--item=item", "--time=time", "--weight=w", "--category=name"]
    call_script(process_interactions, log_directory, tmp_path / "local", *flags)
    with kill_one_worker(client, tmp_path) as cluster_flags:
        call_script(
            process_interactions, log_directory, tmp_path / "remote", *flags, *cluster_flags
        )
    assert read_dataset_bytes(tmp_path / "remote") == read_dataset_bytes(tmp_path / "local")

    (log_directory / "6.csv").write_text("user,item,time,w,name\n1,1,1,heavy,1\n")
    arguments = [log_directory, tmp_path / "invalid", *flags, *cluster_flags]
    assert "6.csv, row 2, column 'w'" in get_error_message(process_interactions, *arguments)


def test_embedding_on_cluster_survives_worker_loss(client, run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_SIZE", 7)
    with kill_one_worker(client, tmp_path) as cluster_flags:
        call_script(inference, run_dir, tmp_path / "embeddings.npy", *cluster_flags)
    expected = np.load(run_dir / "item_embeddings.npy")
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), expected, atol=1e-6)


def test_recommending_on_cluster_survives_worker_loss(
    client, run_dir, recommender, tmp_path, monkeypatch
):
    monkeypatch.setattr(recommend, "USERS_PER_PART", 30)
    new_events = pd.DataFrame({"user_id": [1, "new"], "item_id": 77})
    new_events.to_csv(tmp_path / "events.csv")
    candidates = pd.DataFrame({"item_id": range(1, 100)})
    candidates.to_csv(tmp_path / "candidates.csv")
    flags = ["--new-events", tmp_path / "events.csv", "--only", tmp_path / "candidates.csv"]
    flags += ["--all-users", "--explain", "--titles", "--output", tmp_path / "lists.parquet"]
    with kill_one_worker(client, tmp_path) as cluster_flags:
        call_script(recommend, run_dir, *flags, *cluster_flags)
    expected = recommender.with_events(new_events).recommend_all(only=candidates, explain=True)
    actual = pd.read_parquet(tmp_path / "lists.parquet")
    pd.testing.assert_frame_equal(actual, recommender.titled(expected), atol=1e-4)


def test_script_starts_local_cluster(run_dir, recommender, tmp_path):
    path = tmp_path / "lists.parquet"
    run_python("recommend.py", run_dir, "--all-users", "--output", path, "--scheduler", "local")
    pd.testing.assert_frame_equal(pd.read_parquet(path), recommender.recommend_all(), atol=1e-4)


@pytest.mark.parametrize(
    ("fixture_name", "config", "fit_count"),
    [("dataset_dir", SMALL_CONFIG | {"train_on_all": True}, 2), ("shop", MINI_BATCH_CONFIG, 1)],
    ids=["dense gradients, with a refit", "sparse gradients, sessions"],
)
def test_two_ranks_sample_different_batches_and_keep_equal_weights(
    request, tmp_path, fixture_name, config, fit_count
):
    (tmp_path / "rank.py").write_text(RANK_SOURCE)
    run_directory = tmp_path / "run"
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", 2, tmp_path / "rank.py", request.getfixturevalue(fixture_name)]
    command += ["--run-dir", run_directory, *format_flags(config)]
    output = run_python(*command, env=os.environ | {"PYTHONPATH": str(ROOT)})

    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert first["first_batch"] != second["first_batch"]
    assert second["timeout_seconds"] >= timedelta(hours=12).total_seconds()
    assert output.count("wrote") == 1
    assert output.count("epoch 1/2") == fit_count
    data = load_tensors(run_directory / "data.pt")
    trained_on_all = second["event_count"] == len(data["events"]["items"])
    assert trained_on_all == config.get("train_on_all", False)
    assert data["blend"]
    assert load_metrics(run_directory)["epochs"][0]["steps"] == config["batches_per_epoch"]
