"""Run whole training processes, and cache their results in the dataset's `results` directory.

An interrupted benchmark resumes from the cache. Delete that directory after changing the code.
"""

import tempfile
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd

from baselines import evaluate_best_baseline
from benchmarks.harness import format_flags, time_script
from evaluation import evaluate, get_metrics_key
from model import load_embedding_scorer
from pinsage.data.dataset import load_dataset
from pinsage.ranking.counts import Counts
from pinsage.ranking.evaluation_sets import build_evaluation_sets
from pinsage.ranking.run import load_run
from pinsage.system.storage import load_json, save_json
from pinsage.training.config import DatasetStatistics, resolve_config


def evaluate_validation_ablations(run_directory: Path) -> dict[str, Any]:
    """Score the network alone, the counts alone and the best baseline on validation.

    Training reports these only on the test set.
    """
    run = load_run(run_directory)
    log = run.log
    config = run.config
    if log.question.split_timestamps:  # the network has been refitted on the validation events
        return {}
    network = load_embedding_scorer(run_directory, run)
    run = run.with_cutoff("val")
    counts = Counts.of(log.train, log.num_items, log.question)
    metrics: dict[str, Any] = {}
    for mode, evaluation_set in build_evaluation_sets(log, "val").items():
        key = get_metrics_key("val", mode)
        for ablation in ("network", "counts") if run.blend else ("network",):
            scorer = run.build_scorer(network, mode, ablation)
            metrics[f"{key}-{ablation}"] = evaluate(scorer, evaluation_set, config.k)
        name, baseline_metrics = evaluate_best_baseline(
            log, lambda split: counts, evaluation_set, config.query, config.k
        )
        metrics[f"{key}-baseline"] = {"name": name} | baseline_metrics
    return metrics


def get_result(
    dataset_directory: Path, statistics: DatasetStatistics, flags: dict[str, Any]
) -> dict[str, Any]:
    """Return the metrics, settings, time and peak memory of one `model.py` process.

    The result is cached until the dataset is preprocessed again.
    """
    settings = asdict(resolve_config(flags, statistics))
    modification_time = (dataset_directory / "data.pkl").stat().st_mtime_ns
    cache_key = sha256(repr((modification_time, settings)).encode()).hexdigest()[:16]
    cache_path = dataset_directory / "results" / f"{cache_key}.json"
    if not cache_path.exists():
        with tempfile.TemporaryDirectory() as run_directory:
            arguments = [dataset_directory, "--run-dir", run_directory, *format_flags(flags)]
            cost = time_script("model.py", *arguments)
            metrics = load_json(Path(run_directory) / "metrics.json")
            metrics |= evaluate_validation_ablations(Path(run_directory))
        del metrics["epochs"]
        save_json(cache_path, metrics | cost | {"settings": settings})
    return load_json(cache_path)


def collect_results(dataset_directory: Path, flags: dict[str, Any], num_seeds: int) -> pd.DataFrame:
    """Return a row for each seed from the one in `flags`, with columns like "test-network.hit@10"."""
    statistics = DatasetStatistics.from_log(load_dataset(dataset_directory).log)
    first_seed = flags.get("seed", 0)
    seeds = range(first_seed, first_seed + num_seeds)
    results = [get_result(dataset_directory, statistics, flags | {"seed": seed}) for seed in seeds]
    return pd.json_normalize(results)
