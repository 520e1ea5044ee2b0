"""Recommend from a run directory, in external ids.

python recommend.py RUN --user 42
python recommend.py RUN --item "toy story"
python recommend.py RUN --history 1 260 1196
python recommend.py RUN --all-users --output lists.csv
python recommend.py RUN --all-items --only stock.csv --output related.csv
python recommend.py RUN --score-pairs candidates.csv --output scores.csv
python recommend.py RUN --new-events today.csv --save NEW_RUN
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pinsage.data.serving_files import read_catalog_file, read_id_file, read_vector_file
from pinsage.data.update_tables import read_events_file
from pinsage.io.files import add_encoding_flag
from pinsage.io.parsing import DATE_ORDERS
from pinsage.io.writers import write_table
from pinsage.ranking.output_paths import check_output_path, require_empty_directory
from pinsage.ranking.related import METHODS
from pinsage.system.cluster import add_scheduler_flag, connect_to_cluster
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.storage import write_atomically
from recommender import Recommender

USERS_PER_PART = 4096
MAX_PENDING_TASKS = 64
# Each query, with the name of its result file when --output is omitted. None prints the result.
QUERIES = {
    "user": None,
    "history": None,
    "item": None,
    "all_users": "recommendations.csv",
    "histories": "histories_lists.csv",
    "all_items": "related_items.csv",
    "score_pairs": "pair_scores.csv",
    "item_vectors": "item_vectors.csv",
    "user_vectors": "user_vectors.csv",
}
USER_QUERIES = ("user", "history", "all_users", "histories")
ITEM_QUERIES = ("item", "all_items")
LIST_QUERIES = (*USER_QUERIES, *ITEM_QUERIES)
# Each flag that has an effect only beside one of some other flags.
REQUIRED_FLAGS = {
    "only": LIST_QUERIES,
    "exclude": LIST_QUERIES,
    "max_per_category": LIST_QUERIES,
    "popularity_penalty": LIST_QUERIES,
    "titles": (*LIST_QUERIES, "score_pairs", "item_vectors"),
    "explain": USER_QUERIES,
    "related_by": ITEM_QUERIES,
    "with_bias": ("item_vectors", "user_vectors"),
    "scheduler": ("all_users",),
    "new_vectors": ("new_items",),
}
INPUT_FLAGS = ("histories", "score_pairs", "only", "exclude", "new_events", "new_items")


def load_recommender(args: argparse.Namespace) -> Recommender:
    """Load the run, and add any new items and events."""
    model = Recommender.load(args.run, args.approximate, args.device)
    log = model.run.log
    events = read_events_file(args.new_events, log, args.encoding) if args.new_events else None
    if args.new_items:
        items = read_catalog_file(args.new_items, log, model.run.columns, args.encoding)
        vectors = [read_vector_file(path, log, args.encoding) for path in args.new_vectors or ()]
        return model.with_items(items, events, vectors, args.date_order)
    if events is not None:
        return model.with_events(events, args.date_order)
    return model


def read_rule_options(model: Recommender, args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `Recommender.recommend` that the flags for business rules give."""
    options = {
        "max_per_category": args.max_per_category,
        "popularity_penalty": args.popularity_penalty or 0.0,
    }
    for name in ("only", "exclude"):
        if path := getattr(args, name):
            options[name] = read_id_file(path, model.run.log, ["item"], args.encoding)
    return options


