"""CRC-32 checksums that tie stored files and arrays to one another.

The values are stored in datasets and runs, so a change here is a change of format.
"""

import zlib
from pathlib import Path

import numpy as np

SAMPLE_BYTES = 4096
SAMPLE_COUNT = 64


def compute_checksum(*parts: np.ndarray | bytes, start: int = 0) -> int:
    """Compute the CRC-32 of the concatenated `parts`.

    Args:
        parts: Byte strings, or arrays of any dtype but `object`, which are read in C order.
        start: The checksum of any preceding data.
    """
    checksum = start
    for part in parts:
        if isinstance(part, bytes):
            checksum = zlib.crc32(part, checksum)
        else:  # the view raises TypeError for an object array, whose bytes are addresses
            checksum = zlib.crc32(np.ravel(part).view(np.uint8).data, checksum)
    return checksum


def compute_file_checksum(path: Path) -> int:
    """Compute a checksum of the size of `path` and of evenly spaced samples of its content.

    A file of up to 256 KiB is read entirely. The cost does not grow beyond that size.
    """
    size = path.stat().st_size
    stride = max(SAMPLE_BYTES, size // SAMPLE_COUNT)
    checksum = size % 2**32
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            checksum = compute_checksum(file.read(SAMPLE_BYTES), start=checksum)
    return checksum
