"""What the benchmarks share: timing calls and processes, and printing tables."""

import contextlib
import io
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from pinsage.data.dataset import Dataset
from pinsage.system.distributed import DistributedContext
from pinsage.system.hardware import find_device
from pinsage.training.config import DatasetStatistics, format_flag, resolve_config
from train import Trainer, create_trainer

T = TypeVar("T")
ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEP_COUNT = 5
# A child inherits its parent's peak memory, so this small process starts the script and reports.
LAUNCHER_SOURCE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def call_quietly(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call `function` and discard what it writes to standard output."""
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments, **keywords)


def time_calls(*calls: Callable[[], object], repeats: int = 5) -> list[float]:
    """Return the median wall time of each of `calls`, in seconds.

    The calls are interleaved, so that a drift in the machine's speed affects all of them equally.
    """
    durations: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, call_durations in zip(calls, durations, strict=True):
            start_time = time.perf_counter()
            call()
            call_durations.append(time.perf_counter() - start_time)
    return [statistics.median(call_durations) for call_durations in durations]


def time_script(script: str, *arguments: object) -> dict[str, float]:
    """Run `script`, and return the "seconds" and "peak GB" of its process, imports included."""
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    start_time = time.perf_counter()
    maxrss = subprocess.check_output([sys.executable, "-c", LAUNCHER_SOURCE, *command])
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "peak GB": int(maxrss) * MAXRSS_UNIT_BYTES / 1e9}


def time_run_scripts(run_directory: Path) -> dict[str, dict[str, float]]:
    """Return `time_script` of each script but recommend.py that reads a run, on a copy of it."""
    with tempfile.TemporaryDirectory() as name:
        copy = shutil.copytree(run_directory, Path(name) / "run")
        commands = {
            "evaluation.py": [copy],
            "baselines.py": [copy],
            "inference.py": [copy, Path(name) / "vectors.npy"],
            "approximate.py": [copy],
            "report.py": [copy],
        }
        return {script: time_script(script, *commands[script]) for script in commands}


def format_flags(config_fields: dict[str, Any]) -> list[str]:
    """Format fields of `Config` as command-line arguments."""
    arguments = []
    for name, value in config_fields.items():
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            arguments.append(f"{format_flag(name)}={','.join(map(str, value))}")
        else:
            arguments.append(f"{format_flag(name)}={value}")
    return arguments


def print_table(title: str, rows: pd.DataFrame | list[dict[str, Any]]) -> None:
    """Print `rows` under `title`, with four significant digits."""
    table = pd.DataFrame(rows).to_string(index=False, float_format="%.4g", na_rep="")
    print(f"\n{title}\n{table}", flush=True)


def create_untrained_trainer(dataset: Dataset, **flags: Any) -> Trainer:
    """Create the trainer that `train(..., **flags)` would start from."""
    config = resolve_config(flags, DatasetStatistics.from_log(dataset.log))
    return create_trainer(dataset, config, find_device(config.device), DistributedContext())


def create_step_runner(steps: Iterator[object], step_count: int) -> Callable[[], object]:
    """Run a few warm-up `steps` now, and return a function that runs the next `step_count`."""
    list(islice(steps, WARMUP_STEP_COUNT))
    return lambda: list(islice(steps, step_count))
