"""The run directory. It holds all that is needed to recommend, so it can be moved by itself."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import scipy.sparse as sp
import torch
from torch import Tensor

from pinsage.data.columns import Column
from pinsage.data.features import Feature
from pinsage.data.histories import Histories, Log
from pinsage.ranking.blend import Blend, Weights
from pinsage.ranking.components import get_table_names
from pinsage.ranking.counts import LOW_PASS, Counts
from pinsage.ranking.scorers import EmbeddingScorer, Scorer, UserEmbeddings
from pinsage.ranking.split_counts import prepare_counts
from pinsage.system.checksums import compute_file_checksum
from pinsage.system.console import InputError
from pinsage.system.storage import (
    load_json,
    load_tensors,
    save_json,
    save_tensors,
    wrap_content_errors,
    wrap_read_errors,
    write_atomically,
)
from pinsage.system.upgrade import FORMAT_VERSION, check_version, upgrade_run_data
from pinsage.training.batches import Block
from pinsage.training.config import Config
from pinsage.training.run_directory import load_config

# The files whose checksums metrics.json holds.
FILES = (
    "config.json",
    "data.pt",
    "weights.pt",
    "item_embeddings.npy",
    "users.parquet",
    "items.parquet",
)
USER_EMBEDDINGS = "user_embeddings.npy"  # has a checksum too, but a run may lack it


@dataclass(frozen=True)
class Run:
    """A model's weights, the inputs of its item embeddings, and the log that its queries read."""

    config: Config
    weights: dict[str, Tensor]  # the model's state dict
    num_trained_items: int  # items from this index on were added after training
    columns: list[Column]
    features: list[Feature]
    inputs: list[Tensor]  # one for each feature, (items, ...)
    neighborhoods: Block
    log: Log
    counts: Counts | None = None  # of all the log's events, if the run blends
    blend: dict[str, Weights] = field(default_factory=dict)  # see `build_scorer` for the keys

    def build_scorer(self, network: EmbeddingScorer, kind: str = "new", alone: str = "") -> Scorer:
        """Return the scorer that recommendations are ranked by, on the network's device.

        Args:
            kind: the candidate mode, "new" for items that are new to the user, or "any".
            alone: "network" or "counts" for that part of the blend by itself.
        """
        if self.counts is None:
            return network
        if alone == "network":
            if self.log.question.strategy.predicts_next_session:
                return Blend.with_popularity_prior(network, self.counts.trend)
            return network
        if kind not in self.blend:  # validation had no repeats
            kind = "new"
        return Blend(network, self.counts, self.blend[f"{kind}, counts alone" if alone else kind])

    def build_counts(
        self,
        histories: Histories,
        content_similarity: sp.csr_matrix,
        device: torch.device | str = "cpu",
        keep_low_pass: bool = False,
    ) -> Counts:
        """Return the statistics of `histories` that this run's blend reads.

        Args:
            keep_low_pass: whether the run's low-pass factors are kept, as its embeddings are.
        """
        table_names = get_table_names(self.blend.values())
        counts = Counts.of(
            histories,
            self.log.num_items,
            self.log.question,
            content_similarity,
            table_names=table_names - {LOW_PASS} if keep_low_pass else table_names,
            long_rows=self.counts is None or self.counts.long_rows,
            device=device,
        )
        if keep_low_pass and self.counts is not None:
            return counts.with_low_pass_of(self.counts, self.num_trained_items)
        return counts

    def with_cutoff(self, split: str) -> "Run":
        """Return the run with the statistics of only the events known at "val" or "test"."""
        if split == "val" and self.log.question.split_timestamps:
            raise InputError(
                "cannot score validation: under --test-from, a run ends by training on its "
                "validation events; see its metrics.json"
            )
        if self.counts is None:
            return self
        count = partial(self.build_counts, content_similarity=self.counts.table("likeness"))
        return replace(self, counts=prepare_counts(self.log, count)(split))


