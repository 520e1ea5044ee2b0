"""Measure the speed of serving, and the accuracy that its options cost.

    python -m benchmarks.serving ratios RUN [RUN ...]       times beside implicit's ALS
    python -m benchmarks.serving queries RUN [RUN ...]      times of every method, query and script
    python -m benchmarks.serving scripts [--items 400 100000] [training flags]
    python -m benchmarks.serving tradeoff RUN [RUN ...] [--split val]
    python -m benchmarks.serving month online_retail.csv.xz [--days 30] [training flags]

`scripts` is `queries` on generated logs. `tradeoff` scores the popularity penalty and the exported
vectors, and `month` scores daily updates beside a stale and a retrained run.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from threadpoolctl import threadpool_limits

import recommend
from benchmarks.future import read_retail
from benchmarks.generate import generate_interactions
from benchmarks.harness import call_quietly, print_table, time_calls, time_run_scripts
from benchmarks.serving_quality import COLUMNS, measure_daily_updates, measure_tradeoff
from pinsage.ranking.retrieval import MIN_CHUNK_ROWS
from pinsage.ranking.terms import create_score_buffer
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.training.config import add_flags, get_given_flags
from recommender import Recommender

NUM_SINGLE_LISTS = 200  # over which the time of one list is averaged
CANDIDATES_PER_USER = 100  # in the pairs of `score_pairs`
MAX_GENERATED_EVENTS = 2_000_000


def measure_ratios(run_directory: Path, device: str) -> list[dict[str, Any]]:
    """Time three jobs beside implicit's ALS with the same embedding dimension."""
    from implicit.cpu.als import AlternatingLeastSquares

    model = Recommender.load(run_directory, device=device)
    users = np.arange(len(model.user_ids))
    items = np.arange(len(model.item_ids))
    seen_pairs = model.run.log.histories.get_seen_pairs()
    ones = np.ones(len(seen_pairs[0]), np.float32)
    interactions = sp.csr_matrix((ones, seen_pairs), (len(users), len(items)))
    with threadpool_limits(1, "blas"):  # implicit starts its own threads
        als = AlternatingLeastSquares(model.run.config.hidden_dims, iterations=1, random_state=0)
        als.fit(interactions, show_progress=False)

    def call_implicit(function: Callable[..., object], *arguments: Any) -> None:
        with threadpool_limits(1, "blas"):
            function(*arguments)

    sampled_users = users[:: 1 + len(users) // NUM_SINGLE_LISTS].tolist()
    sampled_ids = list(model.user_ids[sampled_users])
    jobs: dict[str, tuple[Callable[[], object], Callable[[], object], int]] = {
        "top 10 for all users": (
            model.recommend_all,
            partial(call_implicit, als.recommend, users, interactions),
            1,
        ),
        "related items for all": (
            model.similar_all,
            partial(call_implicit, als.similar_items, items, 11),  # it lists the item itself
            1,
        ),
        "one user's list": (
            lambda: [model.recommend(user_id) for user_id in sampled_ids],
            lambda: [als.recommend(user, interactions[user]) for user in sampled_users],
            len(sampled_users),
        ),
    }
    rows = []
    for job, (our_call, implicit_call, call_count) in jobs.items():
        seconds, implicit_seconds = time_calls(our_call, implicit_call, repeats=3)
        times = {"ms": seconds, "implicit's ms": implicit_seconds}
        times = {name: 1000 * value / call_count for name, value in times.items()}
        rows.append(
            {"run": run_directory, "job": job, **times, "ratio": seconds / implicit_seconds}
        )
    return rows


def build_inputs(model: Recommender, num_users: int) -> dict[str, pd.DataFrame]:
    """Return the tables that the queries read, made from the run's first `num_users` users."""
    histories = model.run.log.histories[:num_users]
    positions, users = histories.get_positions()
    events = pd.DataFrame(
        {"user_id": model.user_ids[users], "item_id": model.item_ids[histories.items[positions]]}
    )
    if histories.types is not None:
        events["event_type"] = np.array(model.run.log.event_types)[histories.types[positions]]
    pair_users = model.user_ids[:num_users].repeat(CANDIDATES_PER_USER)
    pair_items = np.random.default_rng(0).integers(len(model.item_ids), size=len(pair_users))
    new_items = model.items[:100].assign(item_id=lambda items: "copy of " + items["item_id"])
    return {
        "histories": events,
        "day": events[::300].assign(user_id=lambda day: "copy of " + day["user_id"]),
        "pairs": pd.DataFrame({"user_id": pair_users, "item_id": model.item_ids[pair_items]}),
        "stock": model.items[["item_id"]][::2],
        "catalog": pd.concat([model.items, new_items]),
    }


def list_queries(
    model: Recommender, inputs: dict[str, pd.DataFrame]
) -> dict[str, Callable[[], object]]:
    """Map the flags of each recommend.py query to the equivalent Python call."""
    user = model.user_ids[0]
    item = model.item_ids[0]
    queries: dict[str, Callable[[], object]] = {
        "--user USER": partial(model.recommend, user),
        "--history ITEM": partial(model.recommend, history=[item]),
        "--user USER --history ITEM": partial(model.recommend, user, [item]),
        "--item ITEM": partial(model.similar_items, item),
        "--all-users": model.recommend_all,
        "--all-users --only stock": partial(model.recommend_all, only=inputs["stock"]),
        "--all-users --exclude pairs": partial(model.recommend_all, exclude=inputs["pairs"]),
        "--all-users --popularity-penalty 0.2": partial(
            model.recommend_all, popularity_penalty=0.2
        ),
        "--all-users --explain": partial(model.recommend_all, explain=True),
        "--histories histories": partial(model.recommend_histories, inputs["histories"]),
        "--all-items": model.similar_all,
        "--score-pairs pairs": partial(model.score_pairs, inputs["pairs"]),
        "--user-vectors": model.embed_users,
        "--item-vectors --with-bias": partial(model.item_vectors, with_bias=True),
        "--user USER --new-events day": lambda: model.with_events(inputs["day"]).recommend(user),
    }
    columns = {column.kind: column.name for column in model.run.columns}
    if category := columns.get("tags") or columns.get("category"):
        query = partial(model.recommend_all, max_per_category=(category, 2))
        queries[f"--all-users --max-per-category {category} 2"] = query
    if "vectors" not in columns:
        catalog = inputs["catalog"]
        queries["--user USER --new-items catalog"] = lambda: model.with_items(catalog).recommend(
            user
        )
    return queries


def multiply_item_embeddings(embeddings: torch.Tensor) -> None:
    """Compute the dot product of every pair of items, which is the least that --all-items does."""
    buffer = create_score_buffer(MIN_CHUNK_ROWS, len(embeddings), embeddings.device)
    for chunk in embeddings.split(MIN_CHUNK_ROWS):
        torch.mm(chunk, embeddings.T, out=buffer[: len(chunk)])
    buffer[0, 0].item()  # waits for a GPU


def measure_queries(run_directory: Path, device: str, flag_filter: str = "") -> pd.DataFrame:
    """Time each query as a call on a loaded `Recommender`, and through `recommend.main`.

    The script's time includes loading the run and reading and writing CSV files, but not imports.
    Only the queries whose flags contain `flag_filter` are run.
    """
    model = Recommender.load(run_directory, device=device)
    inputs = build_inputs(model, num_users=10_000)
    for warm_up in (model.recommend, partial(model.recommend, include_seen=True)):
        warm_up(model.user_ids[0])
    model.similar_items(model.item_ids[0])
    [load_seconds] = time_calls(partial(Recommender.load, run_directory, device=device), repeats=1)
    rows = [{"query": "load", "Python": load_seconds}]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        values = {"USER": model.user_ids[0], "ITEM": model.item_ids[0]}
        for input_name, frame in inputs.items():
            values[input_name] = str(directory / f"{input_name}.csv")
            frame.to_csv(values[input_name], index=False)
        common = [str(run_directory), "--device", device, "--output", str(directory / "result.csv")]
        for flags, query in list_queries(model, inputs).items():
            if flag_filter in flags:
                arguments = common + [values.get(word, word) for word in flags.split()]
                calls = (
                    partial(call_quietly, query),
                    partial(call_quietly, recommend.main, arguments),
                )
                seconds, script_seconds = time_calls(*calls, repeats=1)
                rows.append({"query": flags, "Python": seconds, "recommend.py": script_seconds})
        [save_seconds] = time_calls(partial(model.save, directory / "run"), repeats=1)
    rows.append({"query": "save", "Python": save_seconds})
    if flag_filter in "--all-items":
        multiply = partial(multiply_item_embeddings, model.network.item_embeddings)
        [seconds] = time_calls(multiply, repeats=1)
        rows.append({"query": "the matrix product of --all-items", "Python": seconds})
    return pd.DataFrame(rows)


def print_times(title: str, run_directory: Path, device: str, flag_filter: str) -> None:
    """Print `measure_queries` and, unless they are filtered, the times of the other scripts."""
    print_table(f"Seconds on {title}", measure_queries(run_directory, device, flag_filter))
    if not flag_filter:
        table = pd.DataFrame(time_run_scripts(run_directory)).T.reset_index(names="script")
        print_table(f"Whole processes on {title}, on the CPU", table)


def train_generated_run(num_items: int, run_directory: Path, flags: dict[str, Any]) -> None:
    """Train on a generated log in which every 50 consecutive items share a category."""
    events = generate_interactions(min(50 * num_items, MAX_GENERATED_EVENTS), num_items)
    events = events.set_axis(list(COLUMNS.values()), axis=1)
    events["category"] = events["item_id"] // 50
    call_quietly(Recommender.fit, events, run_directory, **COLUMNS, category="category", **flags)


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("job", choices=("ratios", "queries", "scripts", "tradeoff", "month"))
    add("sources", type=Path, nargs="*", help="run directories, or Online Retail's file")
    add("--items", type=parse_positive_int, nargs="+", default=[400, 100_000])
    add(
        "--filter",
        default="",
        metavar="TEXT",
        help="time only the queries with TEXT in their flags",
    )
    add("--split", choices=("val", "test"), default="test", help="what `tradeoff` scores")
    add("--days", type=parse_positive_int, default=30)
    add("--retrain-every", type=parse_positive_int, default=7, metavar="DAYS")
    add_flags(parser)
    args = parser.parse_args(argv)
    flags = get_given_flags(args)
    device = flags.get("device", "cpu")
    if args.job != "scripts" and not args.sources:
        parser.error(f"{args.job} requires a path")

    if args.job == "ratios":
        rows = [row for path in args.sources for row in measure_ratios(path, device)]
        print_table("Beside implicit's ALS with the same embedding dimension", rows)
    elif args.job == "queries":
        for path in args.sources:
            print_times(str(path), path, device, args.filter)
    elif args.job == "tradeoff":
        for path in args.sources:
            print_table(
                f"Top 10 on the {args.split} events of {path}", measure_tradeoff(path, args.split)
            )
    elif args.job == "month":
        measure_daily_updates(read_retail(args.sources[0]), args.days, args.retrain_every, flags)
    else:
        for num_items in args.items:
            with tempfile.TemporaryDirectory() as name:
                train_generated_run(num_items, Path(name), flags)
                title = f"a generated log of {num_items:,} items"
                print_times(title, Path(name), device, args.filter)


if __name__ == "__main__":
    main()
