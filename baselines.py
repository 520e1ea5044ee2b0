"""Compare baselines, and a run's model, with one evaluator on one split.

    python baselines.py RUN    with the run's model in the table
    python baselines.py OUT    on a dataset directory

Like PinSAGE, each baseline counts the events known at query time, and is tuned on validation.
"""

import functools
import importlib.util
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from evaluation import (
    KINDS,
    SPLITS,
    Cutoffs,
    Metrics,
    build_popularity_scorer,
    evaluate,
    evaluate_scorers,
    format_headline,
    get_cutoffs,
    get_metric_names,
    get_metrics_key,
    require_held_out,
)
from model import load_embedding_scorer
from pinsage.data.histories import Histories, Log
from pinsage.io.writers import write_table
from pinsage.ranking.baseline_scorers import (
    Baseline,
    Setting,
    build_baseline_scorer,
    list_baselines,
)
from pinsage.ranking.components import Component
from pinsage.ranking.counts import Counts
from pinsage.ranking.evaluation_sets import EvaluationSet, build_evaluation_sets
from pinsage.ranking.graph_filters import (
    build_interaction_matrix,
    compute_ease,
    compute_gram_matrix,
)
from pinsage.ranking.retrieval import select_top_items
from pinsage.ranking.run import load_run
from pinsage.ranking.scorers import Scorer
from pinsage.ranking.split_counts import CountsBefore, prepare_counts
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_cutoffs
from pinsage.system.hardware import find_device
from pinsage.training.run_directory import reject_run_file

# Limits on users × items. Beyond them, a sample of the users is ranked.
MAX_TUNING_SCORES = 100_000_000
MAX_TABLE_SCORES = 300_000_000
MIN_TUNING_USERS = 300
MAX_TUNING_USERS = 1000
MIN_TABLE_USERS = 2000
NUM_FINALISTS = 2  # the best baselines on validation, which are scored on the test
MAX_EASE_ITEMS = 10_000  # EASE inverts a dense (items, items) matrix
EASE_PENALTIES = (50.0, 500.0)
TOP_ITEM_FRACTION = 0.01

Device = torch.device | str


class NamedScorer(NamedTuple):
    name: str
    query: str  # what it reads of a history
    scorer: Scorer


