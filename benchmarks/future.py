"""Compare the recommendations with baselines on a temporal holdout, measured from outside.

    python -m benchmarks.future DATA_DIRECTORY [--only NAME ...] [--seeds N] [training flags]
    python -m benchmarks.future online_retail.csv.xz [--cut 2011-11-09] [training flags]

The product gets the first 85% of the events by time, and trains with --train-on-all. It is scored
on the rest, for known users and items. For Online Retail, it is scored on the 31 days from --cut.
The baselines share no code with the product, and their settings are chosen on the scored events.
Choose settings with --split val, which scores an earlier period.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from benchmarks.harness import call_quietly, print_table
from benchmarks.reference import TARGET_EVENT, K, TemporalHoldout
from pinsage.ranking.retrieval import select_top_items
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.storage import load_json
from pinsage.training.config import add_flags, get_given_flags
from process_interactions import prepare
from recommender import Recommender
from train import train

DATASETS = ("foursquare-nyc", "yelp-time", "online-retail", "taobao", "retailrocket")
COLUMNS: dict[str, Any] = {"user": "user_id", "item": "item_id", "time": "time", "text": ["title"]}
PERIOD_QUANTILES = {"val": (0.72, 0.85), "test": (0.85, 1.0)}
RETAIL_CUTS = {"val": "2011-10-09", "test": "2011-11-09"}
RETAIL_PERIOD = pd.Timedelta(days=31)


def read_retail(path: Path) -> pd.DataFrame:
    """Read Online Retail's rows with a customer, a positive quantity and a product's stock code."""
    rows = pd.read_csv(
        path, dtype={"StockCode": str, "InvoiceNo": str}, parse_dates=["InvoiceDate"]
    )
    is_product = rows["StockCode"].str.match(r"\d{5}")
    rows = rows[rows["CustomerID"].notna() & (rows["Quantity"] > 0) & is_product]
    columns = {
        "user_id": rows["CustomerID"].astype(int).astype(str),
        "item_id": rows["StockCode"],
        "time": rows["InvoiceDate"],
        "title": rows["Description"],
        "invoice": rows["InvoiceNo"],
    }
    return pd.DataFrame(columns)


def read_events(path: Path) -> pd.DataFrame:
    """Read a CSV file with `user`, `item`, `time` in Unix seconds and, optionally, `event`."""
    events = pd.read_csv(path, dtype={"user": str, "item": str})
    events["time"] = pd.to_datetime(events["time"], unit="s")
    return events.rename(columns={"user": "user_id", "item": "item_id"})


def load_holdout(source: Path, name: str, split: str, cut: str | None) -> TemporalHoldout:
    """Load the data set `name` from the data directory, or from Online Retail's own file."""
    if name == "online-retail":
        path = source if source.is_file() else source / name / "online_retail.csv.xz"
        start = pd.Timestamp(cut or RETAIL_CUTS[split])
        return TemporalHoldout(read_retail(path), start, start + RETAIL_PERIOD)
    events = read_events(source / name / "events.csv.gz")
    start, end = events["time"].quantile(PERIOD_QUANTILES[split], interpolation="higher")
    return TemporalHoldout(events, start, end)


def prepare_events(events: pd.DataFrame, output_directory: Path, **split_options: Any) -> None:
    options = COLUMNS | {"text": ["title"] if "title" in events else []}
    if "event" in events:
        options |= {"event_type": "event", "target_events": [TARGET_EVENT]}
    call_quietly(prepare, events, output_directory, **options, **split_options)


def score_ablation(
    holdout: TemporalHoldout, model: Recommender, mode: str, ablation: str
) -> sp.csr_matrix:
    """Return the top K by the "network" or the "counts" alone, for the users with a target."""
    user_ids = holdout.users[holdout.has_target]
    log = model.run.log
    histories = log.histories[model.user_ids.get_indexer(user_ids)]
    scorer = model.run.build_scorer(model.network, mode, ablation)
    _, items = select_top_items(scorer, histories, log.num_items, K, mode == "any")
    rows = pd.DataFrame(
        {"user_id": user_ids.repeat(K), "item_id": model.item_ids[items.flatten().numpy()]}
    )
    return holdout.build_matrix(rows, np.tile(np.arange(K, 0, -1), len(user_ids)))


def evaluate_recommendations(
    holdout: TemporalHoldout, model: Recommender, mode: str
) -> dict[str, float]:
    users = holdout.users[holdout.has_target]
    lists = model.recommend_all(K, users=users, include_seen=mode == "any")
    scores = {"PinSAGE": holdout.build_matrix(lists, 1 / lists["rank"].to_numpy())}
    for ablation in ("network", "counts") if model.run.blend else ():
        scores[ablation] = score_ablation(holdout, model, mode, ablation)
    return {name: holdout.compute_ndcg(matrix, mode) for name, matrix in scores.items()}


