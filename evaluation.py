"""Rank the candidate items for each user, and measure where the held-out items come.

python evaluation.py RUN                        a trained model
python evaluation.py OUT/data.pkl vectors.npy   any embeddings, by dot product with the latest item's
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from model import load_embedding_scorer
from pinsage.data.histories import Histories, Log
from pinsage.ranking.evaluation_sets import (
    EvaluationSet,
    build_evaluation_sets,
    build_ground_truth,
)
from pinsage.ranking.ranks import TargetRanks, compute_target_ranks
from pinsage.ranking.retrieval import ItemFilter, iterate_scores, select_with_random_ties
from pinsage.ranking.run import Run, load_embeddings, load_run
from pinsage.ranking.scorers import ConstantScorer, EmbeddingScorer, LatestItemScorer, Scorer
from pinsage.ranking.split_counts import CountsBefore
from pinsage.ranking.terms import split_range
from pinsage.system.console import (
    Arguments,
    InputError,
    Parser,
    handle_cli_errors,
    logger,
    parse_cutoffs,
)
from pinsage.system.hardware import find_device

SPLITS = {"val": "validation", "test": "test"}
KINDS = {"new": "items new to the user", "any": "any item"}  # the candidate modes
NON_CANDIDATE_SHARE = "non-candidate targets"

Metrics = dict[str, float]
Cutoffs = int | Sequence[int]


# The DGL example's evaluation: the hit rate of the nearest neighbors of each user's latest item.


def prec(recommendations: np.ndarray | Tensor, ground_truth: sp.spmatrix) -> float:
    """Return the hit rate among the users who have a held-out item, or NaN if none has.

    Args:
        recommendations: `(users, K)` items, with -1 where a user has fewer.
        ground_truth: sparse `(users, items)`, non-zero for the held-out items.
    """
    items = torch.as_tensor(recommendations).cpu().numpy()
    users, targets = ground_truth.nonzero()
    if not len(users):
        return float("nan")
    is_hit = (items[users] == targets[:, None]).any(1)
    return len(np.unique(users[is_hit])) / len(np.unique(users))


class LatestNNRecommender:
    """Recommends the items with the highest dot product with the user's latest item.

    Args:
        timestamp: the name of the edge feature that orders a user's events.
        batch_size: the largest number of users whose scores are held at once.
    """

    def __init__(
        self,
        user_ntype: str,
        item_ntype: str,
        user_to_item_etype: str,
        timestamp: str,
        batch_size: int,
    ) -> None:
        self.user_ntype = user_ntype
        self.item_ntype = item_ntype
        self.user_to_item_etype = user_to_item_etype
        self.timestamp = timestamp
        self.batch_size = batch_size

    def recommend(
        self,
        full_graph: Any,
        K: int,
        h_user: Tensor | None,
        h_item: Tensor,
        *,
        biases: Tensor | None = None,
        users: np.ndarray | None = None,
    ) -> Tensor:
        """Return the `(users, K)` top items on the device of `h_item`, padded with -1.

        The candidates are the items that have an edge in `full_graph`, less the user's own. Ties
        are broken at random, with a fixed seed. A user with no edge gets no item.

        Args:
            h_user: unused, as in the example, since the latest item stands for the user.
            h_item: `(items, hidden)` item embeddings.
            biases: `(items,)` values to add to the scores.
            users: the users to recommend to. The default is all of them.
        """
        histories = self._build_histories(full_graph)
        item_filter = ItemFilter(allowed=histories.count_degrees(len(h_item)) > 0)
        histories = histories if users is None else histories[users]
        scorer = latest_item_dot(h_item, biases)
        generator = torch.Generator(h_item.device).manual_seed(0)
        recommendations = torch.full((len(histories), K), -1, device=h_item.device)
        active_users = np.flatnonzero(histories.lengths)
        for batch in split_range(len(active_users), self.batch_size):
            batch_users = active_users[batch]
            for rows, (scores,) in iterate_scores([scorer], histories[batch_users], item_filter):
                items = select_with_random_ties(scores, K, generator)
                recommendations[torch.from_numpy(batch_users[rows]), : items.shape[1]] = items
        return recommendations

    def _build_histories(self, graph: Any) -> Histories:
        etype = (self.user_ntype, self.user_to_item_etype, self.item_ntype)
        users, items = (nodes.cpu().numpy() for nodes in graph.edges(etype=etype))
        times = graph.edges[etype].data[self.timestamp].cpu().numpy()
        ratings = np.full(len(items), np.nan, np.float32)
        return Histories.from_events(graph.num_nodes(self.user_ntype), users, items, times, ratings)


def evaluate_nn(
    dataset: dict[str, Any],
    h_item: Tensor,
    k: int,
    batch_size: int,
    *,
    biases: Tensor | None = None,
) -> float:
    """Return the validation hit rate at `k` of `LatestNNRecommender`.

    Args:
        dataset: the content of `data.pkl`, with the training graph under "train-graph".
        h_item: `(items, hidden)` item embeddings, on any device.
        biases: `(items,)` values to add to the scores.
    """
    graph = dataset["train-graph"]
    recommender = LatestNNRecommender(
        dataset["user-type"],
        dataset["item-type"],
        dataset["user-to-item-type"],
        dataset["timestamp-edge-column"],
        batch_size,
    )
    users, ground_truth = build_ground_truth(dataset)
    recommendations = recommender.recommend(graph, k, None, h_item, biases=biases, users=users)
    return prec(recommendations, ground_truth)


def latest_item_dot(z: Tensor, biases: Tensor | None = None) -> Scorer:
    """Return the scorer that is the dot product with the latest item, for embeddings `z`."""
    biases = z.new_zeros(len(z)) if biases is None else biases
    return LatestItemScorer(z.detach().float(), biases.detach().float())


# Ranking metrics of any scorer.


def get_cutoffs(k: Cutoffs) -> tuple[int, ...]:
    return tuple(k) if isinstance(k, Sequence) else (k,)


def user_metrics(
    scorer: Scorer, evaluation_set: EvaluationSet, k: Cutoffs
) -> dict[str, np.ndarray]:
    """Return each user's hit, NDCG, recall and precision at each cutoff, and reciprocal rank.

    A target that ties with other items counts as its mean over all the orders of the tie. A target
    that is no candidate is a miss.
    """
    cutoffs = get_cutoffs(k)
    (ranks,) = compute_target_ranks([scorer], evaluation_set, max(cutoffs))
    return _compute_user_metrics(ranks, evaluation_set, cutoffs)


def _compute_user_metrics(
    ranks: TargetRanks, evaluation_set: EvaluationSet, cutoffs: tuple[int, ...]
) -> dict[str, np.ndarray]:
    target_counts = evaluation_set.targets.lengths
    hits, reciprocal_ranks = ranks.compute_first_hits(cutoffs)
    metrics = {}
    for index, k in enumerate(cutoffs):
        discounts = 1 / np.log2(np.arange(min(k, evaluation_set.num_items)) + 2)
        ideal_gains = discounts.cumsum().take(target_counts - 1, mode="clip")
        retrieved_counts = ranks.sum_gains(np.ones_like(discounts))
        metrics[f"hit@{k}"] = hits[:, index]
        metrics[f"ndcg@{k}"] = ranks.sum_gains(discounts) / ideal_gains
        metrics[f"recall@{k}"] = retrieved_counts / target_counts
        metrics[f"precision@{k}"] = retrieved_counts / k
    return metrics | {"mrr": reciprocal_ranks}


def evaluate_scorers(
    scorers: Sequence[Scorer], evaluation_set: EvaluationSet, k: Cutoffs
) -> list[Metrics]:
    """Evaluate scorers of one device in one pass, in which they share their common terms.

    Each result has the means of `user_metrics`, half the width of the 95% interval of hit, NDCG
    and recall, the number of users, and the share of non-candidate targets. It is empty if
    `evaluation_set` is.
    """
    if not len(evaluation_set):
        return [{} for _ in scorers]
    cutoffs = get_cutoffs(k)
    results = []
    for ranks in compute_target_ranks(scorers, evaluation_set, max(cutoffs)):
        per_user = _compute_user_metrics(ranks, evaluation_set, cutoffs)
        metrics = {name: float(values.mean()) for name, values in per_user.items()}
        for name in _get_headline_names(cutoffs):
            # Two pseudo-hits and two pseudo-misses keep the interval wide if all users agree.
            padded = np.append(per_user[name], [0, 0, 1, 1])
            metrics[f"{name} interval"] = float(1.96 * padded.std() / len(padded) ** 0.5)
        metrics["users"] = len(evaluation_set)
        metrics[NON_CANDIDATE_SHARE] = evaluation_set.compute_non_candidate_share()
        results.append(metrics)
    return results


def evaluate(scorer: Scorer, evaluation_set: EvaluationSet, k: Cutoffs) -> Metrics:
    """Return one scorer's result of `evaluate_scorers`."""
    return evaluate_scorers([scorer], evaluation_set, k)[0]


