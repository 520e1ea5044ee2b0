"""Compare finished runs: the hyperparameters that differ, and the metrics over seeds."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pinsage.ranking.run import Run, load_run
from pinsage.system.checksums import compute_checksum
from pinsage.system.console import InputError
from pinsage.system.storage import load_json, load_tensors

METRIC_PATTERN = re.compile(r"(hit|ndcg|recall|precision)@\d+|mrr")
PRINTED_METRIC_PATTERN = re.compile(r"(hit|ndcg|recall)@\d+")
# The keys of metrics.json that are printed, with their titles.
SECTION_TITLES = {
    "val": "Validation, items new to the user",
    "val-any": "Validation, any item",
    "test": "Test, items new to the user",
    "test-any": "Test, any item",
}
# The column `k` shows all the cutoffs, and TensorBoard output changes no result.
OMITTED_SETTINGS = ("other_cutoffs", "tensorboard")
MAX_INLINE_SETTINGS = 3  # with more, the settings get a table of their own


@dataclass(frozen=True)
class RunSummary:
    """What a comparison needs of one run."""

    directory: Path
    config: dict[str, Any]
    metrics: dict[str, Any]  # the content of metrics.json
    k: int  # the cutoff that selected the epoch
    format_version: int  # releases can differ in their evaluation protocol
    data_checksum: int  # of the events and the item features
    split_checksum: int | None  # None if the run holds no event out

    def flatten_metrics(self) -> dict[str, float]:
        """Return the final metrics, under names such as "test ndcg@10"."""
        return {
            f"{section} {name}": value
            for section, values in self.metrics.items()
            if section.startswith(("val", "test")) and isinstance(values, dict)
            for name, value in values.items()
            if METRIC_PATTERN.fullmatch(name)
        }


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seed."""

    runs: list[RunSummary]
    dataset: str  # a letter that the groups on one dataset and split share
    settings: dict[str, Any]  # those in which any of the compared groups differ

    @property
    def name(self) -> str:
        """The first run's directory, and the number of other runs."""
        directory = self.runs[0].directory
        return f"{directory} +{len(self.runs) - 1}" if len(self.runs) > 1 else str(directory)


def load_run_summary(directory: Path) -> RunSummary:
    """Summarize the finished run in `directory`."""
    run = load_run(directory)
    metrics = load_json(directory / "metrics.json")
    if not metrics.get("epochs"):
        raise InputError(f"{directory / 'metrics.json'}: has no 'epochs', which training writes")
    config = asdict(run.config) | {"k": ",".join(map(str, run.config.cutoffs))}
    return RunSummary(
        directory,
        config={name: value for name, value in config.items() if name not in OMITTED_SETTINGS},
        metrics=metrics,
        k=run.config.k,
        format_version=load_tensors(directory / "data.pt")["format-version"],
        data_checksum=_compute_data_checksum(run),
        split_checksum=None if run.config.train_on_all else _compute_split_checksum(run),
    )


def _compute_data_checksum(run: Run) -> int:
    events = run.log.histories.to_state()
    features = run.inputs[: len(run.columns)]  # any later input is derived, such as the degree
    return compute_checksum(*(tensor.numpy() for tensor in (*events.values(), *features)))


def _compute_split_checksum(run: Run) -> int:
    log = run.log
    return compute_checksum(log.num_val, log.num_test, repr(log.question.to_state()).encode())


def _label_datasets(runs: Sequence[RunSummary]) -> list[str]:
    """Label each run's dataset A, B, ... A run with no split joins any run on the same data."""
    split_checksums = {
        run.data_checksum: run.split_checksum for run in runs if run.split_checksum is not None
    }
    labels: dict[tuple[int, int | None], str] = {}
    run_labels = []
    for run in runs:
        split_checksum = run.split_checksum
        if split_checksum is None:
            split_checksum = split_checksums.get(run.data_checksum)
        repeat_count, letter_index = divmod(len(labels), len(string.ascii_uppercase))
        next_label = string.ascii_uppercase[letter_index] * (repeat_count + 1)
        run_labels.append(labels.setdefault((run.data_checksum, split_checksum), next_label))
    return run_labels


