"""Time the scripts, and a training step beside plain DGL and beside its roofline bound.

    python -m benchmarks.speed ./ml-1m [--rows 20000 ...] [training flags]

The small input and the CSV files are generated. benchmarks/serving.py times recommending, and
benchmarks/scale.py goes on to a million items.
"""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain_dgl
from benchmarks.generate import generate_interactions, write_movielens
from benchmarks.harness import (
    create_step_runner,
    create_untrained_trainer,
    format_flags,
    print_table,
    time_calls,
    time_run_scripts,
    time_script,
)
from pinsage.data.dataset import Dataset, load_dataset
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.hardware import configure_malloc, has_bfloat16
from pinsage.training.config import add_flags, get_given_flags

OPTIMIZER_PASSES = 7  # AdamW reads four tensors of each parameter's size, and writes three


def time_scripts(movielens: Path, output_directory: Path, flags: dict[str, Any]) -> pd.DataFrame:
    """Return the seconds and peak memory of each script, as a whole process."""
    run_directory = output_directory / "run"
    commands: dict[str, list[Any]] = {
        "process_movielens1m.py": [movielens, output_directory],
        "model.py": [output_directory, "--run-dir", run_directory, *format_flags(flags)],
    }
    results = {script: time_script(script, *commands[script]) for script in commands}
    return pd.DataFrame(results | time_run_scripts(run_directory)).T


def time_preprocessing(row_count: int, directory: Path) -> dict[str, float]:
    """Time process_interactions.py on a generated CSV file."""
    generate_interactions(row_count, row_count // 50).to_csv(directory / "log.csv", index=False)
    columns = ("--user", "user", "--item", "item", "--time", "time")
    return {"rows": row_count} | time_script(
        "process_interactions.py", directory / "log.csv", directory, *columns
    )


def compare_with_plain_dgl(dataset: Dataset) -> dict[str, float]:
    """Return the steps per second of `--preset example`, here and in plain DGL."""
    step_count = 250
    steps = create_untrained_trainer(dataset, preset="example").run_steps(range(20_000))
    reference = create_untrained_trainer(dataset, preset="example")
    plain_steps = plain_dgl.run_steps(reference.model, reference.run)
    seconds, plain_seconds = time_calls(
        create_step_runner(steps, step_count), create_step_runner(plain_steps, step_count)
    )
    return {
        "steps per second": step_count / seconds,
        "plain DGL": step_count / plain_seconds,
        "ratio": plain_seconds / seconds,
    }


def compare_with_roofline(dataset: Dataset, preset: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Time a step beside its bound: its matrix products at the best measured rate, plus its traffic.

    The traffic is one write and one read of what the backward pass needs, and the optimizer's passes.
    """
    step_count = 20
    trainer = create_untrained_trainer(dataset, **flags | {"preset": preset})
    steps = trainer.run_steps(range(200))
    saved_bytes = {}

    def record_saved_tensor(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor)
    with FlopCounterMode(display=False) as counter, hooks:
        next(steps)
    flops = counter.get_total_flops()
    parameter_bytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    traffic = 2 * sum(saved_bytes.values()) + OPTIMIZER_PASSES * parameter_bytes

    use_bfloat16 = trainer.config.mixed_precision and has_bfloat16(trainer.device)
    square = torch.ones(2048, 2048, dtype=torch.bfloat16 if use_bfloat16 else torch.float32)
    source, target = torch.ones(2, 1 << 25)
    steps_seconds, product_seconds, copy_seconds = time_calls(
        create_step_runner(steps, step_count), lambda: square @ square, lambda: target.copy_(source)
    )
    bound = flops / (2 * 2048**3) * product_seconds + traffic / (2 * source.nbytes) * copy_seconds
    return {
        "preset": preset,
        "GFLOP": flops / 1e9,
        "MB moved": traffic / 1e6,
        "bound ms": 1000 * bound,
        "step ms": 1000 * steps_seconds / step_count,
        "ratio": steps_seconds / step_count / bound,
    }


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("movielens", type=Path, help="a directory of MovieLens files")
    parser.add_argument(
        "--rows",
        type=parse_positive_int,
        nargs="+",
        default=[20_000, 1_000_000, 10_000_000],
        help="of the CSV files",
    )
    add_flags(parser)
    args = parser.parse_args(argv)
    flags = get_given_flags(args)
    configure_malloc()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_movielens(directory / "generated")
        sources = {"small": directory / "generated", "MovieLens": args.movielens}
        tables = {
            size: time_scripts(source, directory / size, flags) for size, source in sources.items()
        }
        print_table("Whole processes", pd.concat(tables, axis=1).reset_index(names="script"))
        rows = [time_preprocessing(row_count, directory) for row_count in args.rows]
        print_table("process_interactions.py on a CSV file", rows)

        dataset = load_dataset(directory / "MovieLens")
        print_table("--preset example", [compare_with_plain_dgl(dataset)])
        bounds = [compare_with_roofline(dataset, preset, flags) for preset in ("default", "best")]
        print_table("A step beside its roofline bound", bounds)


if __name__ == "__main__":
    main()