def build_popularity_scorer(log: Log, device: torch.device | str = "cpu") -> Scorer:
    """Return the scorer that is each item's number of training events."""
    return ConstantScorer(torch.from_numpy(log.count_degrees()).float().to(device))


# Reports.


def get_metrics_key(split: str, candidate_mode: str) -> str:
    """Return the key in `metrics.json`."""
    return split if candidate_mode == "new" else f"{split}-any"


def get_metric_names(metrics: Metrics) -> list[str]:
    """Return the keys that are ranking metrics, as opposed to intervals and sample statistics."""
    names = [name for name in metrics if not name.endswith("interval")]
    return [name for name in names if name not in ("users", NON_CANDIDATE_SHARE)]


def _get_headline_names(k: Cutoffs) -> list[str]:
    return [f"{name}@{cutoff}" for cutoff in get_cutoffs(k) for name in ("hit", "ndcg", "recall")]


def format_metric(metrics: Metrics, name: str) -> str:
    """Format a metric's value, with its interval if that is over a tenth of it."""
    value = metrics[name]
    interval = metrics.get(f"{name} interval", 0)
    if interval > value / 10:
        return f"{value:.4f} ± {interval:.4f}"
    return f"{value:.4f}"


def format_headline(metrics: Metrics, k: Cutoffs) -> str:
    """Format hit, NDCG and recall at each cutoff."""
    return ", ".join(f"{name} {format_metric(metrics, name)}" for name in _get_headline_names(k))


