"""Errors and log messages of real Dask clusters on the loopback interface."""

import logging
import operator
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from distributed import LocalCluster
from helpers import ROOT

from pinsage.system.cluster import connect_to_cluster
from pinsage.system.console import InputError, logger

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": None}


@pytest.fixture
def in_process_address():
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK_OPTIONS) as cluster:
        yield cluster.scheduler_address


@contextmanager
def start_cluster(worker_directory):
    """Yield the address of a cluster whose worker process imports from `worker_directory`."""
    with LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as cluster:
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = os.environ | {"PYTHONPATH": str(worker_directory)}
        with subprocess.Popen(command, cwd=worker_directory, env=environment) as worker:
            try:
                yield cluster.scheduler_address
            finally:
                worker.kill()


def get_records(caplog):
    return [(level, text) for name, level, text in caplog.record_tuples if name == "pinsage"]


def test_task_error_is_reported_in_one_line(in_process_address):
    with (
        pytest.raises(InputError, match=r"failed \(ZeroDivisionError"),
        connect_to_cluster(in_process_address) as client,
    ):
        client.submit(operator.truediv, 1, 0).result()


def test_worker_log_messages_reach_each_client_once(caplog):
    with start_cluster(ROOT) as address:
        for level in (logging.INFO, logging.WARNING):
            with connect_to_cluster(address) as client:
                client.submit(logger.log, level, "skipped 5% of rows").result()
    assert get_records(caplog) == [
        (logging.INFO, "skipped 5% of rows"),
        (logging.WARNING, "skipped 5% of rows"),
    ]


def test_in_process_worker_logs_once(in_process_address, caplog):
    with connect_to_cluster(in_process_address) as client:
        client.submit(logger.warning, "skipped a row").result()
    assert get_records(caplog) == [(logging.WARNING, "skipped a row")]


def test_package_missing_on_worker_is_named(tmp_path):
    (tmp_path / "pinsage.py").write_text("raise ModuleNotFoundError(\"No module named 'pinsage'\")")
    with (
        start_cluster(tmp_path) as address,
        pytest.raises(InputError, match="lacks a package.*pinsage"),
        connect_to_cluster(address),
    ):
        pass


def test_local_workers_have_no_memory_limit(monkeypatch):
    monkeypatch.setattr("distributed.deploy.local.nprocesses_nthreads", lambda *_: (2, 1))
    monkeypatch.setattr("distributed.deploy.local.CPU_COUNT", 2)
    with connect_to_cluster("local") as client:
        workers = client.scheduler_info()["workers"].values()
    assert [worker["memory_limit"] for worker in workers] == [0, 0]
