"""Time whole runs by stage, after imports. Each stage is printed as it ends.

    python -m benchmarks.gpu OUT [--presets default best] [--seeds 3] [training flags]

The default device is cuda:0. The first run also pays for starting CUDA and loading its kernels.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import train
from benchmarks.harness import print_table
from pinsage.system.console import Arguments, Parser, handle_cli_errors, logger, parse_positive_int
from pinsage.system.hardware import configure_malloc, find_device
from pinsage.system.storage import load_json
from pinsage.training.config import PRESETS, add_flags, get_given_flags

# The functions of train.py that are timed, by the name of their stage.
STAGES = {
    "load": "load_dataset",
    "features": "encode_items",
    "walks and model": "create_trainer",
    "steps": "train_epoch",
    "validation": "validate",
    "ensemble": "fit_ensemble",
    "test": "evaluate_model",
    "save": "save_model",
}


def time_stage(
    stage: str, function: Callable[..., Any], seconds: dict[str, float], device: torch.device
) -> Callable[..., Any]:
    """Wrap `function` so that each call adds its wall time to `seconds[stage]`."""

    def timed_function(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        duration = time.perf_counter() - start_time
        seconds[stage] += duration
        print(f"{stage} {duration:.2f}", end="; ", flush=True)
        return result

    return timed_function


def time_run(
    dataset_directory: Path, flags: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """Train once, and return the seconds of each stage and of the whole, with the test metrics."""
    seconds: dict[str, float] = defaultdict(float)
    with ExitStack() as stack:
        run_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for stage, name in STAGES.items():
            stack.enter_context(
                patch.object(train, name, time_stage(stage, getattr(train, name), seconds, device))
            )
        start_time = time.perf_counter()
        train.train(dataset_directory, run_directory, **flags)
        total_seconds = time.perf_counter() - start_time
        metrics = load_json(run_directory / "metrics.json")
        k = load_json(run_directory / "config.json")["k"]
    print(f"total {total_seconds:.2f}", flush=True)
    row = {"total": total_seconds, **seconds, "epochs": len(metrics["epochs"])}
    row |= {name: metrics["test"][f"{name}@{k}"] for name in ("hit", "recall", "ndcg")}
    if device.type == "cuda":
        row["GPU GB"] = torch.cuda.max_memory_reserved(device) / 1e9
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return row


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("dataset", type=Path, help="a dataset directory")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["default", "best"])
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="counting from --seed")
    add_flags(parser)
    args = parser.parse_args(argv)
    flags: dict[str, Any] = {"device": "cuda:0", "seed": 0} | get_given_flags(args)
    device = find_device(flags["device"])
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    logger.setLevel("WARNING")
    configure_malloc()
    for preset in args.presets:
        seeds = range(flags["seed"], flags["seed"] + args.seeds)
        rows = [
            time_run(args.dataset, flags | {"preset": preset, "seed": seed}, device)
            for seed in seeds
        ]
        print_table(f"--preset {preset} on {device_name}: seconds, then test metrics", rows)


if __name__ == "__main__":
    main()
