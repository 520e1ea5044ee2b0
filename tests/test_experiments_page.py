"""Run the Python code of docs/experiments.md."""

import functools
import re
import shutil

import optuna
import pytest
from helpers import ROOT, SMALL_CONFIG, load_metrics

import train

TRIAL_COUNT = 6


def test_optuna_search_prunes_and_scores_the_test_once(dataset_dir, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "experiments.md").read_text("utf-8")
    (source,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    shutil.copytree(dataset_dir, tmp_path / "out", ignore=shutil.ignore_patterns("runs"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "train", functools.partial(train.train, **SMALL_CONFIG))
    sampler = optuna.samplers.RandomSampler(seed=0)
    create_study = functools.partial(optuna.create_study, sampler=sampler)
    monkeypatch.setattr(optuna, "create_study", create_study)
    namespace = {}
    exec(source.replace("n_trials=20", f"n_trials={TRIAL_COUNT}"), namespace)

    study = namespace["study"]
    states = [trial.state.name for trial in study.trials]
    assert set(states) == {"COMPLETE", "PRUNED"}
    finished_runs = [path.parent for path in tmp_path.glob("out/runs/*/metrics.json")]
    assert len(finished_runs) == states.count("COMPLETE") + 1
    best_run = namespace["best_run"].resolve()
    assert [run for run in finished_runs if "test" in load_metrics(run)] == [best_run]
    assert load_metrics(best_run)["val"]["ndcg@10"] == pytest.approx(study.best_value)
