"""Upgrade what earlier releases stored to the current format. Everything here works on plain dicts."""

from pathlib import Path
from typing import Any

from pinsage.system.console import InputError

FORMAT_VERSION = 3  # of dataset directories and of run directories
_RENAMED_WEIGHTS = {"scorer.bias.weight": "item_bias.weight"}
_RENAMED_CHECKPOINT_KEYS = {"figures": "validation_metrics", "last_epoch": "refit_epoch_count"}
_MODEL_ONLY_CONFIG = {"blend": False, "lookalikes": False}  # format 1 has neither feature


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format {version}, and this PinSAGE reads up to {FORMAT_VERSION}; upgrade it"
        )


def upgrade_config(config: dict[str, Any], version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Upgrade a `config.json`. `version` is that of the run's `data.pt`, which an unfinished run lacks."""
    if version == 1:
        return config | _MODEL_ONLY_CONFIG
    # An unfinished run of format 1 that has trained on the validation events cannot fit a blend on them.
    if config["preset"] in ("example", "paper") or config["train_on_all"] or config["pairs_file"]:
        return _MODEL_ONLY_CONFIG | config
    return config


def upgrade_run_data(data: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of a run's `data.pt`."""
    if data["format-version"] == 1:
        events = data["events"]
        counts = {f"num_{split}": events[f"has_{split}"].long() for split in ("val", "test")}
        num_items = len(data["neighborhoods"][0])
        data = (
            {"question": {}, "blend": {}, "trained-items": num_items}
            | data
            | {"events": events | counts}
        )
    return data


def upgrade_weights(weights: dict[str, Any], initial_weights: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a state dict.

    Format 1 lacks the end of the last time period, which is taken from `initial_weights`.
    """
    period_end = {
        name: value for name, value in initial_weights.items() if name.endswith("context.end")
    }
    return period_end | {_RENAMED_WEIGHTS.get(name, name): value for name, value in weights.items()}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of a `checkpoint.pt`."""
    checkpoint = {
        _RENAMED_CHECKPOINT_KEYS.get(name, name): value for name, value in checkpoint.items()
    }
    checkpoint.pop("setting", None)  # format 2's checksum of a text that named its classes
    if "validation_scores" not in checkpoint:
        validations = [epoch["val"] for epoch in checkpoint["epochs"] if "val" in epoch]
        checkpoint["validation_scores"] = [
            next(value for name, value in metrics.items() if name.startswith("ndcg@"))
            for metrics in validations
        ]
    return checkpoint


def upgrade_dataset(data: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that the `data.pkl` of the DGL example or of an earlier format lacks."""
    defaults: dict[str, Any] = {
        "graph-checksum": None,
        "question": {},
        "event-types": (),
        "negative-events": None,
    }
    for split in ("val", "test"):  # the example stores no times or ratings of held-out events
        matrix = data[f"{split}-matrix"].tocoo()
        defaults[f"{split}-events"] = {"user": matrix.row, "item": matrix.col}
    texts = {}
    for role, node_count in zip(("user", "item"), data["test-matrix"].shape, strict=True):
        texts[f"{role}-texts"] = data.get(f"{role}-texts") or {}
        defaults[f"{role}-ids"] = range(node_count)
        defaults[f"{role}-columns"] = []
        defaults[f"{role}-titles"] = None
        if texts[f"{role}-texts"] and f"{role}-titles" not in data:
            first_column = next(iter(texts[f"{role}-texts"].values()))
            defaults[f"{role}-titles"] = [str(text) for text in first_column]
    return defaults | data | texts
