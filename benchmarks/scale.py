"""Time, peak memory and quality on generated logs of several sizes, with default settings.

    python -m benchmarks.scale [--items 100000 1000000] [--device cuda:0] [--jobs train]

A million items, with 30 million events, need about 8 GB of memory and as much temporary disk space.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from baselines import fit_baselines
from benchmarks.generate import GROUP_SIZE, generate_interactions
from benchmarks.harness import (
    create_step_runner,
    create_untrained_trainer,
    print_table,
    time_calls,
    time_script,
)
from evaluation import evaluate
from pinsage.data.dataset import load_dataset
from pinsage.data.histories import Log
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.hardware import find_device
from pinsage.system.storage import load_json
from recommender import Recommender

EVENTS_PER_ITEM = 30
MIN_ITEM_COUNT = 2 * GROUP_SIZE
ITEM_KNN_NAMES = ("item-kNN", "item-kNN with a decay")
OPTIONAL_JOBS = ("embed", "index", "recommend", "step")
QUERY_ITEM_COUNT = 200
TIMED_STEP_COUNT = 50


def time_scripts(
    log_path: Path, dataset_directory: Path, run_directory: Path, args: argparse.Namespace
) -> dict[str, float]:
    """Run the script of each job, and print and return its wall time and peak memory."""
    column_flags = ["--user", "user", "--item", "item", "--time", "time"]
    device_flags = ["--device", args.device]
    commands: dict[str, list[Any]] = {
        "preprocess": ["process_interactions.py", log_path, dataset_directory, *column_flags],
        "train": ["model.py", dataset_directory, "--run-dir", run_directory, *device_flags],
        "embed": ["inference.py", run_directory, dataset_directory / "vectors.npy", *device_flags],
        "index": ["approximate.py", run_directory],
        "recommend": ["recommend.py", run_directory, "--user", 1, *device_flags],
    }
    measurements: dict[str, float] = {}
    for job, command in commands.items():
        if job in ("preprocess", "train", *args.jobs):
            cost = time_script(*command)
            print(f"{job}: {cost['seconds']:.1f} s, {cost['peak GB']:.2f} GB", flush=True)
            measurements |= {f"{job}, {unit}": value for unit, value in cost.items()}
    return measurements


def compute_item_knn_ndcg(log: Log, device: torch.device) -> float:
    """Return the test NDCG@10 of the better item-kNN baseline, each tuned on validation."""
    evaluation_set = EvaluationSet.from_log(log, "test")
    baselines = fit_baselines(log, "test", "new", 10, names=ITEM_KNN_NAMES, device=device)
    return max(evaluate(scorer, evaluation_set, 10)["ndcg@10"] for _, _, scorer in baselines)


def compute_cluster_precision(recommender: Recommender) -> dict[str, float]:
    """Return the fraction of a random item's related items that are in its generated cluster.

    The same fraction of the ten most popular items is the baseline.
    """
    item_ids = recommender.item_ids
    query_ids = item_ids[np.random.default_rng(0).integers(len(item_ids), size=QUERY_ITEM_COUNT)]
    query_clusters = query_ids.astype(int).to_numpy()[:, None] // GROUP_SIZE
    related_ids = [recommender.similar_items(item_id)["item_id"] for item_id in query_ids]
    popular_ids = item_ids[np.argsort(-recommender.run.log.count_degrees())[:10]]
    return {
        f"same cluster, {name}": (np.array(ids).astype(int) // GROUP_SIZE == query_clusters).mean()
        for name, ids in (("related items", related_ids), ("popular items", popular_ids))
    }


def measure_quality(run_directory: Path, device: torch.device) -> dict[str, float]:
    """Return the run's training throughput and test metrics, and those of any index."""
    recommender = Recommender.load(run_directory)
    metrics = recommender.metrics
    pair_count = metrics["steps"] * recommender.run.config.batch_size
    measurements = {
        "steps": metrics["steps"],
        "pairs a second": pair_count / metrics["train_seconds"],
    }
    for metric in ("hit@10", "ndcg@10"):
        for key in ("test", "test-network", "test-counts", "test-baseline"):
            measurements[f"{key} {metric}"] = metrics[key][metric]
    item_knn_ndcg = compute_item_knn_ndcg(recommender.run.log, device)
    measurements["item-kNN ndcg@10"] = item_knn_ndcg
    measurements["test ndcg@10 over item-kNN"] = metrics["test"]["ndcg@10"] / item_knn_ndcg
    measurements |= compute_cluster_precision(recommender)
    if (run_directory / "index.json").exists():
        index_metrics = load_json(run_directory / "index.json")
        measurements["index recall@10"] = index_metrics["recall@10"]
        measurements["index speed over exact"] = index_metrics["speedup"]
    return measurements


def time_step(dataset_directory: Path, device_name: str) -> float:
    """Return the milliseconds of a small training step, which should not grow with the catalog."""
    dataset = load_dataset(dataset_directory)
    trainer = create_untrained_trainer(dataset, query="latest", batch_size=32, device=device_name)
    losses = map(float, trainer.run_steps(range(1000)))  # `float` waits for a GPU
    (seconds,) = time_calls(create_step_runner(losses, TIMED_STEP_COUNT))
    return 1000 * seconds / TIMED_STEP_COUNT


def measure_size(
    num_items: int, device: torch.device, args: argparse.Namespace
) -> dict[str, float]:
    """Generate a log of `num_items` items, and return all the measurements on it."""
    print(f"{num_items:,} items", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        log_path = Path(temporary_directory, "log.parquet")
        dataset_directory = Path(temporary_directory, "dataset")
        run_directory = Path(temporary_directory, "run")
        generate_interactions(EVENTS_PER_ITEM * num_items, num_items).to_parquet(log_path)
        measurements = time_scripts(log_path, dataset_directory, run_directory, args)
        measurements |= measure_quality(run_directory, device)
        if "step" in args.jobs:
            measurements["ms a step, latest query, batch 32"] = time_step(
                dataset_directory, args.device
            )
    return measurements


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--items", type=parse_positive_int, nargs="+", default=[100_000, 1_000_000], metavar="N")
    add("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    add(
        "--jobs",
        nargs="+",
        choices=("train", *OPTIONAL_JOBS),
        default=OPTIONAL_JOBS,
        help="what to measure; preprocessing and training are always included (default: all)",
    )
    args = parser.parse_args(argv)
    if min(args.items) < MIN_ITEM_COUNT:
        parser.error(f"--items must be at least {MIN_ITEM_COUNT}, got {min(args.items)}")
    device = find_device(args.device)
    title = f"Generated logs of {EVENTS_PER_ITEM} events an item, default settings, on {device}"
    table = pd.DataFrame()
    for num_items in sorted(set(args.items)):
        table[f"{num_items:,} items"] = pd.Series(measure_size(num_items, device, args))
        ratios = {}
        if len(table.columns) > 1:
            ratios["last over first"] = table.iloc[:, -1] / table.iloc[:, 0]
        print_table(title, table.assign(**ratios).reset_index(names=""))


if __name__ == "__main__":
    main()
