import os

import pytest
from helpers import get_error_message

import train
from pinsage.system.console import InputError
from pinsage.system.distributed import DistributedContext
from pinsage.training.config import Config
from pinsage.training.run_directory import (
    RUN_FILE_NAMES,
    find_unfinished_run,
    load_config,
    open_run_directory,
    reject_run_file,
)


def run_until_error(directory, error_type, resume=False, **config_fields):
    """Open `directory` as training does, and raise `error_type` before the first checkpoint."""
    config = Config(**config_fields)
    with open_run_directory(directory, directory, config, DistributedContext(), resume):
        raise error_type("in the first epoch")


@pytest.mark.parametrize("file_name", ["config.json", "metrics.json", *RUN_FILE_NAMES])
def test_users_file_is_not_overwritten(dataset_dir, tmp_path, file_name):
    (tmp_path / file_name).write_text('{"mine": 1}')
    assert file_name in get_error_message(train, dataset_dir, "--run-dir", tmp_path)
    assert os.listdir(tmp_path) == [file_name]
    assert (tmp_path / file_name).read_text() == '{"mine": 1}'


def test_resume_does_not_overwrite_users_config(dataset_dir, tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    assert "config.json" in get_error_message(train, dataset_dir, "--run-dir", tmp_path, "--resume")
    assert (tmp_path / "config.json").read_text() == '{"lr": 0.1}'


def test_every_file_of_a_run_is_protected(run_dir):
    file_names = {path.name for path in run_dir.iterdir()}
    assert file_names - set(RUN_FILE_NAMES) == {"config.json", "metrics.json"}


def test_unrelated_files_survive_a_rejected_run(tmp_path):
    for file_name in ("train.log", ".lock"):
        (tmp_path / file_name).write_text("mine")
    with pytest.raises(InputError, match="in the first epoch"):
        run_until_error(tmp_path, InputError)
    assert sorted(os.listdir(tmp_path)) == [".lock", "train.log"]


def test_rejected_run_removes_only_a_directory_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    for name in ("existing", "new"):
        with pytest.raises(InputError, match="in the first epoch"):
            run_until_error(tmp_path / name, InputError)
    assert os.listdir(tmp_path) == ["existing"]


def test_run_interrupted_in_first_epoch_can_be_restarted_or_resumed(tmp_path):
    for seed in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            run_until_error(tmp_path, KeyboardInterrupt, seed=seed)
    assert load_config(tmp_path).seed == 2
    assert find_unfinished_run(tmp_path, tmp_path, {}) == (tmp_path, Config(seed=2))


def test_config_edited_after_interruption_is_not_overwritten(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_until_error(tmp_path, KeyboardInterrupt, seed=123)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("123", "456"))
    with pytest.raises(InputError, match="already holds 'config.json'"):
        run_until_error(tmp_path, RuntimeError)
    assert load_config(tmp_path).seed == 456


@pytest.mark.parametrize("name", ["run/users.parquet", "run/items.parquet", "link.parquet"])
def test_output_path_of_a_runs_file_is_rejected(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "data.pt").touch()
    (tmp_path / "run" / "items.parquet").symlink_to(tmp_path / "cache")
    (tmp_path / "link.parquet").symlink_to(tmp_path / "run" / "users.parquet")
    with pytest.raises(InputError, match="--output .* would overwrite"):
        reject_run_file(tmp_path / name, "--output")
    reject_run_file(tmp_path / "run" / "lists.parquet", "--output")
    reject_run_file(tmp_path / "items.parquet", "--output")