def build_tuning_set(log: Log, include_seen: bool) -> EvaluationSet:
    user_count = int(
        np.clip(MAX_TUNING_SCORES // log.num_items, MIN_TUNING_USERS, MAX_TUNING_USERS)
    )
    return EvaluationSet.from_log(log, "val", include_seen).sample(user_count)


def compute_ndcgs(scorers: list[Scorer], evaluation_set: EvaluationSet, k: int) -> list[float]:
    results = evaluate_scorers(scorers, evaluation_set, k)
    return [metrics.get(f"ndcg@{k}", 0.0) for metrics in results]


def tune_baselines(
    baselines: list[Baseline], counts: Counts, tuning_set: EvaluationSet, k: int, device: Device
) -> list[tuple[Baseline, Setting]]:
    """Return each baseline with its best setting, in descending order of NDCG on `tuning_set`."""
    results = []
    for baseline in baselines:
        scorers: list[Scorer] = [
            build_baseline_scorer(setting, counts, device) for setting in baseline.settings
        ]
        ndcgs = compute_ndcgs(scorers, tuning_set, k)
        results.append((max(ndcgs), baseline, baseline.settings[np.argmax(ndcgs)]))
    results.sort(key=lambda result: -result[0])
    return [(baseline, setting) for _, baseline, setting in results]


def evaluate_best_baseline(
    log: Log,
    counts: CountsBefore,
    evaluation_set: EvaluationSet,
    query: str,
    k: Cutoffs,
    device: Device = "cpu",
) -> tuple[str, Metrics]:
    """Return the name and the metrics of the finalist with the higher NDCG on `evaluation_set`.

    Only baselines that read no more of a history than `query` compete.
    """
    first_cutoff = get_cutoffs(k)[0]
    baselines = list_baselines(log, evaluation_set.include_seen)
    if query != "history":
        baselines = [baseline for baseline in baselines if baseline.query != "history"]
    tuning_set = build_tuning_set(log, evaluation_set.include_seen)
    finalists = tune_baselines(baselines, counts("val"), tuning_set, first_cutoff, device)
    finalists = finalists[:NUM_FINALISTS]
    scorers = [build_baseline_scorer(setting, counts("test"), device) for _, setting in finalists]
    results = evaluate_scorers(scorers, evaluation_set, k)
    best_index = int(np.argmax([metrics[f"ndcg@{first_cutoff}"] for metrics in results]))
    return finalists[best_index][0].name, results[best_index]


def compare_with_baselines(
    log: Log,
    counts: CountsBefore,
    test_metrics: dict[str, Any],
    query: str,
    k: Cutoffs,
    device: Device = "cpu",
) -> dict[str, Any]:
    """Return the best baseline's test metrics, and a "verdict" that compares the model's with them."""
    ndcg = f"ndcg@{get_cutoffs(k)[0]}"
    results: dict[str, Any] = {}
    comparisons = []
    for candidate_mode, evaluation_set in build_evaluation_sets(log, "test").items():
        key = get_metrics_key("test", candidate_mode)
        model_metrics = test_metrics[key]
        name, baseline_metrics = evaluate_best_baseline(
            log, counts, evaluation_set, query, k, device
        )
        results[f"{key}-baseline"] = {"name": name} | baseline_metrics
        sign = np.sign(model_metrics[ndcg] - baseline_metrics[ndcg])
        outcome = {1: "beats", 0: "ties with", -1: "loses to"}[sign]
        comparisons.append(
            f"on {KINDS[candidate_mode]}, PinSAGE ({format_headline(model_metrics, k)}) {outcome} "
            f"the best baseline, {name} ({format_headline(baseline_metrics, k)})"
        )
    if comparisons:
        results["verdict"] = "test: " + "; ".join(comparisons)
    return results


class BaselineFitter:
    """Fits the baselines of one log. The two candidate modes share what has been computed."""

    def __init__(self, log: Log, device: Device = "cpu") -> None:
        self.log = log
        self.device = device
        self.get_counts = prepare_counts(log, self._build_counts)
        self.get_ease = functools.cache(self._fit_ease)
        self.get_als = functools.cache(self._fit_als)

    def fit(
        self, split: str, candidate_mode: str, k: int, names: Collection[str] | None = None
    ) -> list[NamedScorer]:
        """Return the tuned baselines for "val" or "test": all that apply, or those in `names`."""

        def is_requested(name: str) -> bool:
            return names is None or name in names

        include_seen = candidate_mode == "any"
        tuning_set = build_tuning_set(self.log, include_seen)
        fitted = []
        if is_requested("popularity"):
            scorer = build_popularity_scorer(self.log, self.device)
            fitted.append(NamedScorer("popularity", "none", scorer))
        baselines = list_baselines(self.log, include_seen)
        baselines = [baseline for baseline in baselines if is_requested(baseline.name)]
        tuned = tune_baselines(baselines, self.get_counts("val"), tuning_set, k, self.device)
        for baseline, setting in reversed(tuned):
            scorer = build_baseline_scorer(setting, self.get_counts(split), self.device)
            fitted.append(NamedScorer(baseline.name, baseline.query, scorer))
        if is_requested("EASE") and self.log.num_items <= MAX_EASE_ITEMS:
            scorers = [self.get_ease("val", penalty) for penalty in EASE_PENALTIES]
            penalty = EASE_PENALTIES[np.argmax(compute_ndcgs(scorers, tuning_set, k))]
            fitted.append(NamedScorer("EASE", "history", self.get_ease(split, penalty)))
        if is_requested("ALS (implicit)") and importlib.util.find_spec("implicit"):
            fitted.append(NamedScorer("ALS (implicit)", "history", self.get_als(split)))
        return fitted

    def _build_counts(self, histories: Histories) -> Counts:
        return Counts.of(histories, self.log.num_items, self.log.question, device=self.device)

    def _fit_ease(self, split: str, l2_penalty: float) -> Scorer:
        interactions = build_interaction_matrix(self.log.get_history(split), self.log.num_items)
        table = compute_ease(compute_gram_matrix(interactions.sign(), self.device), l2_penalty)
        counts = replace(self.get_counts(split), tables={"ease": table})
        return build_baseline_scorer(Component("ease", distinct=True), counts, self.device)

    def _fit_als(self, split: str) -> Scorer:
        """Fit implicit's ALS on the CPU. A user's factors are solved from the query's history."""
        from implicit.cpu.als import AlternatingLeastSquares
        from threadpoolctl import threadpool_limits

        num_items = self.log.num_items
        interactions = build_interaction_matrix(self.log.get_history(split), num_items)
        # implicit starts its own threads.
        with threadpool_limits(1, "blas"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = AlternatingLeastSquares(factors=64, random_state=0)
            model.fit(interactions, show_progress=False)
        item_factors = torch.from_numpy(model.item_factors).to(self.device)

        def score_histories(histories: Histories) -> torch.Tensor:
            user_items = build_interaction_matrix(histories, num_items)
            with threadpool_limits(1, "blas"):
                user_factors = model.recalculate_user(np.arange(len(histories)), user_items)
            return torch.from_numpy(user_factors).to(self.device) @ item_factors.T

        return score_histories


def fit_baselines(
    log: Log,
    split: str,
    candidate_mode: str,
    k: int,
    names: Collection[str] | None = None,
    device: Device = "cpu",
) -> list[NamedScorer]:
    """Return the result of `BaselineFitter.fit`."""
    return BaselineFitter(log, device).fit(split, candidate_mode, k, names)


def measure_exposure(items: np.ndarray, item_degrees: np.ndarray) -> Metrics:
    """Describe how the recommended `items`, one for each slot, spread over the catalog.

    Args:
        item_degrees: `(items,)` numbers of known events.
    """
    top_count = max(1, round(TOP_ITEM_FRACTION * len(item_degrees)))
    top_items = np.argsort(-item_degrees, kind="stable")[:top_count]
    slot_count = max(1, len(items))
    return {
        "coverage": len(np.unique(items)) / len(item_degrees),
        "mean popularity": float(item_degrees[items].sum() / slot_count),
        "top 1% share": float(np.isin(items, top_items).sum() / slot_count),
    }


def build_table_row(
    scorer: Scorer, evaluation_set: EvaluationSet, item_degrees: np.ndarray, k: Cutoffs
) -> Metrics:
    """Return the metrics, half the width of hit@K's 95% interval, and the top K's exposure."""
    first_cutoff = get_cutoffs(k)[0]
    hit = f"hit@{first_cutoff}"
    metrics = evaluate(scorer, evaluation_set, k)
    row = {hit: metrics[hit], "± 95%": metrics[f"{hit} interval"]}
    row |= {name: metrics[name] for name in get_metric_names(metrics)}
    scores, items = select_top_items(
        scorer,
        evaluation_set.histories,
        evaluation_set.num_items,
        first_cutoff,
        evaluation_set.include_seen,
        evaluation_set.allowed,
    )
    return row | measure_exposure(items[scores.isfinite()].numpy(), item_degrees)


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a run directory or a dataset directory")
    add(
        "-k",
        type=parse_cutoffs,
        help="one cutoff, or several: 10,20,50 (default: the run's, or 10)",
    )
    add("--split", choices=SPLITS, default="test", help="choose settings on val (default: test)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add(
        "--output", type=Path, metavar="FILE", help="also write the table as .csv, .tsv or .parquet"
    )
    args = parser.parse_args(argv)
    device = find_device(args.device)
    if args.output:
        reject_run_file(args.output, "--output")

    run = None
    if args.source.name == "data.pkl" or (args.source / "data.pkl").exists():
        from pinsage.data.dataset import load_dataset  # only this case needs DGL

        log = load_dataset(args.source).log
        cutoffs = get_cutoffs(args.k or 10)
    else:
        run = load_run(args.source).with_cutoff(args.split)
        network = load_embedding_scorer(args.source, run, device)
        log = run.log
        cutoffs = get_cutoffs(args.k or run.config.cutoffs)
    require_held_out(log, args.source, args.split)

    fitter = BaselineFitter(log, device)
    item_degrees = log.get_history(args.split).count_degrees(log.num_items)
    tables = []
    for candidate_mode, evaluation_set in build_evaluation_sets(log, args.split).items():
        sample = evaluation_set.sample(max(MIN_TABLE_USERS, MAX_TABLE_SCORES // log.num_items))
        scorers = fitter.fit(args.split, candidate_mode, cutoffs[0])
        if run:
            model_scorer = run.build_scorer(network, candidate_mode)
            scorers.append(NamedScorer("PinSAGE", run.config.query, model_scorer))
        table = pd.DataFrame(
            {"model": name, "query": query} | build_table_row(scorer, sample, item_degrees, cutoffs)
            for name, query, scorer in scorers
        )
        print(f"{SPLITS[args.split]} events of {len(sample):,} users, {KINDS[candidate_mode]}")
        formatters = {"mean popularity": "{:,.1f}".format}
        print(table.to_string(index=False, float_format="{:.4f}".format, formatters=formatters))
        target_share = measure_exposure(sample.get_target_pairs()[1], item_degrees)["top 1% share"]
        print(f"the top 1% of the items have {target_share:.1%} of the held-out events")
        tables.append(table.assign(items=candidate_mode))
    if args.output:
        write_table(args.output, tables)


if __name__ == "__main__":
    main()
