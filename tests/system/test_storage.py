import errno
import gzip
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from pinsage.system.checksums import compute_checksum, compute_file_checksum
from pinsage.system.console import InputError
from pinsage.system.locks import lock_directory
from pinsage.system.safe_pickle import load_pickle
from pinsage.system.storage import (
    get_committed_paths,
    load_json,
    load_tensors,
    save_json,
    save_tensors,
    wrap_content_errors,
    wrap_read_errors,
    write_atomically,
    write_files_atomically,
)

# Holds a lock and a half-written file until it is killed. argv[2] is the errno of flock, or 0.
WRITER_SOURCE = """
import fcntl, pathlib, sys, types
sys.modules["torch"] = types.ModuleType("torch")  # unused here, and slow to import
def fail(*_):
    raise OSError(int(sys.argv[2]), "no flock")
if int(sys.argv[2]):
    fcntl.flock = fail
from pinsage.system.locks import lock_directory
from pinsage.system.storage import write_atomically
directory = pathlib.Path(sys.argv[1])
with lock_directory(directory), write_atomically(directory / "big.npy") as temporary_path:
    temporary_path.write_text("half")
    pathlib.Path(f"{temporary_path}-scratch/tables").mkdir(parents=True)
    print(flush=True)
    input()
"""


def raise_error(error):
    raise error


