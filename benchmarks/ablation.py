"""Measure what each part of the model contributes, by changing one setting at a time.

    python -m benchmarks.ablation OUT [OUT ...] [--presets] [--only NAME ...] [training flags]

Results are cached in OUT/results, so an interrupted command resumes. Delete that directory after
changing the code.
"""

from pathlib import Path
from typing import Any

from benchmarks.harness import print_table
from benchmarks.results import collect_results
from pinsage.data.dataset import load_dataset
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.training.config import (
    DatasetStatistics,
    add_flags,
    get_flag_fields,
    get_given_flags,
    resolve_config,
)

ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "no blend": {"blend": False},
    "no content neighbors": {"lookalikes": False},
    "mean pooling": {"pooling": "mean"},
    "max pooling": {"pooling": "max"},
    "3 neighbors": {"num_neighbors": 3},
    "30 neighbors": {"num_neighbors": 30},
    "0 layers": {"num_layers": 0},
    "1 layer": {"num_layers": 1},
    "3 layers": {"num_layers": 3},
    "hard negatives": {"hard_negatives": 3},
    "mean hinge": {"loss": "hinge"},
    "sampled softmax": {"loss": "softmax"},
    "co-interaction pairs": {"pairs": "co-interaction"},
    "latest query": {"query": "latest"},
    "target edges kept": {"cut_leaks": False},
    "no ID embeddings": {"id_vectors": False},
    "no ID embeddings, 0 layers": {"id_vectors": False, "num_layers": 0},
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "query latest": {"query": "latest"},
    **{f"preset {name}": {"preset": name} for name in ("example", "paper", "best")},
}
METRICS_KEYS = ("val", "val-network", "test", "test-network")


def run_ablations(
    dataset_directory: Path,
    flags: dict[str, Any],
    changes: dict[str, dict[str, Any]],
    metric: str,
    num_seeds: int,
) -> list[dict[str, Any]]:
    """Return a row of means over the seeds for each of the named `changes` to `flags`."""
    rows = []
    for name, change in changes.items():
        runs = collect_results(dataset_directory, flags | change, num_seeds)
        row: dict[str, Any] = {"change": name}
        for key in METRICS_KEYS:
            if f"{key}.{metric}" in runs:
                row[key] = runs[f"{key}.{metric}"].mean()
        row["test sd"] = runs[f"test.{metric}"].std()
        row["seconds"] = runs["seconds"].mean()
        row["max seconds"] = runs["seconds"].max()
        row["peak GB"] = runs["peak GB"].mean()
        rows.append(row)
    return rows


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("datasets", type=Path, nargs="+", help="dataset directories")
    add("--presets", action="store_true", help="compare the presets instead")
    add("--only", nargs="+", metavar="NAME", help='some of the rows, such as default "0 layers"')
    add("--seeds", type=parse_positive_int, default=3, help="how many, counting from --seed")
    add_flags(parser)
    args = parser.parse_args(argv)
    given_flags = get_given_flags(args)
    all_changes = PRESETS if args.presets else ABLATIONS
    if unknown := set(args.only or ()) - all_changes.keys():
        parser.error(f"--only got {min(unknown)!r}, expected one of: {'; '.join(all_changes)}")
    changes = {name: all_changes[name] for name in args.only or all_changes}

    for dataset_directory in args.datasets:
        statistics = DatasetStatistics.from_log(load_dataset(dataset_directory).log)
        config = resolve_config(given_flags, statistics)
        # Passing every default keeps a change such as `--query latest` from implying others.
        defaults = {field.name: getattr(config, field.name) for field in get_flag_fields()}
        flags = given_flags if args.presets else defaults | given_flags
        metric = f"hit@{config.k}"
        rows = run_ablations(dataset_directory, flags, changes, metric, args.seeds)
        print_table(f"{dataset_directory}: {metric}, means of {args.seeds} whole processes", rows)


if __name__ == "__main__":
    main()