def evaluate_related_items(
    holdout: TemporalHoldout, model: Recommender
) -> Iterator[dict[str, Any]]:
    reference = holdout.evaluate_related_items(holdout.score_basket_cosine())
    yield {"method": "basket cosine"} | reference | {"ratio": 1.0}
    lists = model.similar_all(K).rename(columns={"item_id": "query_id", "similar_id": "item_id"})
    scores = holdout.build_matrix(lists, 1 / lists["rank"].to_numpy(), "query_id", holdout.items)
    metrics = holdout.evaluate_related_items(scores)
    ratio = metrics["co-occurrence"] / reference["co-occurrence"]
    yield {"method": "PinSAGE"} | metrics | {"ratio": ratio}


def get_reported_ndcg(
    holdout: TemporalHoldout, flags: dict[str, Any], directory: Path
) -> dict[str, float]:
    """Return, by mode, the NDCG@K that training itself reports with --test-from on this period."""
    events = pd.concat([holdout.past, holdout.future])
    prepare_events(events, directory, test_from=str(holdout.start))
    metrics = load_json(call_quietly(train, directory, **flags) / "metrics.json")
    keys = {"new": "test", "any": "test-any"}
    return {mode: metrics[keys[mode]][f"ndcg@{K}"] for mode in holdout.targets}


def run_benchmark(
    name: str,
    holdout: TemporalHoldout,
    seed_flags: list[dict[str, Any]],
    directory: Path,
    compare_test_from: bool,
) -> None:
    """Train once for each entry of `seed_flags` in `directory`, and print the tables."""
    baselines = holdout.evaluate_baselines()
    print_table(f"{name}: NDCG@{K} of the baselines from {holdout.start}", baselines.reset_index())
    prepare_events(holdout.past, directory / "past")
    rows = []
    related_rows: list[dict[str, Any]] = []
    for flags in seed_flags:
        start_time = time.perf_counter()
        run_directory = call_quietly(train, directory / "past", **flags, train_on_all=True)
        seconds = time.perf_counter() - start_time
        model = Recommender.load(run_directory)
        reported = {}
        if compare_test_from:
            reported = get_reported_ndcg(holdout, flags, directory / "test-from")
        for mode in holdout.targets:
            row = {"items": mode, "best baseline": baselines[mode].idxmax()}
            row["baseline"] = baselines[mode].max()
            row |= evaluate_recommendations(holdout, model, mode)
            row["ratio"] = row["PinSAGE"] / row["baseline"]
            row["seconds"] = seconds
            if reported:
                row["reported by --test-from"] = reported[mode]
            rows.append(row)
        related_rows += evaluate_related_items(holdout, model)

    groups = pd.DataFrame(rows).groupby(["items", "best baseline"], sort=False)
    table = groups.mean().assign(**{"ratio sd": groups["ratio"].std()})
    print_table(f"{name}: NDCG@{K}, means of {len(seed_flags)} seeds", table.reset_index())
    related_table = pd.DataFrame(related_rows).groupby("method", sort=False).mean()
    print_table(f"{name}: related items in later baskets", related_table.reset_index())


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a directory with one for each data set, or Online Retail's file")
    add("--only", nargs="+", choices=DATASETS, metavar="NAME", help=", ".join(DATASETS))
    add("--split", choices=PERIOD_QUANTILES, default="test", help="the period (default: test)")
    add("--cut", metavar="DATE", help="the first scored day of Online Retail")
    add("--seeds", type=parse_positive_int, default=3, help="how many, counting from --seed")
    add("--work", type=Path, metavar="DIRECTORY", help="keep the datasets and the runs here")
    add("--compare-test-from", action="store_true", help="also give what --test-from reports")
    add_flags(parser)
    args = parser.parse_args(argv)
    flags = get_given_flags(args)
    flags.pop("train_on_all", None)
    first_seed = flags.get("seed", 0)
    seed_flags = [flags | {"seed": first_seed + offset} for offset in range(args.seeds)]
    names = ["online-retail"] if args.source.is_file() else args.only or DATASETS
    for name in names:
        holdout = load_holdout(args.source, name, args.split, args.cut)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(args.work or temporary_directory) / name
            run_benchmark(name, holdout, seed_flags, directory, args.compare_test_from)


if __name__ == "__main__":
    main()