def save_run(
    run_directory: Path,
    run: Run,
    network: EmbeddingScorer,
    user_ids: pd.Index,
    items: pd.DataFrame,
    metrics: dict[str, Any],
) -> None:
    """Write a finished run. `items` has `item_id` and any readable columns, in node order."""
    data = {
        "format-version": FORMAT_VERSION,
        "columns": [vars(column) for column in run.columns],
        "features": [vars(feature) for feature in run.features],
        "inputs": [values.cpu() for values in run.inputs],
        "neighborhoods": [run.neighborhoods.neighbors.cpu(), run.neighborhoods.weights.cpu()],
        **run.log.to_state(),
        "trained-items": run.num_trained_items,
        "blend": run.blend,
    }
    if run.counts is not None:
        data |= run.counts.to_state()
    weights = {name: value.cpu() for name, value in run.weights.items()}
    save_json(run_directory / "config.json", asdict(run.config))
    save_tensors(run_directory / "data.pt", data)
    save_tensors(run_directory / "weights.pt", weights)
    embeddings = {
        "item_embeddings.npy": network.item_embeddings.cpu().numpy(),
        USER_EMBEDDINGS: network.embed_histories(run.log.histories),
    }
    for name, array in embeddings.items():
        with write_atomically(run_directory / name) as temporary_path:
            np.save(temporary_path, array)
    for name, frame in {"users": pd.DataFrame({"user_id": user_ids}), "items": items}.items():
        with write_atomically(run_directory / f"{name}.parquet") as temporary_path:
            pyarrow.parquet.write_table(pa.table(dict(frame.items())), temporary_path)
    names = (*FILES, USER_EMBEDDINGS)
    checksums = {name: compute_file_checksum(run_directory / name) for name in names}
    # This file comes last, since it marks the run as finished.
    save_json(run_directory / "metrics.json", metrics | {"files": checksums})


def _require_finished(run_directory: Path) -> None:
    if (run_directory / "metrics.json").exists():
        return
    if (run_directory / "config.json").exists():
        raise InputError(f"{run_directory}: the run did not finish; continue it with --resume")
    raise InputError(f"{run_directory}: is not a run directory; training writes one under OUT/runs")


def _load_checksums(run_directory: Path) -> dict[str, int]:
    """Return the checksum of each file that the run was stored with, if it has checksums."""
    metrics_path = run_directory / "metrics.json"
    with wrap_content_errors(metrics_path):
        stored = load_json(metrics_path).get("files")
        if not stored:
            return {}
        names = (*FILES, USER_EMBEDDINGS) if USER_EMBEDDINGS in stored else FILES
        return {name: stored[name] for name in names}


def _verify_checksums(run_directory: Path) -> None:
    for name, expected in _load_checksums(run_directory).items():
        if compute_file_checksum(run_directory / name) != expected:
            raise InputError(
                f"{run_directory / name}: is damaged, or from another run than the metrics.json "
                "beside it"
            )


def load_run(run_directory: Path) -> Run:
    """Load a finished run. The large arrays are memory-mapped, so this is quick at any size."""
    _require_finished(run_directory)
    data_path = run_directory / "data.pt"
    data = load_tensors(data_path)
    with wrap_content_errors(data_path):
        check_version(run_directory, data["format-version"])
    _verify_checksums(run_directory)
    config = load_config(run_directory, data["format-version"])
    weights = load_tensors(run_directory / "weights.pt")
    with wrap_content_errors(data_path):
        data = upgrade_run_data(data)
        neighborhoods = Block(*data["neighborhoods"])
        log = Log.from_state(data, len(neighborhoods.weights))
        counts = Counts.from_state(data, log.num_items, log.question) if "tables" in data else None
        return Run(
            config=config,
            weights=weights,
            num_trained_items=data["trained-items"],
            columns=[Column(**fields) for fields in data["columns"]],
            features=[Feature(**fields) for fields in data["features"]],
            inputs=data["inputs"],
            neighborhoods=neighborhoods,
            log=log,
            counts=counts,
            blend=data["blend"],
        )


def load_embeddings(path: Path, count: int, kind: str = "items") -> Tensor:
    """Memory-map the `(count, dims)` embeddings of "items" or "users" in a `.npy` file, as float32."""
    with wrap_read_errors(path):
        embeddings = np.load(path, mmap_mode="c", allow_pickle=False)
    if not isinstance(embeddings, np.ndarray) or embeddings.dtype.kind not in "biuf":
        raise InputError(f"{path}: expected a .npy file with one array of numbers")
    if embeddings.ndim != 2 or len(embeddings) != count:
        raise InputError(
            f"{path}: has shape {embeddings.shape}, expected a row for each of {count} {kind}"
        )
    return torch.from_numpy(embeddings.astype(np.float32, copy=False))


def load_user_embeddings(run_directory: Path, histories: Histories) -> UserEmbeddings | None:
    """Memory-map the stored queries of the run's `histories`, if it has them."""
    if USER_EMBEDDINGS not in _load_checksums(run_directory):
        return None
    embeddings = load_embeddings(run_directory / USER_EMBEDDINGS, len(histories), "users")
    return UserEmbeddings(histories, embeddings.numpy())


def load_id_table(run_directory: Path, kind: str, count: int) -> pd.DataFrame:
    """Load the external ids of the `count` "users" or "items", with their other columns."""
    path = run_directory / f"{kind}.parquet"
    with wrap_read_errors(path):
        frame = pyarrow.parquet.ParquetFile(path).read().to_pandas()
    if len(frame) != count:
        raise InputError(
            f"{path}: is from another run; it has {len(frame):,} {kind}, and this run has {count:,}"
        )
    return frame
