"""Shared fixtures. Each pytest-xdist worker builds its own, so no test may rely on another's files."""

import os
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_CONFIG, call_script, generate_shop_log, preprocess_log
from hypothesis import HealthCheck, settings

import process_movielens1m
from benchmarks.generate import write_movielens
from pinsage.data.dataset import load_dataset
from pinsage.system.console import print_log_messages
from recommender import Recommender
from train import train

collect_ignore = ["system/pretend_cuda.py"]  # importing it patches torch

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
print_log_messages()


@pytest.fixture(scope="session")
def find_real_dataset():
    """A function that returns a real dataset's directory by name, or skips the test."""

    def find_dataset(name):
        directory = Path(os.environ.get("PINSAGE_DATA", ROOT.parent / "shared" / "data")) / name
        if not directory.exists():
            pytest.skip(f"{name} not found; set PINSAGE_DATA to the directory that holds it")
        return directory

    return find_dataset


@pytest.fixture(scope="session")
def movielens(tmp_path_factory):
    """Generated MovieLens files. Movie m is in cluster (m - 1) // 25, where a user mostly stays."""
    directory = tmp_path_factory.mktemp("movielens")
    write_movielens(directory, num_events=8000, num_items=200)
    return directory


@pytest.fixture(scope="session")
def dataset_dir(movielens, tmp_path_factory):
    """The dataset directory of `movielens`, with a leave-one-out split."""
    directory = tmp_path_factory.mktemp("dataset_dir")
    call_script(process_movielens1m, movielens, directory)
    return directory


@pytest.fixture(scope="session")
def dataset(dataset_dir):
    return load_dataset(dataset_dir)


@pytest.fixture(scope="session")
def run_dir(dataset_dir):
    """A finished run on `dataset_dir`."""
    return train(dataset_dir, **SMALL_CONFIG | {"batches_per_epoch": 100})


@pytest.fixture(scope="session")
def recommender(run_dir):
    return Recommender.load(run_dir)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A dataset directory with a last-visit split, repeats, weights and titles."""
    directory = tmp_path_factory.mktemp("shop")
    preprocess_log(
        directory, generate_shop_log(), "--time", "time", "--weight", "weight", "--text", "title"
    )
    return directory


@pytest.fixture(scope="session")
def shop_run(shop):
    """A finished run on `shop`."""
    return train(shop, **SMALL_CONFIG | {"batches_per_epoch": 30})


@pytest.fixture(scope="session")
def baskets(tmp_path_factory):
    """A dataset directory with a random split and titles."""
    directory = tmp_path_factory.mktemp("baskets")
    preprocess_log(directory, generate_shop_log(), "--split", "random", "--text", "title")
    return directory
