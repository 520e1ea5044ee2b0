"""Report each epoch: as a log line, to TensorBoard, and to the caller's callback."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pinsage.system.console import InputError, logger
from pinsage.system.hardware import has_bfloat16
from pinsage.training.config import Config

EpochCallback = Callable[[dict[str, Any]], object]  # a true result stops training


def import_summary_writer() -> type:
    """Return torch's `SummaryWriter`, which needs the optional package tensorboard."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError('--tensorboard needs its package: pip install ".[tensorboard]"') from None
    return SummaryWriter


def log_epoch(
    metrics: dict[str, Any],
    planned_epochs: int,
    popularity_metrics: dict[str, float],
    config: Config,
) -> None:
    """Log an epoch's loss and, beside popularity's, its validation metrics. NDCG selects the epoch."""
    line = f"epoch {metrics['epoch']}/{planned_epochs}: loss {metrics['loss']:.4f}"
    if "val" in metrics and not config.train_on_all:
        names = [f"{name}@{config.k}" for name in ("ndcg", "hit", "recall")]
        values = [
            f"{name} {metrics['val'][name]:.4f} (popularity {popularity_metrics[name]:.4f})"
            for name in names
        ]
        line += f", validation {', '.join(values)}, query {config.query}"
    logger.info(line)


def write_tensorboard(directory: Path, metrics: dict[str, Any]) -> None:
    """Append an epoch's loss and validation metrics to the event files in `directory`."""
    with import_summary_writer()(str(directory)) as writer:
        writer.add_scalar("train/loss", metrics["loss"], metrics["steps"])
        for name, value in metrics.get("val", {}).items():
            writer.add_scalar(f"validation/{name}", value, metrics["steps"])


def describe_run(config: Config, device: torch.device, num_items: int, run_directory: Path) -> str:
    """Name the device, the number format, the preset, the batch mode and the directory."""
    dtype = "bfloat16" if config.mixed_precision and has_bfloat16(device) else "float32"
    batch_mode = "full-batch" if config.should_use_full_batch(num_items) else "mini-batch"
    return f"device {device}, {dtype}; preset {config.preset}, {batch_mode} mode; run directory {run_directory}"