def group_runs(runs: Sequence[RunSummary]) -> list[RunGroup]:
    """Group the `runs` that differ only in their seed, and sort the groups by dataset.

    A run that repeats another's seed starts a new group, since it is no independent sample. So
    does a run that lacks some of the metrics, so that all of a group's means cover the same runs.
    """
    runs_by_key = defaultdict(list)
    occurrence_counts: Counter[tuple] = Counter()
    for run, dataset in zip(runs, _label_datasets(runs), strict=True):
        settings: dict[str, Any] = {"dataset": dataset, "format": run.format_version} | run.config
        seed = settings.pop("seed")
        key = (tuple(settings.items()), frozenset(run.flatten_metrics()))
        occurrence_counts[key, seed] += 1
        runs_by_key[*key, occurrence_counts[key, seed]].append(run)

    all_settings: list[dict[str, Any]] = [
        dict(setting_items) for setting_items, _, _ in runs_by_key
    ]
    differing_names = [
        name for name in all_settings[0] if len({settings[name] for settings in all_settings}) > 1
    ]
    groups = [
        RunGroup(members, settings["dataset"], {name: settings[name] for name in differing_names})
        for members, settings in zip(runs_by_key.values(), all_settings, strict=True)
    ]
    return sorted(groups, key=lambda group: group.dataset)


def build_comparison_table(groups: Sequence[RunGroup]) -> pd.DataFrame:
    """Build a row for each group, with each metric's mean and its sample standard deviation.

    The standard deviation is in the column "METRIC std", and is missing for a single run.
    """
    rows = []
    for group in groups:
        row = {
            "runs": "; ".join(str(run.directory) for run in group.runs),
            "run_count": len(group.runs),
            "seeds": "; ".join(str(run.config["seed"]) for run in group.runs),
            **group.settings,
        }
        values = pd.DataFrame(
            [
                {
                    "epochs": len(run.metrics["epochs"]),
                    "train_seconds": run.metrics["train_seconds"],
                }
                | run.flatten_metrics()
                for run in group.runs
            ]
        )
        for name, column in values.items():
            row[str(name)] = column.mean()
            row[f"{name} std"] = column.std(ddof=1)
        rows.append(row)
    return pd.DataFrame(rows)


def format_comparison(groups: Sequence[RunGroup]) -> str:
    """Format the settings and the main metrics of `groups`, as one table for each split."""
    table = build_comparison_table(groups)
    labels = pd.DataFrame(
        [{"run": group.name, "seeds": len(group.runs)} | group.settings for group in groups]
    )
    labels["epochs"] = table["epochs"].map("{:.3g}".format)
    sections = []
    for key, title in SECTION_TITLES.items():
        cells = _format_metric_cells(table, key, groups[0].runs[0].k)
        if not cells.empty:
            sections.append((title, cells))

    paragraphs = []
    if len(groups[0].settings) > MAX_INLINE_SETTINGS or not sections:
        paragraphs.append(f"Settings that differ\n{labels.to_string(index=False)}")
        labels = labels.filter(["run", "dataset"])
    for title, cells in sections:
        paragraphs.append(f"{title}\n{pd.concat([labels, cells], axis=1).to_string(index=False)}")
    if notes := _build_notes(groups):
        paragraphs.append("\n".join(notes))
    return "\n\n".join(paragraphs)


def _format_metric_cells(table: pd.DataFrame, section: str, k: int) -> pd.DataFrame:
    """Format the metrics of `section`, and the NDCG of its model alone and of its best baseline."""
    headers = {}
    for column in table.columns:
        prefix, _, name = column.partition(" ")
        if prefix == section and PRINTED_METRIC_PATTERN.fullmatch(name):
            headers[column] = name
    for variant in ("network", "baseline"):
        if (column := f"{section}-{variant} ndcg@{k}") in table:
            headers[column] = f"{variant} ndcg@{k}"
    return pd.DataFrame(
        {
            header: list(map(_format_mean, table[column], table[f"{column} std"]))
            for column, header in headers.items()
        }
    )


def _format_mean(mean: float, std: float) -> str:
    if pd.isna(mean):
        return "-"
    return f"{mean:.4f}" if pd.isna(std) else f"{mean:.4f} ± {std:.4f}"


def _build_notes(groups: Sequence[RunGroup]) -> list[str]:
    notes = []
    if any(len(group.runs) > 1 for group in groups):
        notes.append("± is the sample standard deviation over the seeds.")
    if "dataset" in groups[0].settings:
        notes.append(
            "The runs are on different datasets (events, item features or split); "
            "compare only rows with the same letter."
        )
    if "format" in groups[0].settings:
        notes.append(
            "The runs are from releases whose evaluation can differ; "
            "evaluation.py scores any run by the current protocol."
        )
    untested_names = [group.name for group in groups if "test" not in group.runs[0].metrics]
    if untested_names:
        notes.append(
            f"No test metrics (--skip-test or --train-on-all): {', '.join(untested_names)}"
        )
    return notes
