"""Where serving writes: result files, saved runs, and the temporary directory of `fit`."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pinsage.system.console import InputError, logger
from pinsage.training.run_directory import RUN_FILE_NAMES, reject_run_file

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


def check_output_path(
    output_path: Path, input_paths: Iterable[Path], save_directory: Path | None
) -> None:
    """Raise `InputError` unless `output_path` may be written.

    The suffix alone rules out the files of a dataset, and those of a run but for its id tables.

    Args:
        input_paths: the files, and directories of files, that the same command reads.
        save_directory: where the same command is about to save a run.
    """
    if output_path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"--output {output_path}: the name must end in .csv, .tsv or .parquet")
    target = output_path.resolve()
    save_target = save_directory.resolve() if save_directory else None
    if target.is_dir() or (save_target and save_target.is_relative_to(target)):
        raise InputError(f"--output {output_path}: is a directory; expected the name of a file")

    reject_run_file(output_path, "--output")
    if target.parent == save_target and target.name.lower() in RUN_FILE_NAMES:
        raise InputError(
            f"--output {output_path} would overwrite a file of the run that --save writes; "
            "choose another name"
        )
    for input_path in input_paths:
        if not target.exists() or not input_path.exists():
            continue
        if target.samefile(input_path) or target.is_relative_to(input_path.resolve()):
            raise InputError(
                f"--output {output_path}: would overwrite the input {input_path}; choose another name"
            )


def require_empty_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(
            f"{directory} is not an empty directory, and a run is never overwritten; "
            "choose a new directory"
        )


@contextmanager
def create_unlogged_directory() -> Iterator[Path]:
    """Yield a temporary directory, and suppress the "wrote ..." log records of its files."""
    with tempfile.TemporaryDirectory() as name:

        def should_log(record: logging.LogRecord) -> bool:
            return not record.getMessage().startswith(f"wrote {name}")

        logger.addFilter(should_log)
        try:
            yield Path(name)
        finally:
            logger.removeFilter(should_log)
