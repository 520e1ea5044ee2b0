"""Time to a target Recall@20 on Gowalla: PyTorch Geometric's LightGCN over PinSAGE, on one device.

    python -m benchmarks.lightgcn ./gowalla [--device cuda:0] [--max-ratio 10] [training flags]

The directory holds train.txt and test.txt in LightGCN's format, compressed or not. PinSAGE's time
is one whole call of `train`, with its validation, baselines and test. LightGCN's is its training
steps alone, and it is tested after every epoch. Neither includes imports or preprocessing.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch_geometric.nn import LightGCN

from benchmarks.harness import call_quietly, print_table
from pinsage.data.dataset import load_dataset
from pinsage.ranking.graph_filters import build_interaction_matrix
from pinsage.system.console import Arguments, InputError, Parser, handle_cli_errors
from pinsage.system.hardware import configure_malloc, find_device
from pinsage.system.storage import load_json
from pinsage.training.config import add_flags, get_given_flags
from process_interactions import prepare
from train import train

K = 20
# LightGCN's usual settings for Gowalla.
EMBEDDING_DIMS = 64
NUM_LAYERS = 3
BATCH_SIZE = 2048
LEARNING_RATE = 1e-3
L2_PENALTY = 1e-4
EVALUATION_USER_COUNT = 1024  # in one chunk of scores


def find_split_file(directory: Path, split: str) -> Path:
    """Return the path of `split`.txt in `directory`, with any compression suffix."""
    path = min(directory.glob(f"{split}.txt*"), default=None)
    if path is None:
        raise InputError(f"{directory}: has no {split}.txt or {split}.txt.gz")
    return path


def compute_recall(
    embeddings: Tensor, train_matrix: sp.csr_matrix, test_matrix: sp.csr_matrix
) -> float:
    """Return the mean Recall@K of the users with test items, ranking all but their training items.

    Args:
        embeddings: `(users + items, dims)`, the users first.
    """
    user_embeddings, item_embeddings = embeddings.split(list(train_matrix.shape))
    target_counts = test_matrix.getnnz(axis=1)
    test_users = np.flatnonzero(target_counts)
    recall_sum = 0.0
    for start in range(0, len(test_users), EVALUATION_USER_COUNT):
        users = test_users[start : start + EVALUATION_USER_COUNT]
        scores = user_embeddings[users] @ item_embeddings.T
        scores[train_matrix[users].nonzero()] = -torch.inf
        top_items = scores.topk(min(K, len(item_embeddings))).indices.cpu().numpy()
        hit_counts = np.take_along_axis(test_matrix[users].toarray(), top_items, axis=1).sum(1)
        recall_sum += (hit_counts / target_counts[users]).sum()
    return recall_sum / len(test_users)


def train_lightgcn(
    train_matrix: sp.csr_matrix, device: torch.device, timeout_seconds: float
) -> Iterator[tuple[float, float, Tensor]]:
    """Train with the BPR loss, and yield `(epochs, seconds, embeddings)` after each epoch.

    The last epoch is cut short at `timeout_seconds`. The caller's time is not counted.
    """
    num_users, num_items = train_matrix.shape
    users, items = torch.from_numpy(np.array(train_matrix.nonzero(), np.int64)).to(device)
    positive_edges = torch.stack([users, num_users + items])
    edge_index = torch.cat([positive_edges, positive_edges.flip(0)], dim=1)
    model = LightGCN(num_users + num_items, EMBEDDING_DIMS, NUM_LAYERS).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    seconds = 0.0
    pair_count = 0
    while seconds < timeout_seconds:
        start_time = time.perf_counter()
        for edge_indices in torch.randperm(len(users), device=device).split(BATCH_SIZE):
            negatives = num_users + torch.randint_like(edge_indices, num_items)
            negative_edges = torch.stack([users[edge_indices], negatives])
            scored_edges = torch.cat([positive_edges[:, edge_indices], negative_edges], dim=1)
            positive_scores, negative_scores = model(edge_index, scored_edges).chunk(2)
            loss = model.recommendation_loss(
                positive_scores, negative_scores, scored_edges.unique(), L2_PENALTY
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            pair_count += len(edge_indices)
            if seconds + time.perf_counter() - start_time >= timeout_seconds:
                break
        loss.item()  # waits for a GPU
        seconds += time.perf_counter() - start_time
        with torch.no_grad():
            embeddings = model.get_embedding(edge_index)
        yield pair_count / len(users), seconds, embeddings


def measure_lightgcn(
    dataset_directory: Path, device: torch.device, target_recall: float, timeout_seconds: float
) -> dict[str, Any]:
    """Train on the training and validation events, until `target_recall` or the timeout."""
    log = load_dataset(dataset_directory).log
    train_matrix = build_interaction_matrix(log.get_history("test"), log.num_items) > 0
    test_matrix = (build_interaction_matrix(log.histories, log.num_items) > 0) > train_matrix
    torch.manual_seed(0)
    for epochs, seconds, embeddings in train_lightgcn(train_matrix, device, timeout_seconds):
        recall = compute_recall(embeddings, train_matrix, test_matrix)
        print(f"LightGCN, epoch {epochs:.4g}: {seconds:.1f} s, recall@{K} {recall:.4f}", flush=True)
        if recall >= target_recall:
            break
    return {"model": "PyG LightGCN", "seconds": seconds, f"recall@{K}": recall}


def measure_pinsage(dataset_directory: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Time one run with `flags`, and return its test recall."""
    start_time = time.perf_counter()
    run_directory = call_quietly(train, dataset_directory, **flags | {"k": K})
    seconds = time.perf_counter() - start_time
    recall = load_json(run_directory / "metrics.json")["test"][f"recall@{K}"]
    print(f"PinSAGE: {seconds:.1f} s, recall@{K} {recall:.4f}", flush=True)
    return {"model": "PinSAGE", "seconds": seconds, f"recall@{K}": recall}


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="the directory with train.txt and test.txt")
    add("--target", type=float, default=0.18, help=f"the Recall@{K} to reach (default: 0.18)")
    add(
        "--max-ratio",
        type=float,
        default=10,
        help="stop LightGCN at this multiple of PinSAGE's time (default: 10)",
    )
    add_flags(parser)
    args = parser.parse_args(argv)
    if not args.max_ratio > 0:
        parser.error(f"--max-ratio must be positive, got {args.max_ratio}")
    flags = get_given_flags(args)
    device = find_device(flags.get("device", "cpu"))
    configure_malloc()
    torch.zeros(1, device=device)  # creates a GPU's context before either model is timed

    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset_directory = Path(temporary_directory)
        call_quietly(
            prepare,
            find_split_file(args.directory, "train"),
            dataset_directory,
            test=find_split_file(args.directory, "test"),
            columns="user,item",
            user="user",
            item="item",
        )
        pinsage = measure_pinsage(dataset_directory, flags)
        if pinsage[f"recall@{K}"] < args.target:
            raise InputError(f"PinSAGE did not reach --target {args.target}, so there is no ratio")
        timeout_seconds = args.max_ratio * pinsage["seconds"]
        lightgcn = measure_lightgcn(dataset_directory, device, args.target, timeout_seconds)

    print_table(f"Time to recall@{K} {args.target}, on {device}", [pinsage, lightgcn])
    ratio = lightgcn["seconds"] / pinsage["seconds"]
    if lightgcn[f"recall@{K}"] >= args.target:
        print(f"LightGCN's time over PinSAGE's: {ratio:.3g}")
    else:
        print(f"LightGCN's time over PinSAGE's: more than {ratio:.3g}; it was stopped there")


if __name__ == "__main__":
    main()
