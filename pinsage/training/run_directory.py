"""Claim a run directory for one training, or find the run to resume.

A run never overwrites a file that it did not write. `metrics.json` marks a run as finished, and
`checkpoint.pt` marks an unfinished one that has completed an epoch.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pinsage.system.checksums import compute_file_checksum
from pinsage.system.console import InputError, format_preview
from pinsage.system.distributed import DistributedContext
from pinsage.system.locks import lock_directory
from pinsage.system.storage import load_json, save_json, wrap_content_errors
from pinsage.system.upgrade import FORMAT_VERSION, upgrade_config
from pinsage.training.config import Config, format_flag

MAY_CHANGE_ON_RESUME = ("device", "num_workers")
# What training, approximate.py and report.py write into a run, besides config.json and metrics.json.
RUN_FILE_NAMES = (
    "checkpoint.pt",
    "data.pt",
    "weights.pt",
    "item_embeddings.npy",
    "user_embeddings.npy",
    "users.parquet",
    "items.parquet",
    "index.faiss",
    "related.faiss",
    "index.json",
    "item_map.png",
    "learning_curves.png",
    "neighborhood.png",
)
# Distinguishes the config.json of a run that stopped in its first epoch from a user's own.
CONFIG_MARKER_NAME = ".config-checksum"


def list_numbered_runs(parent_directory: Path) -> list[Path]:
    """List the entries of `parent_directory` whose names are numbers, in numeric order."""
    paths = [path for path in parent_directory.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: int(path.name))


def _create_numbered_directory(parent_directory: Path) -> Path:
    parent_directory.mkdir(parents=True, exist_ok=True)
    last_number = max((int(path.name) for path in list_numbered_runs(parent_directory)), default=0)
    numbers = itertools.count(last_number + 1)
    while True:
        directory = parent_directory / f"{next(numbers):03d}"
        with suppress(FileExistsError):  # a concurrent run took this number
            directory.mkdir()
            return directory


@contextmanager
def claim_run_directory(requested_directory: Path | None, parent_directory: Path) -> Iterator[Path]:
    """Create and lock `requested_directory`, or else the next numbered one in `parent_directory`.

    A directory that this call creates is removed again if the block leaves it empty.
    """
    is_new = requested_directory is None or not requested_directory.exists()
    directory = requested_directory or _create_numbered_directory(parent_directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with lock_directory(directory):
            if (directory / "metrics.json").exists():
                raise InputError(
                    f"{directory} holds a metrics.json, and a finished run is never overwritten; "
                    "choose another --run-dir"
                )
            yield directory
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty
                directory.rmdir()


def reject_existing_files(directory: Path, file_names: Iterable[str]) -> None:
    """Raise `InputError` if `directory` holds any of `file_names`, which a run is about to write."""
    existing_names = [name for name in file_names if os.path.lexists(directory / name)]
    if existing_names:
        raise InputError(
            f"{directory} already holds {format_preview(existing_names)}, which the run would "
            "overwrite; choose another --run-dir"
        )


def reject_run_file(path: Path, flag: str) -> None:
    """Raise `InputError` if `path`, the value of `flag`, is the name of one of a run's own files."""
    for candidate in (path, path.resolve()):  # the run's file, or `path`, may be a symbolic link
        directory = candidate.parent
        is_run = (directory / "data.pt").exists() or (directory / "checkpoint.pt").exists()
        if is_run and candidate.name.lower() in ("config.json", "metrics.json", *RUN_FILE_NAMES):
            raise InputError(
                f"{flag} {path} would overwrite a file of that run; choose another name"
            )


def is_unfinished_run(directory: Path) -> bool:
    """Return whether a run has started in `directory`, and has not finished."""
    return (directory / "config.json").exists() and not (directory / "metrics.json").exists()


@contextmanager
def open_run_directory(
    requested_directory: Path | None,
    dataset_directory: Path,
    config: Config,
    context: DistributedContext,
    resume: bool,
) -> Iterator[Path]:
    """Claim a run directory on rank 0, write `config` into it, and yield it on every rank.

    If a new run raises `InputError` before its first checkpoint, nothing is left behind.

    Args:
        requested_directory: `--run-dir`, or None for a new one in `dataset_directory / "runs"`.
        resume: Whether `requested_directory` comes from `find_unfinished_run`.
    """
    if not context.is_main_process:
        yield context.broadcast_object(Path())
        return
    with claim_run_directory(requested_directory, dataset_directory / "runs") as directory:
        _check_run_files(directory, resume)
        config_path = directory / "config.json"
        marker_path = directory / CONFIG_MARKER_NAME
        save_json(config_path, asdict(config))
        save_json(marker_path, compute_file_checksum(config_path))
        try:
            yield context.broadcast_object(directory)
        except InputError:
            if not resume and not _has_progress(directory):
                config_path.unlink()
            raise
        finally:
            if _has_progress(directory) or not config_path.exists():
                marker_path.unlink(missing_ok=True)


def _has_progress(directory: Path) -> bool:
    return (directory / "checkpoint.pt").exists() or (directory / "metrics.json").exists()


def _check_run_files(directory: Path, resume: bool) -> None:
    """Raise `InputError` if training in `directory` would overwrite another run or a user's file."""
    config_path = directory / "config.json"
    if config_path.exists() and (directory / "checkpoint.pt").exists():
        if resume:
            return
        raise InputError(
            f"{directory} holds an unfinished run; add --resume, or choose another --run-dir"
        )
    marker_path = directory / CONFIG_MARKER_NAME
    is_own_config = resume or (
        config_path.exists()
        and marker_path.exists()
        and load_json(marker_path) == compute_file_checksum(config_path)
    )
    file_names = RUN_FILE_NAMES if is_own_config else ("config.json", *RUN_FILE_NAMES)
    reject_existing_files(directory, file_names)


def load_config(run_directory: Path, version: int = FORMAT_VERSION) -> Config:
    """Load the hyperparameters of a run that was stored in format `version`."""
    path = run_directory / "config.json"
    with wrap_content_errors(path):
        return Config(**upgrade_config(load_json(path), version))


def find_unfinished_run(
    requested_directory: Path | None, dataset_directory: Path, flags: dict[str, Any]
) -> tuple[Path, Config]:
    """Return the run to resume, and the hyperparameters that it started with.

    Args:
        requested_directory: `--run-dir`, or None for the dataset's latest unfinished run.
        flags: The given fields of `Config`. Only those in `MAY_CHANGE_ON_RESUME` may differ.
    """
    parent_directory = dataset_directory / "runs"
    if requested_directory:
        candidates = [requested_directory]
    else:
        candidates = list_numbered_runs(parent_directory)
    unfinished_directories = list(filter(is_unfinished_run, candidates))
    if not unfinished_directories:
        raise InputError(
            f"{requested_directory or parent_directory}: there is no unfinished run to resume"
        )
    directory = unfinished_directories[-1]
    config = load_config(directory)
    for name, value in flags.items():
        stored_value = getattr(config, name)
        if name not in MAY_CHANGE_ON_RESUME and value != stored_value:
            raise InputError(
                f"{directory} started with {format_flag(name)} {json.dumps(stored_value)}, "
                f"and --resume cannot change that to {value}"
            )
    return directory, replace(config, **flags)
