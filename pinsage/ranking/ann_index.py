"""Build, store and load a faiss index for approximate nearest-neighbor search."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.ranking.ann_search import AnnSearch, SearchableScorer, append_column, import_faiss
from pinsage.ranking.blend import Blend
from pinsage.ranking.retrieval import ItemFilter, PairArrays, select_pairs, select_top_items
from pinsage.ranking.terms import split_range
from pinsage.system.checksums import compute_checksum, compute_file_checksum
from pinsage.system.console import InputError
from pinsage.system.storage import (
    load_json,
    save_json,
    wrap_content_errors,
    wrap_read_errors,
    write_atomically,
)

LISTS = "index.faiss"
RELATED = "related.faiss"  # similar items have another score, and so other neighbors
MIN_ITEMS = 40
HISTORIES_PER_SEARCH = 512


def _compute_index_checksum(path: Path, item_embeddings: Tensor) -> int:
    """Return a checksum that ties an index's file to the network's embeddings."""
    sample = item_embeddings[:: 1 + len(item_embeddings) // 1000].cpu().numpy()
    return compute_checksum(sample.tobytes(), start=compute_file_checksum(path))


@dataclass(frozen=True)
class AnnIndex:
    """An inverted-file index of the items, less any that were added after it was built."""

    faiss_index: Any

    @classmethod
    def build(cls, scorer: SearchableScorer, histories: Histories) -> "AnnIndex":
        """Index the scorer's item embeddings, with the offsets that `histories` typically get."""
        faiss = import_faiss()
        num_items = len(scorer.item_embeddings)
        if num_items < MIN_ITEMS:
            raise InputError(
                f"an approximate index requires at least {MIN_ITEMS} items, got {num_items}; "
                "omit --approximate"
            )
        if isinstance(scorer, Blend):
            snapshot_indices = scorer.get_snapshot_indices(histories, {})
            frequencies = snapshot_indices.bincount(minlength=len(scorer.offsets)) / len(histories)
            mean_offsets = frequencies @ scorer.offsets
        else:
            mean_offsets = scorer.biases
        points = append_column(scorer.item_embeddings, mean_offsets)
        cluster_count = min(int(2 * num_items**0.5), num_items // MIN_ITEMS)
        description = f"IVF{cluster_count},PQ{points.shape[1] // 2}x4fs"
        index = faiss.index_factory(points.shape[1], description, faiss.METRIC_INNER_PRODUCT)
        index.cp.max_points_per_centroid = 64
        index.cp.min_points_per_centroid = 1
        index.pq.cp.min_points_per_centroid = 1
        index.train(points)
        index.add(points)
        return cls(index)

    def save(self, path: Path, item_embeddings: Tensor) -> int:
        """Write the index, and return its checksum with the network's `item_embeddings`."""
        with write_atomically(path) as temporary_path:
            import_faiss().serialize_index(self.faiss_index).tofile(temporary_path)
        return _compute_index_checksum(path, item_embeddings)

    @classmethod
    def load(cls, path: Path, item_embeddings: Tensor) -> "AnnIndex":
        """Load an index, and check that it belongs to the network's `item_embeddings`."""
        hint = f"build it with `python approximate.py {path.parent}`"
        if not path.exists():
            raise InputError(f"{path.parent}: has no approximate index; {hint}")
        faiss = import_faiss()
        with wrap_read_errors(path):
            index = cls(faiss.read_index(str(path)))
        indexed_embeddings = item_embeddings[: index.faiss_index.ntotal]
        expected_checksum = _load_checksums(path.parent).get(path.name)
        if index.faiss_index.ntotal > len(item_embeddings):
            is_valid = False
        elif expected_checksum is None:
            is_valid = index._reproduces_products(indexed_embeddings.cpu())
        else:
            is_valid = expected_checksum == _compute_index_checksum(path, indexed_embeddings)
        if not is_valid:
            raise InputError(f"{path}: is from another run; {hint}")
        return index

    def _reproduces_products(self, item_embeddings: Tensor) -> bool:
        """Return whether the index gives about the true dot products of a few embeddings."""
        probes = item_embeddings[:20]
        points = append_column(probes, torch.zeros(len(probes)))
        if points.shape[1] != self.faiss_index.d:
            return False
        estimates, items = self.faiss_index.search(points, 20)
        products = (probes[:, None] * item_embeddings[items]).sum(2).numpy()
        errors = np.abs(estimates - products)[items >= 0]
        return bool(errors.sum() < np.abs(estimates[items >= 0]).sum() / 3)

    def select_top_items(
        self,
        scorer: Any,
        histories: Histories,
        num_items: int,
        k: int,
        include_seen: bool = False,
        allowed: np.ndarray | None = None,
        *,
        only: PairArrays | None = None,
        exclude: PairArrays | None = None,
        item_offsets: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Approximate `retrieval.select_top_items`, for a `SearchableScorer`.

        The search is exact under `only`, and for a history for which the index finds too few items.
        """
        if only is not None:
            return select_top_items(
                scorer,
                histories,
                num_items,
                k,
                include_seen,
                allowed,
                only=only,
                exclude=exclude,
                item_offsets=item_offsets,
            )
        k = min(k, num_items)
        item_filter = ItemFilter(include_seen, allowed, None, exclude, item_offsets)
        search = AnnSearch(self.faiss_index, scorer, item_filter, k)
        scores = torch.empty(len(histories), k)
        items = torch.empty(len(histories), k, dtype=torch.int64)
        for rows in split_range(len(histories), HISTORIES_PER_SEARCH):
            block_exclude = None if exclude is None else select_pairs(exclude, rows)
            scores[rows], items[rows] = search.run(histories[rows], block_exclude)
        return scores, items


def _load_checksums(run_directory: Path) -> dict[str, int]:
    path = run_directory / "index.json"
    if not path.exists():
        return {}
    with wrap_content_errors(path):
        return dict(load_json(path).get("files", {}))


def copy_index(source_directory: Path, target_directory: Path) -> None:
    """Copy any index, without its measured recall, which new events may change."""
    for path in source_directory.glob("*.faiss"):
        shutil.copyfile(path, target_directory / path.name)
    if (source_directory / "index.json").exists():
        save_json(target_directory / "index.json", {"files": _load_checksums(source_directory)})