def run_query(model: Recommender, args: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """Yield the result of the query in parts, so that a large one need not fit in memory."""
    log = model.run.log
    if args.all_users:
        yield from recommend_all_users(model, args)
    elif args.user_vectors:
        for users in split_users(model):
            yield model.embed_users(users, args.with_bias).reset_index()
    elif args.item_vectors:
        yield model.item_vectors(args.with_bias).reset_index()
    elif args.score_pairs:
        pairs = read_id_file(args.score_pairs, log, ["user", "item"], args.encoding)
        yield model.score_pairs(pairs, args.include_seen)
    elif args.all_items:
        yield model.similar_all(args.k, method=args.related_by, **read_rule_options(model, args))
    elif args.item is not None:
        options = read_rule_options(model, args)
        yield model.similar_items(args.item, args.k, method=args.related_by, **options)
    elif args.histories:
        events = read_events_file(args.histories, log, args.encoding)
        options = read_rule_options(model, args) | {"explain": args.explain}
        yield model.recommend_histories(
            events, args.k, args.include_seen, args.date_order, **options
        )
    else:
        options = read_rule_options(model, args) | {"explain": args.explain}
        yield model.recommend(args.user, args.history, args.k, args.include_seen, **options)


def split_users(model: Recommender) -> list[slice]:
    starts = range(0, len(model.user_ids), USERS_PER_PART)
    return [slice(start, start + USERS_PER_PART) for start in starts]


def bind_all_users_query(
    model: Recommender, args: argparse.Namespace
) -> Callable[..., pd.DataFrame]:
    """Return `model.recommend_all` with all arguments but `users`. Filters are parsed only once."""
    options = read_rule_options(model, args)
    for name in ("only", "exclude"):
        options[name] = model.parse_filter(options.get(name), name)
    return functools.partial(
        model.recommend_all, args.k, args.include_seen, explain=args.explain, **options
    )


def recommend_all_users(model: Recommender, args: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """Yield all users' lists in order, computed here or by the workers of `--scheduler`."""
    parts = split_users(model)
    recommend_part = bind_all_users_query(model, args)
    with connect_to_cluster(args.scheduler) as client:
        if not client:
            yield from map(recommend_part, parts)
            return
        task = functools.partial(recommend_on_worker, client.id, freeze_arguments(args))
        for start in range(0, len(parts), MAX_PENDING_TASKS):
            yield from client.gather(client.map(task, parts[start : start + MAX_PENDING_TASKS]))


def freeze_arguments(args: argparse.Namespace) -> tuple[tuple[str, Any], ...]:
    """Return `args` in hashable form, with absolute paths for a worker's working directory."""

    def freeze_value(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(freeze_value, value))
        return value.resolve() if isinstance(value, Path) else value

    return tuple((name, freeze_value(value)) for name, value in vars(args).items())


@functools.lru_cache(maxsize=1)
def load_worker_query(
    job_id: str, arguments: tuple[tuple[str, Any], ...]
) -> Callable[..., pd.DataFrame]:
    """Load the run once per worker. `job_id` keeps a later job from reusing stale files."""
    args = argparse.Namespace(**dict(arguments))
    return bind_all_users_query(load_recommender(args), args)


def recommend_on_worker(
    job_id: str, arguments: tuple[tuple[str, Any], ...], users: slice
) -> pd.DataFrame:
    return load_worker_query(job_id, arguments)(users)


def write_run_and_output(
    model: Recommender, frames: Iterator[pd.DataFrame], run_directory: Path, output_path: Path
) -> None:
    """Save the run and write the result, or else neither."""
    run_directory = run_directory.resolve()
    target = output_path.resolve()
    is_written = False
    try:
        with write_atomically(run_directory) as temporary_directory:
            model.save(temporary_directory)
            if target.is_relative_to(run_directory):
                write_table(temporary_directory / target.relative_to(run_directory), frames)
            else:
                write_table(output_path, frames)
                is_written = True
    except OSError:
        if is_written:  # only the rename of the run failed
            output_path.unlink()
        raise


def print_list(frame: pd.DataFrame) -> None:
    if frame.empty:
        print("there is no item left to recommend; check --only, --exclude and --include-seen")
        return
    table = frame.drop(columns="title", errors="ignore")
    lines = table.to_string(index=False, float_format="%.3f").splitlines()
    if "title" in frame:  # left-aligned, and without characters that control a terminal
        titles = ["title", *frame["title"].str.replace(r"[\x00-\x1f\x7f]", " ", regex=True)]
        lines = [f"{line}  {title}" for line, title in zip(lines, titles, strict=True)]
    print(*lines, sep="\n")


def build_parser() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run directory")
    file_options: dict[str, Any] = {"type": Path, "metavar": "FILE"}

    add = parser.add_argument_group("queries (one; --user and --history combine)").add_argument
    add("--user", metavar="ID", help="a list for this user")
    add("--history", metavar="ID", nargs="+", help="a list for these items, oldest first")
    add("--item", metavar="ID", help="the items related to this id or title")
    add("--all-users", action="store_true", help="every user's list")
    add("--histories", **file_options, help="a list for each anonymous user in this event log")
    add("--all-items", action="store_true", help="every item's related items")
    add("--score-pairs", **file_options, help="the score of each user_id and item_id in this file")
    add("--item-vectors", action="store_true", help="every item's embedding")
    add("--user-vectors", action="store_true", help="every user's query embedding")

    add = parser.add_argument_group("lists").add_argument
    add("-k", type=parse_positive_int, default=10, help="the length of a list (default: 10)")
    add("--include-seen", action="store_true", help="also list the items of the user's history")
    add("--only", **file_options, help="list only these items: item_id, [user_id]")
    add("--exclude", **file_options, help="list none of these items: item_id, [user_id]")
    add("--max-per-category", nargs=2, metavar=("COLUMN", "N"), help="list at most N per label")
    add(
        "--popularity-penalty",
        type=float,
        metavar="X",
        help="1 halves the mean popularity of the lists",
    )
    add("--related-by", choices=METHODS, help="the score of related items (default: the run's)")
    add("--explain", action="store_true", help="add a column that says why each item is listed")

    add = parser.add_argument_group("updates").add_argument
    add("--new-events", **file_options, help="events to add, with the training log's columns")
    add("--new-items", **file_options, help="new items, or the whole catalog, with their features")
    add("--new-vectors", **file_options, action="append", help="once for each --vectors of the run")
    add("--save", type=Path, metavar="DIR", help="write the updated run to this new directory")

    add = parser.add_argument
    add("--output", **file_options, help="a .csv, .tsv or .parquet file to write")
    add("--titles", action="store_true", help="add the items' titles to a file of many lists")
    add("--with-bias", action="store_true", help="add the column `bias` to item or user vectors")
    add("--date-order", choices=DATE_ORDERS, help="for dates such as 01/02/2024")
    add("--device", default="cpu", help="where to score: cpu, cuda or cuda:N (default: cpu)")
    add("--approximate", action="store_true", help="search the index that approximate.py built")
    add_encoding_flag(parser)
    add_scheduler_flag(parser)
    return parser


def format_flags(names: Sequence[str], separator: str) -> str:
    return separator.join("--" + name.replace("_", "-") for name in names)


def parse_arguments(argv: Arguments) -> argparse.Namespace:
    """Parse and check the flags. `args.queries` is added, and `args.output` gets its default."""
    parser = build_parser()
    args = parser.parse_args(argv)
    given = {name for name, value in vars(args).items() if value is not None and value is not False}
    args.queries = [name for name in QUERIES if name in given]
    if len(args.queries) > 1 and args.queries != ["user", "history"]:
        parser.error(f"{format_flags(args.queries, ' and ')} cannot be combined")
    if not args.queries and (args.output or not args.save):
        parser.error(f"expected a query ({format_flags(list(QUERIES), ', ')}) or --save alone")
    for name, required_names in REQUIRED_FLAGS.items():
        if name in given and given.isdisjoint(required_names):
            parser.error(
                f"{format_flags([name], '')} requires {format_flags(required_names, ' or ')}"
            )

    if args.max_per_category:
        column, limit = args.max_per_category
        if not limit.isdecimal() or int(limit) < 1:
            parser.error(f"--max-per-category: N must be an integer of at least 1, got {limit!r}")
        args.max_per_category = (column, int(limit))
    default_name = QUERIES[args.queries[0]] if args.queries else None
    if default_name and not args.output:
        args.output = (args.save or args.run) / default_name
    return args


@handle_cli_errors
def main(argv: Arguments) -> None:
    args = parse_arguments(argv)
    if args.save:
        require_empty_directory(args.save)
    if args.output:
        input_paths = [*(getattr(args, name) for name in INPUT_FLAGS), *(args.new_vectors or ())]
        check_output_path(args.output, filter(None, input_paths), args.save)

    model = load_recommender(args)
    frames = run_query(model, args) if args.queries else iter(())
    if args.titles:
        frames = map(model.titled, frames)
    if args.output and args.save:
        write_run_and_output(model, frames, args.save, args.output)
    elif args.output:
        write_table(args.output, frames)
    else:
        lists = list(frames)  # before the run is saved, so that a failed query leaves none
        if args.save:
            model.save(args.save)
        for frame in lists:
            print_list(frame)
    for path in filter(None, (args.save, args.output)):
        print(f"wrote {path}")


if __name__ == "__main__":
    import recommend  # so that a cluster's workers find the functions under their module's name

    recommend.main()
