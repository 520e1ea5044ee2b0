"""Approximate search for large catalogs, with faiss (`pip install ".[faiss]"`).

    python approximate.py RUN                     build the index, and store it in the run
    python recommend.py RUN --approximate ...     use it

The items are clustered, and a query scans only the most promising clusters: as few as reach the
target recall. The scan reads embeddings compressed to two bits for each number, so it keeps extra
candidates. The top items of the blend's other components join them, and all are scored exactly.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from model import load_embedding_scorer
from pinsage.data.histories import Histories
from pinsage.ranking.ann_index import LISTS, RELATED, AnnIndex
from pinsage.ranking.related import (
    CosineScorer,
    build_related_scorer,
    create_single_item_histories,
    get_default_method,
)
from pinsage.ranking.retrieval import select_top_items
from pinsage.ranking.run import load_run
from pinsage.system.console import Arguments, Parser, handle_cli_errors
from pinsage.system.storage import save_json

SAMPLE_SIZE = 1000  # queries for tuning, and as many others for the reported recall
K = 10


def compute_recall(items: Tensor, exact_scores: Tensor, exact_items: Tensor) -> float:
    """Return the share of the exact `(queries, K)` results that are in the same row of `items`."""
    is_retrieved = (exact_items[:, :, None] == items[:, None]).any(2)
    return float(is_retrieved[exact_scores.isfinite()].float().mean().nan_to_num(1.0))


def tune_index(
    index: AnnIndex, scorer: Any, histories: Histories, target_recall: float
) -> dict[str, Any]:
    """Raise the number of scanned clusters until `target_recall`, and measure on other queries."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(histories.lengths))
    tuning_histories = histories[rows[::2][:SAMPLE_SIZE]]
    test_histories = histories[rows[1 % len(rows) :: 2][:SAMPLE_SIZE]]
    faiss_index = index.faiss_index
    num_items = len(scorer.item_embeddings)
    exact = select_top_items(scorer, tuning_histories, num_items, K)
    while faiss_index.nprobe < faiss_index.nlist:
        _, items = index.select_top_items(scorer, tuning_histories, num_items, K)
        if compute_recall(items, *exact) >= target_recall:
            break
        faiss_index.nprobe = min(faiss_index.nlist, faiss_index.nprobe * 3 // 2 + 1)

    start_time = time.perf_counter()
    exact = select_top_items(scorer, test_histories, num_items, K)
    exact_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    _, items = index.select_top_items(scorer, test_histories, num_items, K)
    approximate_seconds = time.perf_counter() - start_time
    return {
        "recall@10": compute_recall(items, *exact),
        "speedup": exact_seconds / approximate_seconds,
        "users": len(test_histories),
        "scanned": faiss_index.nprobe,
        "clusters": faiss_index.nlist,
    }


def format_report(report: dict[str, Any], query_kind: str) -> str:
    return (
        f"recall@10 {report['recall@10']:.3f} against exact search, "
        f"at {report['speedup']:.1f} times its speed,\n"
        f"on {report['users']:,} {query_kind}, "
        f"scanning {report['scanned']} of {report['clusters']} clusters"
    )


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument(
        "--recall", type=float, default=0.97, help="the recall@10 to aim for (default: 0.97)"
    )
    args = parser.parse_args(argv)
    if not 0 < args.recall <= 1:
        parser.error(f"--recall must be above 0 and at most 1, not {args.recall}")

    run = load_run(args.run)
    network = load_embedding_scorer(args.run, run)
    item_histories = create_single_item_histories(np.arange(run.log.num_items))
    scorer: Any = run.build_scorer(network)
    cosine_scorer = CosineScorer.from_embeddings(network.item_embeddings)
    index = AnnIndex.build(scorer, run.log.histories)
    cosine_index = AnnIndex.build(cosine_scorer, item_histories)
    related_report = tune_index(cosine_index, cosine_scorer, item_histories, args.recall)
    if get_default_method(run) == "blend":  # which shares the cosine's index
        related_scorer = build_related_scorer(run, network)
        related_report = tune_index(cosine_index, related_scorer, item_histories, args.recall)
    report = tune_index(index, scorer, run.log.histories, args.recall)

    checksums = {
        LISTS: index.save(args.run / LISTS, network.item_embeddings),
        RELATED: cosine_index.save(args.run / RELATED, network.item_embeddings),
    }
    save_json(args.run / "index.json", report | {"related": related_report, "files": checksums})
    print(format_report(report, "users"))
    print(format_report(related_report, "items"))


if __name__ == "__main__":
    main()
