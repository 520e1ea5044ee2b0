"""Time to accuracy: plot test hit@10 by wall time, for PinSAGE and for SASRec.

    python -m benchmarks.race OUT sasrec.json [--steps 60 120 ...] [--picture FILE] [training flags]

OUT is MovieLens-1M, preprocessed with --keep-row-order, and sasrec.json is from
benchmarks/sasrec.py. Each of PinSAGE's points is a whole `model.py` process in float32, with its
imports and evaluation, and is cached in OUT/results. SASRec's points count only its training.
"""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness import print_table
from benchmarks.results import collect_results
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.storage import load_json
from pinsage.training.config import add_flags, get_given_flags

DEFAULT_STEP_COUNTS = [60, 90, 120, 180, 300, 600]


def measure_point(
    dataset_directory: Path, flags: dict[str, Any], step_count: int, seed_count: int
) -> dict[str, float]:
    """Return the mean times and test hit@10 of runs with `step_count` steps."""
    overrides = {
        "mixed_precision": False,
        "num_epochs": 1,
        "batches_per_epoch": step_count,
        "k": 10,
    }
    results = collect_results(dataset_directory, flags | overrides, seed_count)
    means = results.mean(numeric_only=True)
    return {
        "steps": step_count,
        "seconds": means["seconds"],
        "training seconds": means["train_seconds"],
        "hit@10": means["test.hit@10"],
    }


def plot_curves(curves: dict[str, pd.DataFrame], target_hit_rate: float, path: Path) -> None:
    """Plot the columns "seconds" and "hit@10" of each of `curves`, and save the image."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(points["seconds"], points["hit@10"], "o-", markersize=4, label=name)
    axes.axhline(target_hit_rate, color="gray", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds, in float32", xscale="log")
    axes.set(ylabel="test hit@10 on MovieLens-1M", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("dataset_directory", type=Path, help="MovieLens-1M, preprocessed with --keep-row-order")
    add("sasrec", type=Path, help="the JSON file of SASRec's points")
    add("--steps", type=parse_positive_int, nargs="+", default=DEFAULT_STEP_COUNTS)
    add("--seeds", type=parse_positive_int, default=1, help="runs for each point, from --seed up")
    add("--picture", type=Path, default=Path("docs/speed.png"))
    add_flags(parser)
    args = parser.parse_args(argv)
    sasrec = load_json(args.sasrec)
    target_hit_rate = sasrec["target"]
    pinsage_points = [
        measure_point(args.dataset_directory, get_given_flags(args), step_count, args.seeds)
        for step_count in sorted(args.steps)
    ]
    print_table("PinSAGE", pinsage_points)

    curves = {
        "PinSAGE, whole process": pd.DataFrame(pinsage_points),
        "RecTools' SASRec, training alone": pd.DataFrame(sasrec["points"]),
    }
    plot_curves(curves, target_hit_rate, args.picture)
    seconds_to_target = {
        name: points["seconds"][points["hit@10"] >= target_hit_rate].min()
        for name, points in curves.items()
    }
    pinsage_seconds, sasrec_seconds = seconds_to_target.values()
    print_table(
        f"Seconds to hit@10 {target_hit_rate}, or blank if it was not reached",
        [seconds_to_target | {"ratio": sasrec_seconds / pinsage_seconds}],
    )


if __name__ == "__main__":
    main()
