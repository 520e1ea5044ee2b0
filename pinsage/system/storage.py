"""Write files atomically, and read them without running code from them."""

import json
import lzma
import os
import pickle
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from pinsage.system.console import InputError
from pinsage.system.locks import acquire_lock

TEMPORARY_PREFIX = ".partial-"  # of a file that is being written
STAGED_PREFIX = ".new-"  # of a complete file that has not yet replaced its predecessor
MAX_CAUSE_LENGTH = 200

# Only malformed bytes raise these. OSError is how gzip, bz2 and Arrow report them.
DAMAGED_FILE_ERRORS = (
    EOFError,
    OSError,
    json.JSONDecodeError,
    lzma.LZMAError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
)
# These indicate a bug, unless the code is indexing the content of a file.
PROGRAMMING_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` on success."""
    with write_files_atomically(path) as (temporary_path,):
        yield temporary_path


@contextmanager
def write_files_atomically(*paths: Path) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`, and replace all of `paths` on success, or none.

    `paths` share one directory. A reader of several files finds them with `get_committed_paths`.
    If the process is killed, the directory's next writer removes every file and directory whose
    name starts with that of a temporary path.
    """
    directory = paths[0].parent
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    _remove_stale_files(directory)
    prefix = f"{TEMPORARY_PREFIX}{secrets.randbits(48)}"
    temporary_paths = [directory / f"{prefix}-{path.name}" for path in paths]
    try:
        with acquire_lock(directory / f"{prefix}.lock", blocking=True):
            yield temporary_paths
            _commit_files(temporary_paths, paths)
    except OSError as error:
        if error.filename and prefix not in str(error.filename):
            raise  # the error concerns another file, such as an input that is read lazily
        names = " and ".join(map(str, paths))
        raise OSError(error.errno, error.strerror or str(error), names) from error
    finally:
        for temporary_path in temporary_paths:
            _remove_path(temporary_path)
        with suppress(OSError):  # after a successful write they are not empty
            for created_directory in created_directories:
                created_directory.rmdir()


def get_committed_paths(*paths: Path) -> list[Path]:
    """Return where to read the files of the last `write_files_atomically(*paths)` that committed.

    These are `paths` themselves, unless the writer was killed between two renames.
    """
    staged_paths = [_get_staged_path(path) for path in paths]
    if not staged_paths[-1].exists():
        return list(paths)
    return [
        staged_path if staged_path.exists() else path
        for staged_path, path in zip(staged_paths, paths, strict=True)
    ]


def _get_staged_path(path: Path) -> Path:
    return path.with_name(STAGED_PREFIX + path.name)


def _commit_files(temporary_paths: Sequence[Path], paths: Sequence[Path]) -> None:
    """Flush and rename `temporary_paths`. With several, staging the last is the commit point."""
    for temporary_path in temporary_paths:
        if not temporary_path.is_dir():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
    if len(paths) == 1:
        temporary_paths[0].replace(paths[0])
        return
    _rename_staged_files(paths)  # those of a writer that was killed after its commit point
    for temporary_path, path in zip(temporary_paths, paths, strict=True):
        temporary_path.replace(_get_staged_path(path))
    _rename_staged_files(paths)


def _rename_staged_files(paths: Sequence[Path]) -> None:
    for committed_path, path in zip(get_committed_paths(*paths), paths, strict=True):
        if committed_path != path:
            committed_path.replace(path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files of killed writers. A live writer holds the lock of its prefix."""
    pattern = re.escape(TEMPORARY_PREFIX) + r"\d+(?=-|\.lock$|\.pid$)"
    for path in list(directory.glob(f"{TEMPORARY_PREFIX}*")):
        if prefix := re.match(pattern, path.name):
            with suppress(OSError), acquire_lock(directory / f"{prefix[0]}.lock"):
                _remove_path(path)


def _format_cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:MAX_CAUSE_LENGTH].removesuffix(": ")


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert what a parser raises while it reads `path` to an `InputError` that names `path`.

    A programming error, such as a `TypeError` or a `KeyError`, propagates with its traceback.
    """
    path.stat()  # a missing file is reported as such
    try:
        yield
    except (InputError, ImportError, NameError, PermissionError, IsADirectoryError):
        raise
    except MemoryError:
        raise InputError(f"{path}: does not fit in memory") from None
    except DAMAGED_FILE_ERRORS as error:
        raise InputError(
            f"{path}: cannot be read; the file is damaged or truncated ({_format_cause(error)})"
        ) from error
    except Exception as error:
        # `codecs` raises LookupError itself, and no subclass, for an unknown encoding.
        if isinstance(error, PROGRAMMING_ERRORS) and type(error) is not LookupError:
            raise
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path}: holds Python objects, and loading them could run code; "
                "save numeric arrays, and text as `array.astype(str)`"
            ) from error
        raise InputError(f"{path}: cannot be read ({_format_cause(error)})") from error


@contextmanager
def wrap_content_errors(path: Path) -> Iterator[None]:
    """Like `wrap_read_errors`, for code that unpacks the content of a stored dataset or run.

    There a missing key or a value of the wrong type is a fault of the file, so keep other code
    out of the block.
    """
    try:
        with wrap_read_errors(path):
            yield
    except PROGRAMMING_ERRORS as error:
        raise InputError(
            f"{path}: cannot be read; its content is not in the expected format "
            f"({_format_cause(error)})"
        ) from error


def save_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n")


def load_json(path: Path) -> Any:
    """Read the JSON file `path`."""
    with wrap_read_errors(path):
        return json.loads(path.read_bytes())


def save_tensors(path: Path, value: object) -> None:
    """Write `value`, a nested container of tensors and plain values, to `path` atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch replaces the OSError of a failed write with its own
            raise (error.__context__ or error) from None


def load_tensors(path: Path, mmap: bool = True) -> Any:
    """Read what `save_tensors` wrote, onto the CPU.

    Args:
        mmap: Map the file instead of reading it. Pass False if the file will be replaced or
            deleted while the tensors are in use, which Windows forbids for a mapped file.
    """
    with wrap_content_errors(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
