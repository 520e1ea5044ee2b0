"""metapath2vec (Dong et al., KDD 2017): walks that follow a pattern of node types, then skip-gram.

    python companions/metapath2vec.py ./net_dbis --metapath APCPA --nearest KDD SIGMOD
    python companions/metapath2vec.py RUN --nearest VLDB       query a finished run

The directory is in the paper's authors' format or DBLP four-area's, or is a PinSAGE dataset.
"""

import math
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from companions.cli import create_parser
from companions.datasets import DEFAULT_ENCODING, HeterogeneousGraph, read_heterogeneous_graph
from companions.node_embeddings import (
    evaluate_embeddings,
    find_nearest_nodes,
    format_vec_file_name,
    load_embeddings,
    save_embeddings,
)
from pinsage.io.files import add_encoding_flag
from pinsage.system.console import (
    Arguments,
    InputError,
    Parser,
    handle_cli_errors,
    parse_positive_int,
)
from pinsage.system.dgl_import import dgl
from pinsage.system.hardware import configure_malloc, find_device
from pinsage.system.storage import save_json, write_atomically
from pinsage.training.config import format_flag
from pinsage.training.optimizer import Optimizer
from pinsage.training.run_directory import claim_run_directory, reject_existing_files
from pinsage.training.walks import seeded_dgl

Metapath = list[tuple[str, str, str]]  # DGL's canonical edge types

RUNS_DIRECTORY = Path("runs/metapath2vec")
DEFAULT_SIZES = {"num_walks": 5, "walk_length": 40, "window": 7, "hidden_dims": 64}
NEGATIVES_PER_PAIR = 5
SHARED_NEGATIVE_COUNT = 64  # per group and batch; their mean estimates a pair's negative term
WALKS_PER_BATCH = 256
MIN_STEP_COUNT = 200
LEARNING_RATE = 0.01


def parse_metapath(text: str, g: dgl.DGLGraph) -> Metapath:
    """Return the edge types of `g` along `text`, such as `APA` or `author-paper-author`."""
    types_by_name = {name: name for name in g.ntypes} | {name[0]: name for name in g.ntypes}
    names = text.lower().split("-") if "-" in text else list(text.lower())
    for name in names:
        if name not in types_by_name:
            expected = ", ".join(f"{node_type[0].upper()} ({node_type})" for node_type in g.ntypes)
            raise InputError(f"--metapath {text}: no node type {name!r}; expected {expected}")
    node_types = [types_by_name[name] for name in names]
    if len(node_types) < 3 or node_types != node_types[::-1]:
        raise InputError(f"--metapath must be symmetric and have at least 3 types, got {text}")
    edge_types = {(src, dst): (src, name, dst) for src, name, dst in g.canonical_etypes}
    for src, dst in pairwise(node_types):
        if (src, dst) not in edge_types:
            raise InputError(f"--metapath {text}: the graph has no edges from {src} to {dst}")
    return [edge_types[hop] for hop in pairwise(node_types)]


def sample_walks(
    g: dgl.DGLGraph, metapath: Metapath, num_walks: int, walk_length: int, seed: int
) -> Tensor:
    """Sample `num_walks` walks from each node that can start `metapath`.

    Returns `(walks, walk_length + 1)` rows of `build_node_table`, with -1 after a dead end.
    """
    start_nodes = g.out_degrees(etype=metapath[0]).nonzero()[:, 0].repeat(num_walks)
    hops = (metapath * walk_length)[:walk_length]
    with seeded_dgl(seed):
        traces, type_indices = dgl.sampling.random_walk(g, start_nodes, metapath=hops)
    type_offsets = torch.tensor([0, *map(g.num_nodes, g.ntypes)]).cumsum(0)
    return (traces + type_offsets[type_indices]).where(traces >= 0, -1)


def count_visits(walks: Tensor, num_nodes: int) -> Tensor:
    """Count how often each node occurs in `walks`."""
    return torch.bincount(walks[walks >= 0], minlength=num_nodes)