def format_metrics(
    split: str, candidate_mode: str, query: str, metrics: Metrics, popularity_metrics: Metrics
) -> str:
    """Format all the metrics in one line, each beside the popularity baseline's."""
    values = ", ".join(
        f"{name} {format_metric(metrics, name)} (popularity {popularity_metrics[name]:.4f})"
        for name in get_metric_names(metrics)
    )
    protocol = f"{SPLITS[split]}, query {query}, {KINDS[candidate_mode]}"
    line = f"{protocol}, {metrics['users']:,} users: {values}"
    if share := metrics[NON_CANDIDATE_SHARE]:
        line += f"; {share:.2%} of the targets are items with no known event, and count as misses"
    return line


def require_held_out(log: Log, source: Path, split: str = "test") -> None:
    if not build_evaluation_sets(log, split):
        raise InputError(
            f"{source}: has no held-out {SPLITS[split]} events to score, as after --train-on-all"
        )


def score_validation(
    run: Run, network: EmbeddingScorer, counts: CountsBefore, k: Cutoffs | None = None
) -> dict[str, Any]:
    """Return a new run's validation metrics, by their keys in `metrics.json`."""
    run = replace(run, counts=counts("val") if run.blend else None)
    return {
        get_metrics_key("val", candidate_mode): evaluate(
            run.build_scorer(network, candidate_mode), evaluation_set, k or run.config.cutoffs
        )
        for candidate_mode, evaluation_set in build_evaluation_sets(run.log, "val").items()
    }


