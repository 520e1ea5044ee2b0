"""The connection to a Dask cluster, for the scripts that take `--scheduler`."""

import argparse
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinsage.system.console import InputError

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60
MAX_CAUSE_LENGTH = 300


def add_scheduler_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--scheduler`, whose value is the `address` of `connect_to_cluster`."""
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="work on this Dask cluster; 'local' starts one on this machine",
    )


@contextmanager
def connect_to_cluster(address: str | None) -> Iterator[Any]:
    """Yield a `distributed.Client`, or None if `address` is None.

    The workers' log messages reach this process's logger, and a failed task raises `InputError`.

    Args:
        address: A scheduler's address, or "local" to start one worker process for each core.
    """
    if address is None:
        yield None
        return
    from pinsage.system.worker_logs import forward_worker_logs  # imports `distributed`

    with _create_client(address) as client:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(f"the Dask scheduler at {address!r} has no workers") from error
        try:
            # Without PinSAGE installed there, tasks would fail with a deserialization error.
            client.run_on_scheduler(pkgutil.resolve_name, "pinsage:__name__")
            client.run(pkgutil.resolve_name, "pinsage:__name__")
            with forward_worker_logs(client):
                yield client
        except (InputError, MemoryError, BrokenPipeError):
            raise
        except ImportError as error:
            raise InputError(
                f"the Dask cluster at {address!r} lacks a package ({error}); install it there"
            ) from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:MAX_CAUSE_LENGTH]
            raise InputError(
                f"a task on the Dask cluster at {address!r} failed ({cause})"
            ) from error


def _create_client(address: str) -> Any:
    from distributed import Client

    # Dask would log a traceback for each error that `connect_to_cluster` reports in one line.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        if address != "local":
            return Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
        # Dask's default limit, the memory divided by the cores, kills a worker that loads one
        # large file or run, even if most of the machine's memory is free.
        return Client(
            threads_per_worker=1,
            memory_limit=None,
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address!r} ({error})") from error