class SkipGram(nn.Module):
    """-log σ(u_context · v_center) - Σ log σ(-u_negative · v_center), for all pairs in a window.

    Negatives are sampled in proportion to visits^0.75, from the context node's group.

    Args:
        visit_counts: `(nodes,)` occurrences in the walks.
        node_groups: `(nodes,)`, all 0 in metapath2vec, and the node's type in metapath2vec++.
        window: The greatest distance in a walk between a center and its context.
    """

    cumulative_probabilities: Tensor  # (groups, nodes)
    group_membership: Tensor  # (nodes, groups)

    def __init__(
        self, visit_counts: Tensor, node_groups: Tensor, hidden_dims: int, window: int
    ) -> None:
        super().__init__()
        self.window = window
        is_visited = visit_counts > 0
        initial_centers = torch.randn(len(visit_counts), hidden_dims) * 0.1 / hidden_dims**0.5
        self.centers = nn.Parameter(initial_centers * is_visited[:, None])
        self.contexts = nn.Parameter(torch.zeros(len(visit_counts), hidden_dims))
        is_member = node_groups == node_groups[is_visited].unique()[:, None]  # (groups, nodes)
        weights = visit_counts.double() ** 0.75 * is_member
        cumulative_probabilities = weights.cumsum(1) / weights.sum(1, keepdim=True)
        self.register_buffer("cumulative_probabilities", cumulative_probabilities)
        self.register_buffer("group_membership", (weights.T > 0).float())

    def sample_negatives(self) -> Tensor:
        """Sample `(groups, SHARED_NEGATIVE_COUNT)` nodes."""
        cumulative = self.cumulative_probabilities
        uniform_noise = torch.rand(len(cumulative), SHARED_NEGATIVE_COUNT, device=cumulative.device)
        return torch.searchsorted(cumulative, uniform_noise.double(), right=True)

    def build_pair_mask(self, walks: Tensor) -> Tensor:
        """Return `(B, L, L)`, 1 where two positions of a walk are a center and its context."""
        is_valid = (walks >= 0).float()
        positions = torch.arange(walks.shape[1], device=walks.device)
        distances = (positions[:, None] - positions).abs()
        in_window = (distances > 0) & (distances <= self.window)
        return in_window * is_valid[:, :, None] * is_valid[:, None]

    def forward(self, walks: Tensor) -> Tensor:
        """Return the mean loss over the pairs in `walks`, of shape `(B, L)`."""
        nodes = walks.clamp(min=0)
        pair_mask = self.build_pair_mask(walks)
        negatives = self.sample_negatives()  # (groups, N)
        centers = F.embedding(nodes, self.centers, sparse=True)  # (B, L, dims)
        contexts = F.embedding(nodes, self.contexts, sparse=True)  # (B, L, dims)
        negative_contexts = F.embedding(negatives.flatten(), self.contexts, sparse=True)

        positive_terms = F.logsigmoid(centers @ contexts.mT) * pair_mask  # (B, L, L)
        negative_terms = F.logsigmoid(centers @ -negative_contexts.T)  # (B, L, groups * N)
        negative_terms = negative_terms.unflatten(2, negatives.shape).mean(3)  # (B, L, groups)
        context_counts = pair_mask @ self.group_membership[nodes]  # (B, L, groups)
        total = positive_terms.sum() + NEGATIVES_PER_PAIR * (negative_terms * context_counts).sum()
        return -total / pair_mask.sum().clamp(min=1)


def train_skip_gram(
    walks: Tensor, node_groups: Tensor, hidden_dims: int, window: int, device: torch.device
) -> np.ndarray:
    """Train for one epoch, or about `MIN_STEP_COUNT` steps, and return the center embeddings.

    A node that no walk visits gets zeros.
    """
    visit_counts = count_visits(walks, len(node_groups))
    model = SkipGram(visit_counts, node_groups, hidden_dims, window).to(device)
    optimizer = Optimizer(model)
    walks = walks.to(device)
    num_epochs = math.ceil(MIN_STEP_COUNT * WALKS_PER_BATCH / max(len(walks), WALKS_PER_BATCH))
    batches: list[Tensor] = []
    for _ in range(num_epochs):
        batches += torch.randperm(len(walks), device=device).split(WALKS_PER_BATCH)
    for step, walk_indices in enumerate(tqdm(batches, "skip-gram", leave=False, disable=None)):
        model(walks[walk_indices]).backward()
        optimizer.step(LEARNING_RATE * (1 - step / len(batches)))
    return model.centers.detach().cpu().numpy()


def build_node_table(graph: HeterogeneousGraph) -> pd.DataFrame:
    """Concatenate the nodes of all types, in the order of `g.ntypes`, with a `type` column."""
    tables = [graph.nodes[node_type].assign(type=node_type) for node_type in graph.g.ntypes]
    return pd.concat(tables, ignore_index=True)


