import os
import shutil
import tomllib

from helpers import ROOT, SMALL_CONFIG, load_metrics, run_python

from benchmarks.harness import format_flags
from pinsage.command import COMMANDS

PIP = ("-m", "pip", "--disable-pip-version-check")


def list_python_files(directory, *patterns):
    return {path.relative_to(directory) for pattern in patterns for path in directory.glob(pattern)}


def test_every_script_is_a_command():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("companions/*.py")]
    scripts = {path.stem for path in paths if "\n@handle_cli_errors\n" in path.read_text("utf-8")}
    assert scripts == {module.rpartition(".")[2] for module, _ in COMMANDS.values()}


def test_every_top_level_module_is_packaged():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packaged_modules = project["tool"]["setuptools"]["py-modules"]
    assert sorted(packaged_modules) == sorted(path.stem for path in ROOT.glob("*.py"))


def test_installed_wheel_trains_beside_users_own_model_py(dataset_dir, tmp_path):
    ignore = shutil.ignore_patterns(
        ".*", "out", "out[-_]*", "ml-*", "demo", "build", "runs", "tests"
    )
    source_directory = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    site_directory = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python(*PIP, "install", *options, "--target", site_directory, source_directory)
    patterns = ("*.py", "pinsage/**/*.py", "companions/*.py")
    assert list_python_files(site_directory, *patterns) == list_python_files(ROOT, *patterns)

    (tmp_path / "model.py").write_text("raise SystemExit('imported the wrong model.py')")
    arguments = ["train", dataset_dir, "--run-dir", "run", *format_flags(SMALL_CONFIG)]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    run_python(site_directory / "bin" / "pinsage", *arguments, cwd=tmp_path, env=environment)
    assert load_metrics(tmp_path / "run")["steps"] == 20
