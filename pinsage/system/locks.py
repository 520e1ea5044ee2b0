"""Locks between processes. A lock is released when its holder dies, and leaves no file behind."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from pinsage.system.console import InputError

# What `flock` reports on NFS without a lock daemon, and on some Lustre, SMB and FUSE mounts.
FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def acquire_lock(path: Path, blocking: bool = False) -> Iterator[None]:
    """Hold the lock `path`. Unless `blocking`, raise `filelock.Timeout` if it is already held.

    On a mount without `flock`, the lock is a `.pid` file that names its holder's host and process.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, blocking=blocking, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
            path.unlink(missing_ok=True)
            stack.enter_context(filelock.SoftFileLock(path.with_suffix(".pid"), blocking=blocking))
        try:
            yield
        finally:
            # This is safe while the lock is held: filelock retries if it locks an unlinked file.
            with suppress(OSError):
                path.unlink()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other processes from writing a run into `directory`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_lock(directory / ".pinsage.lock"))
        except filelock.Timeout as error:
            raise InputError(
                f"{directory} is in use by another run, which holds {Path(error.lock_file).name}; "
                "wait for it, or choose another --run-dir"
            ) from None
        yield
