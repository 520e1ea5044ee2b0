"""Plot one run, or compare several.

    python report.py RUN [--item "toy story"] [--category genre]
    python report.py RUN RUN ... [--output table.csv]

One run gets its learning curves, a map of its item embeddings and one item's neighborhood. Several
get a table of the settings that differ and of the metrics, and overlaid learning curves.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from baselines import fit_baselines
from evaluation import evaluate
from pinsage.io.writers import write_table
from pinsage.ranking import plots
from pinsage.ranking.baseline_scorers import list_baselines
from pinsage.ranking.comparison import (
    RunGroup,
    RunSummary,
    build_comparison_table,
    format_comparison,
    group_runs,
    load_run_summary,
)
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.run import Run
from pinsage.system.console import Arguments, Parser, handle_cli_errors, logger
from pinsage.training.run_directory import is_unfinished_run, reject_run_file
from recommender import Recommender

IMAGE_SUFFIXES = (".png", ".pdf", ".svg")


def load_finished_runs(directories: list[Path]) -> list[RunSummary]:
    """Load each distinct run. Unfinished ones are skipped, unless all are."""
    directories = list({directory.resolve(): directory for directory in directories}.values())
    unfinished_directories = list(filter(is_unfinished_run, directories))
    if unfinished_directories != directories:
        for directory in unfinished_directories:
            logger.warning("skipping %s, which did not finish", directory)
            directories.remove(directory)
    return [load_run_summary(directory) for directory in directories]


def evaluate_baselines(run: Run, epochs: list[dict]) -> dict[str, float]:
    """Return each baseline's NDCG on the validation sample that `epochs` were scored on."""
    if "val" not in epochs[0] or run.config.train_on_all:
        return {}
    k = run.config.k
    evaluation_set = EvaluationSet.from_log(run.log, "val").sample(epochs[0]["val"]["users"])
    names = ["popularity", *(baseline.name for baseline in list_baselines(run.log, False))]
    return {
        name: evaluate(scorer, evaluation_set, k)[f"ndcg@{k}"]
        for name, _, scorer in fit_baselines(run.log, "val", "new", k, names)
    }


def get_item_names(items: pd.DataFrame) -> pd.Series:
    """Return each item's title, or its id if it has none."""
    titles = items.get("title", items["item_id"])
    return titles.where(titles.notna() & (titles != ""), items["item_id"])


def plot_run(group: RunGroup, args: argparse.Namespace) -> dict[Path, Figure]:
    """Plot the only run of `group`, and return the figures by their paths."""
    directory = group.runs[0].directory
    recommender = Recommender.load(directory)
    run = recommender.run
    item_names = get_item_names(recommender.items)
    item_embeddings = recommender.network.item_embeddings.numpy()
    if args.item is None:
        item = int(run.log.count_degrees().argmax())
    else:
        item = recommender.find_item(args.item)
    item_map = plots.plot_item_map(run, item_embeddings, item_names, args.category)
    baseline_ndcgs = evaluate_baselines(run, recommender.metrics["epochs"])
    curves_path = args.plot or directory / "learning_curves.png"
    return {
        directory / "item_map.png": item_map,
        directory / "neighborhood.png": plots.plot_neighborhood(run, item_names, item),
        curves_path: plots.plot_learning_curves([group], baseline_ndcgs),
    }


def plot_comparison(groups: list[RunGroup], args: argparse.Namespace) -> dict[Path, Figure]:
    """Overlay the learning curves of `groups`, and return the figure by its path."""
    table_path = args.output or Path("comparison")
    path = args.plot or table_path.with_name(f"{table_path.stem}_curves.png")
    return {path: plots.plot_learning_curves(groups)}


def parse_arguments(argv: Arguments) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run directory")
    add("--output", type=Path, metavar="FILE", help="write the table as .csv, .tsv or .parquet")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="write the learning curves here, as .png, .pdf or .svg (default: into a single run; "
        "for several, NAME_curves.png beside --output NAME.csv, or comparison_curves.png)",
    )
    add(
        "--item",
        metavar="ID",
        help="plot this id's or title's neighborhood (default: the top item)",
    )
    add("--category", metavar="COL", help="the item column that colors the map")
    args = parser.parse_args(argv)
    for flag, value in (("--item", args.item), ("--category", args.category)):
        if value is not None and len(args.runs) > 1:
            parser.error(f"{flag} requires a single run, got {len(args.runs)}")
    if args.plot and args.plot.suffix.lower() not in IMAGE_SUFFIXES:
        parser.error(f"--plot must end in one of {', '.join(IMAGE_SUFFIXES)}, got {args.plot}")
    if args.output:
        reject_run_file(args.output, "--output")
    return args


@handle_cli_errors
def main(argv: Arguments) -> None:
    args = parse_arguments(argv)
    groups = group_runs(load_finished_runs(args.runs))
    with plots.use_plot_style():
        if len(args.runs) == 1:
            figures = plot_run(groups[0], args)
        else:
            figures = plot_comparison(groups, args)
        if args.output:
            write_table(args.output, [build_comparison_table(groups)])
        print(format_comparison(groups), end="\n\n")
        if args.output:
            print(f"wrote {args.output}")
        for path, figure in figures.items():
            plots.save_figure(figure, path)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