@pytest.mark.parametrize("flock_errno", [0, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_live_writer_is_respected_and_killed_writer_is_cleaned_up(
    tmp_path, monkeypatch, flock_errno
):
    fcntl = pytest.importorskip("fcntl")
    if flock_errno:
        monkeypatch.setattr(fcntl, "flock", lambda *_: raise_error(OSError(flock_errno, "")))
    (tmp_path / ".partial-notes").write_text("a user's file")
    command = [sys.executable, "-c", WRITER_SOURCE, tmp_path, str(flock_errno)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="in use by another run"), lock_directory(tmp_path):
            pass
        save_json(tmp_path / "a.json", 1)
        assert len(list(tmp_path.glob(".partial-*big.npy*"))) == 2
        writer.kill()
    with lock_directory(tmp_path):
        save_json(tmp_path / "a.json", 2)
    assert sorted(os.listdir(tmp_path)) == [".partial-notes", "a.json"]


def test_writes_can_be_nested(tmp_path):
    with write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("a")
        save_json(tmp_path / "b", 1)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_failed_write_removes_the_directories_that_it_created(tmp_path):
    with pytest.raises(KeyError), write_atomically(tmp_path / "a" / "b" / "c") as temporary_path:
        temporary_path.write_text("half")
        raise KeyError
    assert os.listdir(tmp_path) == []


def test_os_error_names_the_file_that_it_concerns(tmp_path):
    with pytest.raises(OSError) as output_error, write_atomically(tmp_path / "output") as path:
        path.read_text()
    assert output_error.value.filename == str(tmp_path / "output")
    with pytest.raises(OSError) as input_error, write_atomically(tmp_path / "output"):
        (tmp_path / "input").read_text()
    assert input_error.value.filename == str(tmp_path / "input")


def write_version(paths, version, rename_count=None):
    """Write `version` to all `paths`, and stop as if killed after `rename_count` renames."""
    replace = Path.replace
    sources = []

    def replace_or_stop(source, destination):
        if len(sources) == rename_count:
            raise KeyboardInterrupt
        sources.append(source)
        return replace(source, destination)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_stop)
        try:
            with write_files_atomically(*paths) as temporary_paths:
                for temporary_path in temporary_paths:
                    temporary_path.write_text(str(version))
        except KeyboardInterrupt:
            return


@given(rename_counts=st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_interrupted_commits_never_mix_versions(tmp_path_factory, rename_counts):
    directory = tmp_path_factory.mktemp("commit")
    paths = [directory / name for name in "abc"]
    write_version(paths, 0)
    previous_versions = {0}
    for version, rename_count in enumerate(rename_counts, 1):
        write_version(paths, version, rename_count)
        versions = {int(path.read_text()) for path in get_committed_paths(*paths)}
        assert versions in (previous_versions, {version})
        previous_versions = versions
    write_version(paths, 9)
    assert {path.name: path.read_text() for path in directory.iterdir()} == dict.fromkeys(
        "abc", "9"
    )


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(b"a,b\n" * 100)[:-10])
    return tmp_path / "file"


def test_truncated_file_is_reported_as_damaged(path):
    with pytest.raises(InputError, match="file: cannot be read.*damaged"), wrap_read_errors(path):
        gzip.decompress(path.read_bytes())
    with pytest.raises(InputError, match="file: cannot be read"):
        load_json(path)


@pytest.mark.parametrize(
    "error_type", [TypeError, KeyError, IndexError, AttributeError, NameError, ZeroDivisionError]
)
def test_programming_error_in_reader_propagates(path, error_type):
    with pytest.raises(error_type), wrap_read_errors(path):
        raise error_type("a bug")


def test_unknown_encoding_is_not_reported_as_damage(path):
    with pytest.raises(InputError, match="unknown encoding: latn") as error, wrap_read_errors(path):
        path.read_text("latn")
    assert "damaged" not in str(error.value).removeprefix(str(path))


def test_object_array_is_not_reported_as_damage(tmp_path):
    path = tmp_path / "ids.npy"
    np.save(path, np.array(["a"], object))
    with pytest.raises(InputError, match="ids.npy: holds Python objects"), wrap_read_errors(path):
        np.load(path)


def test_missing_key_in_stored_content_names_file_and_key(path):
    with pytest.raises(InputError, match="file: .*'blend'"), wrap_content_errors(path):
        raise KeyError("blend")


def test_tensors_loaded_without_mmap_do_not_depend_on_the_file(tmp_path):
    path = tmp_path / "checkpoint.pt"
    save_tensors(path, {"x": torch.ones(10_000)})
    tensors = load_tensors(path, mmap=False)
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    assert tensors["x"].sum() == 10_000


def test_checksum_is_crc32_of_concatenated_parts():
    check_value = 0xCBF43926  # CRC-32's published value for "123456789"
    transposed = np.frombuffer(b"4657", np.uint8).reshape(2, 2).T
    assert compute_checksum(b"123", transposed, np.zeros(0), b"89") == check_value
    assert compute_checksum(b"6789", start=zlib.crc32(b"12345")) == check_value


def test_file_checksum_covers_size_and_samples(tmp_path):
    content = np.random.default_rng(0).bytes(64 * 8192)
    (tmp_path / "file").write_bytes(content)
    samples = np.frombuffer(content, np.uint8).reshape(64, 8192)[:, :4096].tobytes()
    assert compute_file_checksum(tmp_path / "file") == zlib.crc32(samples, len(content))


@pytest.mark.parametrize("storage", ["pyarrow", "python"])
def test_pandas_string_array_loads_as_object_array(tmp_path, storage):
    titles = pd.array(["sliced off", "Amélie", None, "Up"], pd.StringDtype(storage, np.nan))[1:]
    (tmp_path / "data.pkl").write_bytes(pickle.dumps({"title": titles}))
    loaded_titles = load_pickle(tmp_path / "data.pkl")["title"]
    assert loaded_titles.dtype == object
    assert loaded_titles.tolist() == ["Amélie", "", "Up"]


def test_string_array_with_invalid_offsets_is_rejected(tmp_path):
    content = pickle.dumps(pd.array(["abc"], "str"))
    content = content.replace(np.array([0, 3]).tobytes(), np.array([0, 3000]).tobytes())
    (tmp_path / "data.pkl").write_bytes(content)
    with pytest.raises(InputError, match="data.pkl: cannot be read"):
        load_pickle(tmp_path / "data.pkl")