def assign_node_groups(nodes: pd.DataFrame, plus_plus: bool) -> Tensor:
    """Return the `node_groups` of `SkipGram`: one for each type if `plus_plus`, otherwise one."""
    if plus_plus:
        return torch.from_numpy(pd.factorize(nodes["type"])[0])
    return torch.zeros(len(nodes), dtype=torch.int64)


def evaluate_labeled_nodes(nodes: pd.DataFrame, embeddings: np.ndarray, seed: int) -> dict:
    """Print and return the metrics on the nodes with a `label`, if there are several classes."""
    if "label" not in nodes or nodes["label"].nunique() < 2:
        return {}
    is_labeled = nodes["label"].notna().to_numpy()
    labels = nodes["label"].to_numpy()[is_labeled]
    metrics = evaluate_embeddings(embeddings[is_labeled], labels, seed)
    summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    print(f"{len(labels):,} labeled authors: {summary}")
    return metrics


def run_training(
    graph: HeterogeneousGraph, config: dict[str, Any], device: torch.device, run_directory: Path
) -> None:
    """Sample walks, train and evaluate the embeddings, and write the run."""
    metapath = parse_metapath(config["metapath"], graph.g)
    file_names = ["config.json", "nodes.parquet", "item_embeddings.npy"]
    reject_existing_files(run_directory, [*file_names, *map(format_vec_file_name, graph.nodes)])
    nodes = build_node_table(graph)
    seed = config["seed"]
    torch.manual_seed(seed)

    start_time = time.perf_counter()
    walks = sample_walks(graph.g, metapath, config["num_walks"], config["walk_length"], seed)
    print(f"device {device}; {len(walks):,} walks along {config['metapath']}")
    node_groups = assign_node_groups(nodes, config["plus_plus"])
    embeddings = train_skip_gram(
        walks, node_groups, config["hidden_dims"], config["window"], device
    )
    metrics = {"train_seconds": time.perf_counter() - start_time}

    nodes["visits"] = count_visits(walks, len(nodes)).numpy()
    is_visited = (nodes["visits"] > 0).to_numpy()
    metrics |= evaluate_labeled_nodes(nodes[is_visited], embeddings[is_visited], seed)
    save_embeddings(run_directory, nodes[is_visited], embeddings[is_visited])
    if graph.item_type:
        item_embeddings = torch.from_numpy(embeddings[nodes["type"] == graph.item_type])
        with write_atomically(run_directory / "item_embeddings.npy") as temporary_path:
            np.save(temporary_path, F.normalize(item_embeddings).numpy())  # dot product = cosine
    save_json(run_directory / "config.json", config)
    save_json(run_directory / "metrics.json", metrics)
    print(f"wrote {run_directory}")


def build_parser() -> Parser:
    parser = create_parser(__doc__, RUNS_DIRECTORY)
    add = parser.add_argument
    add("directory", type=Path, help="a dataset to train on, or a finished run to query")
    add("--metapath", help="such as APA or author-paper-author (default: APCPA, or item-user-item)")
    add("--plus-plus", action="store_true", help="metapath2vec++: negatives of the context's type")
    add(
        "--nearest",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="print the nearest neighbors of these nodes",
    )
    for name, default in DEFAULT_SIZES.items():
        add(
            format_flag(name),
            type=parse_positive_int,
            default=default,
            metavar="N",
            help=f"default: {default}",
        )
    add_encoding_flag(parser, default=DEFAULT_ENCODING)
    return parser


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    if (args.directory / "nodes.parquet").exists():
        run_directory = args.directory
        if not args.nearest:
            parser.error(f"{run_directory} is a finished run; query it with --nearest")
    else:
        device = find_device(args.device)
        configure_malloc()
        graph = read_heterogeneous_graph(args.directory, args.encoding)
        config = {name: getattr(args, name) for name in ("seed", "device", "plus_plus")}
        config["metapath"] = args.metapath or graph.default_metapath
        config |= {name: getattr(args, name) for name in DEFAULT_SIZES}
        with claim_run_directory(args.run_dir, RUNS_DIRECTORY) as run_directory:
            run_training(graph, config, device, run_directory)
    if args.nearest:
        nodes, embeddings = load_embeddings(run_directory)
        for query in args.nearest:
            nearest_nodes = find_nearest_nodes(nodes, embeddings, query)
            print(f"\n{nearest_nodes.to_string(index=False, float_format='%.3f')}")


if __name__ == "__main__":
    main()