def score_test(
    run: Run, network: EmbeddingScorer, counts: CountsBefore, k: Cutoffs | None = None
) -> dict[str, Any]:
    """Log and return a new run's test metrics, with those of the network and the counts alone."""
    k = k or run.config.cutoffs
    run = replace(run, counts=counts("test") if run.blend else None)
    ablations = ("network", "counts") if run.blend else ()
    popularity = build_popularity_scorer(run.log, network.item_embeddings.device)
    results: dict[str, Any] = {}
    for candidate_mode, evaluation_set in build_evaluation_sets(run.log, "test").items():
        scorers = [run.build_scorer(network, candidate_mode, alone) for alone in ("", *ablations)]
        metrics, *ablation_metrics, popularity_metrics = evaluate_scorers(
            [*scorers, popularity], evaluation_set, k
        )
        key = get_metrics_key("test", candidate_mode)
        results[key] = metrics
        results[f"{key}-network"] = metrics
        query = run.config.query
        logger.info(format_metrics("test", candidate_mode, query, metrics, popularity_metrics))
        for alone, alone_metrics in zip(ablations, ablation_metrics, strict=True):
            results[f"{key}-{alone}"] = alone_metrics
            logger.info(f"  the {alone} alone: {format_headline(alone_metrics, k)}")
    return results


def _print_metrics(
    log: Log, split: str, scorers: dict[str, Scorer], query: str, k: Cutoffs, device: torch.device
) -> None:
    """Print a line for each candidate mode, by which `scorers` is keyed."""
    popularity = build_popularity_scorer(log, device)
    for candidate_mode, evaluation_set in build_evaluation_sets(log, split).items():
        results = evaluate_scorers([scorers[candidate_mode], popularity], evaluation_set, k)
        print(format_metrics(split, candidate_mode, query, *results))


def _print_run_metrics(run_directory: Path, k: Cutoffs | None, device: torch.device) -> None:
    run = load_run(run_directory)
    require_held_out(run.log, run_directory)
    network = load_embedding_scorer(run_directory, run, device)
    # Under --test-from, the stored model has been trained on the validation events.
    for split in ["test"] if run.log.question.split_timestamps else SPLITS:
        run_at_split = run.with_cutoff(split)
        scorers = {mode: run_at_split.build_scorer(network, mode) for mode in KINDS}
        _print_metrics(run.log, split, scorers, run.config.query, k or run.config.cutoffs, device)


def _print_embedding_metrics(source: Path, path: Path, k: Cutoffs, device: torch.device) -> None:
    from pinsage.data.dataset import load_dataset  # only this case needs DGL

    log = load_dataset(source).log
    require_held_out(log, source)
    embeddings = load_embeddings(path, log.num_items)
    invalid_rows = (~embeddings.isfinite()).any(1).nonzero()
    if len(invalid_rows):
        raise InputError(f"{path}: row {int(invalid_rows[0])} is not finite")
    scorers = dict.fromkeys(KINDS, latest_item_dot(embeddings.to(device)))
    for split in SPLITS:
        _print_metrics(log, split, scorers, "latest (dot product)", k, device)


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("source", type=Path, help="a run directory, or a dataset's data.pkl")
    parser.add_argument(
        "embeddings", type=Path, nargs="?", help="with data.pkl: embeddings in node order, as .npy"
    )
    parser.add_argument(
        "-k",
        type=parse_cutoffs,
        help="one cutoff, or several: 10,20,50 (default: the run's, or 10)",
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    args = parser.parse_args(argv)
    device = find_device(args.device)
    if args.embeddings:
        _print_embedding_metrics(args.source, args.embeddings, args.k or 10, device)
    else:
        _print_run_metrics(args.source, args.k, device)


if __name__ == "__main__":
    main()
