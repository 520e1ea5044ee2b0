"""From a path to UTF-8 bytes: directories of parts, compression and encodings."""

import argparse
import codecs
import lzma
import re
import zipfile
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from pinsage.system.capacity import get_memory_limit
from pinsage.system.console import InputError, logger
from pinsage.system.storage import wrap_read_errors

# A file may expand to the larger of these two limits, and to a third of the memory at most.
MAX_EXPANSION_RATIO = 200
MAX_UNCONDITIONAL_BYTES = 500_000_000

_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".ods")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MIN_CHUNK_BYTES = 1 << 24


def add_encoding_flag(parser: argparse.ArgumentParser, default: str = "") -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        default=default,
        help="encoding of the files that are not Unicode, such as cp1252",
    )


def list_parts(path: Path) -> list[Path]:
    """Return `[path]` for a file, and a directory's files with `part.2` before `part.10`.

    Files and subdirectories whose names start with `.` or `_` are omitted.
    """
    if not path.is_dir():
        return [path]
    parts = [
        file
        for file in path.rglob("*")
        if file.is_file() and not any(name[0] in "._" for name in file.relative_to(path).parts)
    ]
    if not parts:
        raise InputError(f"{path}: the directory is empty")
    return sorted(parts, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def parse_partition_values(part: Path, root: Path) -> dict[str, str]:
    """Return the Hive partition columns: the `name=value` directories between `root` and `part`."""
    values = {}
    for directory_name in part.relative_to(root).parts[:-1]:
        name, equals_sign, value = directory_name.partition("=")
        if equals_sign:
            values[unquote(name)] = "" if value == _HIVE_NULL else unquote(value)
    return values


def get_expansion_limit(file_size: int) -> int:
    """Return the number of bytes that a file of `file_size` bytes may occupy once decompressed."""
    ratio_limit = max(MAX_EXPANSION_RATIO * file_size, MAX_UNCONDITIONAL_BYTES)
    return min(get_memory_limit() // 3, ratio_limit)


def check_expanded_size(path: Path, expanded_size: float, limit: int) -> None:
    if expanded_size > limit:
        raise InputError(
            f"{path}: expands to over {limit / 1e9:.1f} GB of memory; "
            "split it into a directory of smaller, uncompressed files"
        )


def read_bytes(path: Path) -> bytes:
    """Read a file, and decompress it according to its suffix."""
    file_size = path.stat().st_size
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise InputError(f"{path}: is a workbook; save one sheet as CSV")
    limit = get_expansion_limit(file_size)
    # An uncompressed file is read as one chunk, which `join` does not copy.
    chunk_size = min(max(file_size, _MIN_CHUNK_BYTES), limit + 1)
    chunks = []
    with wrap_read_errors(path), _open_stream(path) as stream:
        while chunk := stream.read(chunk_size):
            chunks.append(chunk)
            check_expanded_size(path, sum(map(len, chunks)), limit)
    return b"".join(chunks)


def _open_stream(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    if suffix != ".zip":
        return pa.input_stream(path, compression=_ARROW_CODECS.get(suffix))
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|__MACOSX", name)]
        if len(names) != 1:
            raise InputError(f"{path}: holds {len(names)} files, expected one; extract one table")
        return archive.open(names[0])


def check_encoding(encoding: str) -> None:
    """Reject an `encoding` that is neither empty nor the name of a text encoding."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding must name a text encoding, such as cp1252 or gb18030, got {encoding!r}"
        ) from None


def convert_to_utf8(path: Path, data: bytes, encoding: str) -> bytes:
    """Convert the contents of `path` to UTF-8 without a byte-order mark.

    `encoding` applies unless `data` is UTF-8, or UTF-16 with a byte-order mark.
    """
    if re.match(rb"\xff\xfe(?!\0\0)|\xfe\xff", data):
        data = _decode_text(path, data, "utf-16").encode()
    elif (error_offset := _find_utf8_error(data)) is not None:
        if not encoding:
            row_number = data.count(b"\n", 0, error_offset) + 1
            raise InputError(
                f"{path}, row {row_number}: is not UTF-8; save the file as UTF-8, or name its "
                "encoding, for example --encoding cp1252 for Western European Windows"
            )
        data = _decode_text(path, data, encoding).encode()
        logger.info(f"{path}: read as {encoding}")
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data or data.isspace():
        raise InputError(f"{path}: is empty")
    return data


def _find_utf8_error(data: bytes) -> int | None:
    """Return the offset of the first byte that is not UTF-8 text, or None."""
    if b"\0" in data[:4]:  # UTF-16 without a byte-order mark may consist of valid UTF-8 bytes
        return 0
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _decode_text(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        row_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {row_number}: is not valid {encoding} ({error.reason}); "
            "save the file as UTF-8, or name its actual encoding with --encoding"
        ) from None
