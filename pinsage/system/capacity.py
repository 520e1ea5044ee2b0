"""Reject a job that clearly cannot fit in memory, before it starts.

The estimates are lower bounds, so that no job that would have run is rejected. docs/scale.md has
the measurements.
"""

from pathlib import Path

import psutil

from pinsage.system.console import InputError

PREPROCESSING_BYTES_PER_EVENT = 100
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    total_bytes: int = psutil.virtual_memory().total
    if not CGROUP_LIMIT_PATH.exists():
        return total_bytes
    cgroup_limit = CGROUP_LIMIT_PATH.read_text().strip()
    if not cgroup_limit.isdecimal():  # "max"
        return total_bytes
    return min(total_bytes, int(cgroup_limit))


def require_memory(required_bytes: float, job: str, hint: str) -> None:
    """Raise `InputError` if `required_bytes` exceeds the memory limit.

    Args:
        job: The subject of the message, such as "this model".
        hint: What the user can do about it.
    """
    limit_bytes = get_memory_limit()
    if required_bytes > limit_bytes:
        raise InputError(
            f"{job} needs at least {required_bytes / 1e9:.1f} GB of memory, "
            f"and the limit is {limit_bytes / 1e9:.1f} GB; {hint}"
        )
