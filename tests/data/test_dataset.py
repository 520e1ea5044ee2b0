"""The dataset directory: atomic replacement, checksums, and the DGL example's form of it."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, get_dataset_contents

from benchmarks.generate import generate_interactions
from pinsage.data.dataset import build_log, load_dataset, load_example_dataset
from pinsage.system.console import InputError
from process_interactions import prepare

EXAMPLE_KEYS = [
    "val-matrix",
    "test-matrix",
    "item-texts",
    "item-images",
    "user-type",
    "item-type",
    "user-to-item-type",
    "item-to-user-type",
    "timestamp-edge-column",
]


def write_version(directory, version):
    """All versions have the same edges, so only their features reveal a mixed pair of files."""
    log = generate_interactions(3000, 100).assign(price=version, name=f"v{version}")
    prepare(log, directory, user="user", item="item", time="time", text="name", numeric="price")


def read_version(directory):
    items = load_dataset(directory).items
    graph_version = int(items.values["price"][0])
    assert items.titles[0] == f"v{graph_version}"
    return graph_version


def record_crash_states(directory, version, monkeypatch):
    """Write `version`, and return copies of `directory` from before each flush and rename."""
    copies = []

    def copy_before(function):
        def wrapper(*arguments):
            destination = directory.with_name(f"{directory.name}-{len(copies)}")
            copies.append(shutil.copytree(directory, destination))
            return function(*arguments)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "fsync"):
            patch.setattr(os, name, copy_before(getattr(os, name)))
        write_version(directory, version)
    return copies


def test_two_consecutive_crashes_leave_one_complete_version(tmp_path, monkeypatch):
    write_version(tmp_path / "out", 1)
    (tmp_path / "out" / "runs").mkdir()
    states = record_crash_states(tmp_path / "out", 2, monkeypatch)
    versions = [read_version(state) for state in states]
    assert versions == sorted(versions)
    assert set(versions) == {1, 2}
    for state, version in zip(states, versions, strict=True):
        later_states = record_crash_states(state, 3, monkeypatch)
        assert {read_version(later_state) for later_state in later_states} == {version, 3}
        assert {path.name for path in state.glob("[!.]*")} == {"data.pkl", "train_g.bin", "runs"}
        assert read_version(state) == 3
        assert not list(state.glob(".new*"))


@pytest.mark.parametrize("missing_bytes", [1, 8, 32, 33, 50, 5000, 110_000])
def test_full_disk_leaves_previous_dataset(tmp_path, capsys, missing_bytes):
    resource = pytest.importorskip("resource")
    write_version(tmp_path, 1)
    expected = get_dataset_contents(load_dataset(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_bytes = (tmp_path / "train_g.bin").stat().st_size - missing_bytes
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises((InputError, OSError), match="could not be written|too large"):
            write_version(tmp_path, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert get_dataset_contents(load_dataset(tmp_path)) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.pkl", "train_g.bin"]


def test_checksum_depends_on_split(tmp_path):
    log = pd.DataFrame({"user": "a", "item": "x", "time": range(9)})
    checksums = set()
    for test_start in (6, 7):
        prepare(log, tmp_path, user="user", item="item", time="time", test_from=test_start)
        checksums.add(load_dataset(tmp_path).checksum)
    assert len(checksums) == 2


@pytest.mark.parametrize(
    ("archive", "expected"),
    [("format-1", 3956467620), ("format-2-events", 955534612), ("format-2-visits", 3205008388)],
)
def test_stored_dataset_keeps_checksum_of_release_0_3_0(tmp_path, archive, expected):
    shutil.unpack_archive(ROOT / "tests" / "stored" / f"{archive}.tar.xz", tmp_path, filter="data")
    assert load_dataset(tmp_path).checksum == expected


def test_build_log_needs_only_example_keys(tmp_path):
    log = pd.DataFrame({"user": list("aaabb"), "item": list("zxyxz"), "time": [1, 2, 3, 5, 4]})
    prepare(log, tmp_path, user="user", item="item", time="time", split="last-event")
    data = load_example_dataset(tmp_path)
    actual = build_log(data["train-graph"], {key: data[key] for key in EXAMPLE_KEYS})
    assert actual.histories.items.tolist() == [2, 0, 1, 2, 0]
    np.testing.assert_array_equal(actual.histories.times, [1, np.nan, np.nan, 4, np.nan])
    assert actual.num_val.tolist() == [1, 0]
    assert actual.num_test.tolist() == [1, 1]
