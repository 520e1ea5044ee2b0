"""Measure the blend, its network, its counts and the best baseline on every real data set.

    python -m benchmarks.quality DATA_DIRECTORY WORK_DIRECTORY [--only NAME ...] [training flags]

Each set is preprocessed once in WORK_DIRECTORY/NAME, where its results are cached, so an
interrupted command resumes. Delete WORK_DIRECTORY/*/results after changing the code. Commands with
different --only may share a work directory. K is 20 for gowalla and amazon-baby, and otherwise 10.
"""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import process_movielens1m
from benchmarks.future import COLUMNS, prepare_events, read_events, read_retail
from benchmarks.harness import call_quietly, print_table
from benchmarks.results import collect_results
from evaluation import SPLITS, get_metrics_key
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.training.config import add_flags, get_given_flags
from process_interactions import prepare

KEY_SUFFIXES = {"blend": "", "network": "-network", "counts": "-counts", "baseline": "-baseline"}
PUBLISHED_CUTOFFS = {"gowalla": 20, "amazon-baby": 20}


def prepare_movielens(name: str, data: Path, output: Path, flags: tuple[str, ...] = ()) -> None:
    process_movielens1m.main([str(data / name), str(output), *flags])


def prepare_beauty(data: Path, output: Path, **split_options: Any) -> None:
    prepare(
        data / "amazon-beauty/events.csv.gz",
        output,
        user="user",
        item="item",
        time="timestamp",
        items=data / "amazon-beauty/items.csv.gz",
        text=["title"],
        category=["attributes"],
        **split_options,
    )


def prepare_grocery(data: Path, output: Path, **split_options: Any) -> None:
    prepare(
        data / "amazon-grocery/train.csv",
        output,
        user="user_id",
        item="item_id",
        time="time",
        items=data / "amazon-grocery/item_meta.csv",
        category=["i_category"],
        **split_options,
    )


def prepare_retail(data: Path, output: Path, **options: Any) -> None:
    prepare(read_retail(data / "online-retail/online_retail.csv.xz"), output, **COLUMNS | options)


def read_adjacency_lists(path: Path) -> pd.DataFrame:
    """Read a gzipped file in which each line is a user followed by that user's items."""
    with gzip.open(path, "rt") as file:
        pairs = [(user, item) for user, *items in map(str.split, file) for item in items]
    return pd.DataFrame(pairs, columns=["user", "item"])


def prepare_gowalla(data: Path, output: Path) -> None:
    events = read_adjacency_lists(data / "gowalla/train.txt.gz")
    test = read_adjacency_lists(data / "gowalla/test.txt.gz")
    prepare(events, output, user="user", item="item", test=test, split="random")


def prepare_baby(data: Path, output: Path) -> None:
    events = data / "amazon-baby/train.csv.gz"
    test = data / "amazon-baby/test.csv.gz"
    prepare(events, output, user="user", item="item", test=test, split="random")


def prepare_timed_log(name: str, data: Path, output: Path) -> None:
    prepare_events(read_events(data / name / "events.csv.gz"), output)


DATASETS: dict[str, Callable[[Path, Path], None]] = {
    "ml-1m": partial(prepare_movielens, "ml-1m"),
    "ml-1m-rows": partial(prepare_movielens, "ml-1m", flags=("--keep-row-order",)),
    "ml-small": partial(prepare_movielens, "ml-latest-small"),
    "beauty": prepare_beauty,
    "beauty-rows": partial(prepare_beauty, split="last-event", keep_row_order=True),
    "grocery": prepare_grocery,
    "grocery-event": partial(prepare_grocery, split="last-event"),
    "retail": prepare_retail,
    "retail-dated": partial(prepare_retail, test_from="2011-11-09"),
    "retail-baskets": partial(prepare_retail, user="invoice", time=None, split="random"),
    "gowalla": prepare_gowalla,
    "amazon-baby": prepare_baby,
    "yelp-time": partial(prepare_timed_log, "yelp-time"),
    "foursquare-nyc": partial(prepare_timed_log, "foursquare-nyc"),
    "taobao": partial(prepare_timed_log, "taobao"),
}


def summarize_runs(runs: pd.DataFrame, key: str, metric: str) -> dict[str, Any]:
    """Average `metric` over the seeds. A run without a blend has no value for the counts."""
    means = runs.mean(numeric_only=True)
    summary = {name: means.get(f"{key}{suffix}.{metric}") for name, suffix in KEY_SUFFIXES.items()}
    return summary | {
        "best baseline": runs[f"{key}-baseline.name"].mode()[0],
        "blend over baseline": summary["blend"] / summary["baseline"],
        "blend sd": runs[f"{key}.{metric}"].std(),
        "seconds": means["seconds"],
        "peak GB": means["peak GB"],
    }


def build_rows(results: dict[str, pd.DataFrame], split: str, metric: str) -> list[dict[str, Any]]:
    """Return a row for each data set and candidate mode. `metric` is a name without its cutoff."""
    rows = []
    for name, runs in results.items():
        k = runs["settings.k"][0]
        for mode in ("new", "any"):
            key = get_metrics_key(split, mode)
            if f"{key}-baseline.{metric}@{k}" in runs:
                summary = summarize_runs(runs, key, f"{metric}@{k}")
                rows.append({"set": name, "items": mode, "K": k} | summary)
    return rows


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a directory with one for each data set")
    add("work", type=Path, help="where the datasets and the results are kept")
    add("--only", nargs="+", choices=DATASETS, metavar="NAME", help=", ".join(DATASETS))
    add("--seeds", type=parse_positive_int, default=3, help="how many, counting from --seed")
    add("--split", choices=SPLITS, default="test", help="choose settings on val (default: test)")
    add_flags(parser)
    args = parser.parse_args(argv)
    flags = get_given_flags(args)
    if flags.get("train_on_all"):
        parser.error("--train-on-all leaves no held-out events to score; omit it")

    results = {}
    for name in args.only or DATASETS:
        print(name, flush=True)
        dataset_directory = args.work / name
        if not (dataset_directory / "data.pkl").exists():
            call_quietly(DATASETS[name], args.data, dataset_directory)
        defaults = {"k": PUBLISHED_CUTOFFS[name]} if name in PUBLISHED_CUTOFFS else {}
        results[name] = collect_results(dataset_directory, defaults | flags, args.seeds)
    for metric in ("hit", "recall", "ndcg"):
        title = f"{metric}@K, {SPLITS[args.split]} events, means of {args.seeds} whole processes"
        print_table(title, build_rows(results, args.split, metric))


if __name__ == "__main__":
    main()
