"""The state of an unfinished run, which is saved after every epoch."""

from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pinsage.data.dataset import Dataset
from pinsage.system.background import start_in_thread
from pinsage.system.checksums import compute_checksum
from pinsage.system.console import InputError
from pinsage.system.storage import load_tensors, save_tensors, wrap_content_errors
from pinsage.system.upgrade import upgrade_checkpoint, upgrade_weights
from pinsage.training.batches import Block
from pinsage.training.optimizer import Optimizer


@dataclass
class Checkpoint:
    """Every field but `path` is stored by name, as tensors and plain values."""

    path: Path
    checksum: int  # of the dataset's events
    item_checksum: int | None = None  # of its item features and its split
    epochs: list[dict[str, Any]] = field(default_factory=list)  # each epoch's metrics
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: list[list[Tensor]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_neighborhoods: list[Tensor] = field(default_factory=list)
    # What model selection hands to the refit, if there is one:
    validation_scores: list[float] = field(default_factory=list)  # each epoch's NDCG
    blend: dict[str, dict[str, float]] = field(default_factory=dict)
    validation_metrics: dict[str, Any] = field(default_factory=dict)
    refit_epoch_count: int = 0  # positive once the refit has started

    def __post_init__(self) -> None:
        self._pending_write: Future[None] | None = None

    @classmethod
    def load(cls, run_directory: Path, dataset: Dataset) -> "Checkpoint":
        """Return the directory's checkpoint, or an empty one if no epoch has ended."""
        path = run_directory / "checkpoint.pt"
        item_checksum = _compute_item_checksum(dataset)
        if not path.exists():
            return cls(path, dataset.checksum, item_checksum)
        # Windows cannot replace a file that is mapped.
        content = load_tensors(path, mmap=False)
        with wrap_content_errors(path):
            checkpoint = cls(path, **upgrade_checkpoint(content))
        if checkpoint.checksum != dataset.checksum or checkpoint.item_checksum not in (
            None,
            item_checksum,
        ):
            raise InputError(
                f"cannot resume {run_directory}: it started on other events, features or split; "
                "use the original dataset or omit --resume"
            )
        return checkpoint

    def restore(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Load the state of the last epoch that ended."""
        with wrap_content_errors(self.path):
            model.load_state_dict(upgrade_weights(self.weights, model.state_dict()))
            optimizer.load_state(self.optimizer)

    def record_epoch(
        self,
        metrics: dict[str, Any],
        score: float | None,
        model: nn.Module,
        neighborhoods: Block,
        optimizer: Optimizer,
    ) -> None:
        """Record an epoch. It is the best so far if its validation `score` is, or if it has none."""
        self.wait_until_saved()
        self.epochs.append(metrics)
        self.weights = {}  # frees the previous copy first
        self.weights = {
            name: value.to("cpu", copy=True) for name, value in model.state_dict().items()
        }
        self.optimizer = optimizer.state
        if score is not None:
            self.validation_scores.append(score)
        if score is None or score >= max(self.validation_scores):
            self.best_epoch = len(self.epochs)
            self.best_weights = self.weights
            self.best_neighborhoods = [column.to("cpu", copy=True) for column in neighborhoods]

    def load_best_model(self, model: nn.Module) -> Block:
        """Load the best epoch's weights, free all copies, and return that epoch's neighborhoods."""
        self.wait_until_saved()
        model.load_state_dict(upgrade_weights(self.best_weights, model.state_dict()))
        self.weights = {}
        self.best_weights = {}
        self.optimizer = []
        neighbors, weights = self.best_neighborhoods
        return Block(neighbors, weights)

    def start_refit(self) -> None:
        """Forget the epochs, and keep what validation found, with the best number of epochs."""
        self.refit_epoch_count = self.best_epoch
        self.best_epoch = 0
        self.epochs = []

    def summarize(self) -> dict[str, Any]:
        """Return the entries of `metrics.json` that describe training and validation."""
        return {
            "steps": self.epochs[-1]["steps"],
            "train_seconds": sum(epoch["seconds"] for epoch in self.epochs),
            "best_epoch": self.best_epoch,
            "blend": self.blend,
            "epochs": self.epochs,
            **self.validation_metrics,
        }

    def save(self) -> None:
        """Start to write the recorded state. Training may go on, since it changes none of that."""
        content = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        del content["path"]
        content["optimizer"] = [
            [tensor.to("cpu", copy=True) for tensor in tensors] for tensors in self.optimizer
        ]
        self._pending_write = start_in_thread(partial(save_tensors, self.path, content))

    def wait_until_saved(self) -> None:
        """Wait for the last `save`, and raise the error that it ended with, if any."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write is not None:
            pending_write.result()


def _compute_item_checksum(dataset: Dataset) -> int:
    log = dataset.log
    description = repr((log.question.to_state(), list(dataset.items.values)))
    checksum = compute_checksum(description.encode(), log.num_val, log.num_test)
    for values in dataset.items.values.values():
        content = repr(values.tolist()).encode() if values.dtype == object else values
        checksum = compute_checksum(content, start=checksum)
    return checksum
