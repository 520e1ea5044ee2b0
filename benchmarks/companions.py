"""Compare the companions with PyTorch Geometric and gensim, in one process.

python -m benchmarks.companions ./dblp-four-area ./cora
"""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from gensim.models import Word2Vec
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, MetaPath2Vec, SAGEConv

from benchmarks.harness import print_table
from companions import gcn, metapath2vec
from companions.datasets import LabeledGraph, read_bibliography, read_planetoid
from companions.node_embeddings import evaluate_embeddings
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.system.dgl_import import dgl
from pinsage.system.hardware import configure_malloc

CPU = torch.device("cpu")
HIDDEN_DIMS = metapath2vec.DEFAULT_SIZES["hidden_dims"]
NUM_WALKS = metapath2vec.DEFAULT_SIZES["num_walks"]
WALK_LENGTH = metapath2vec.DEFAULT_SIZES["walk_length"]
WINDOW = metapath2vec.DEFAULT_SIZES["window"]
TARGET_MICRO_F1 = 0.93
CLASSIFIER_EPOCHS = 200


def build_row(name: str, seconds: float, embeddings: np.ndarray, labels: pd.Series) -> dict:
    """Evaluate `embeddings`, which has a row for each of `labels`, as a row of the table."""
    metrics = evaluate_embeddings(embeddings, labels.to_numpy(), seed=0)
    return {"model": name, "seconds": seconds, **metrics}


def train_gensim(walks: Tensor, nodes: np.ndarray) -> np.ndarray:
    """Train gensim's skip-gram on `walks`, and return the embeddings of `nodes`."""
    sentences = [[node for node in walk if node >= 0] for walk in walks.tolist()]
    vectors = Word2Vec(
        sentences, vector_size=HIDDEN_DIMS, window=WINDOW, min_count=1, sg=1, epochs=1, workers=2
    ).wv
    return vectors.vectors[[vectors.key_to_index[node] for node in nodes.tolist()]]


def measure_pyg_metapath2vec(
    g: dgl.DGLGraph, metapath: metapath2vec.Metapath, labels: pd.Series, timeout_seconds: float
) -> dict[str, Any]:
    """Train by epochs until `TARGET_MICRO_F1` or the timeout. Evaluation is not timed."""
    edges = {edge_type: torch.stack(g.edges(etype=edge_type)) for edge_type in metapath}
    model = MetaPath2Vec(
        edges, HIDDEN_DIMS, metapath, WALK_LENGTH, WINDOW + 1, num_negative_samples=1, sparse=True
    )
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.05)
    seconds = 0.0
    while True:
        start_time = time.perf_counter()
        for positive_walks, negative_walks in model.loader(batch_size=128, shuffle=True):
            optimizer.zero_grad()
            model.loss(positive_walks, negative_walks).backward()
            optimizer.step()
        seconds += time.perf_counter() - start_time
        embeddings = model("author").detach().numpy()[labels.index]
        row = build_row("PyG MetaPath2Vec", seconds, embeddings, labels)
        if row["micro_f1"] >= TARGET_MICRO_F1 or seconds > timeout_seconds:
            return row


def compare_metapath2vec(directory: Path, timeout_seconds: float) -> list[dict[str, Any]]:
    """Return each implementation's time, walks included, and its metrics on the authors."""
    graph = read_bibliography(directory)
    labels = graph.nodes["author"]["label"].dropna()
    metapath = metapath2vec.parse_metapath("APCPA", graph.g)
    nodes = metapath2vec.build_node_table(graph)
    labeled_nodes = np.flatnonzero(nodes["type"] == "author")[labels.index]

    start_time = time.perf_counter()
    walks = metapath2vec.sample_walks(graph.g, metapath, NUM_WALKS, WALK_LENGTH, seed=0)
    walk_seconds = time.perf_counter() - start_time

    rows = []
    for name, plus_plus in (("metapath2vec", False), ("metapath2vec++", True)):
        start_time = time.perf_counter()
        node_groups = metapath2vec.assign_node_groups(nodes, plus_plus)
        embeddings = metapath2vec.train_skip_gram(walks, node_groups, HIDDEN_DIMS, WINDOW, CPU)
        seconds = walk_seconds + time.perf_counter() - start_time
        rows.append(build_row(name, seconds, embeddings[labeled_nodes], labels))

    start_time = time.perf_counter()
    embeddings = train_gensim(walks, labeled_nodes)
    seconds = walk_seconds + time.perf_counter() - start_time
    rows.append(build_row("gensim, same walks", seconds, embeddings, labels))
    rows.append(measure_pyg_metapath2vec(graph.g, metapath, labels, timeout_seconds))
    return rows


class PyGClassifier(nn.Module):
    """`gcn.NodeClassifier` with PyTorch Geometric's layers."""

    def __init__(self, graph: LabeledGraph, model_name: str, device: torch.device) -> None:
        super().__init__()
        features = torch.from_numpy(graph.features.toarray()).float()
        self.features = F.normalize(features, p=1).to(device)
        self.edges = torch.stack(graph.g.edges()).to(device)
        sizes = [features.shape[1], gcn.HIDDEN_DIMS, int(graph.labels.max()) + 1]
        self.convs = nn.ModuleList(
            GCNConv(*size, cached=True) if model_name == "gcn" else SAGEConv(*size)
            for size in itertools.pairwise(sizes)
        )
        self.to(device)

    def forward(self) -> Tensor:
        h = F.dropout(self.features, gcn.DROPOUT, self.training)
        h = F.relu(self.convs[0](h, self.edges))
        h = F.dropout(h, gcn.DROPOUT, self.training)
        return self.convs[1](h, self.edges)


def compare_classifiers(directory: Path, seed_count: int) -> pd.DataFrame:
    """Return the mean test accuracy and time of each model and implementation."""
    graph = read_planetoid(directory)
    classifiers = {"ours": gcn.NodeClassifier, "PyG": PyGClassifier}
    rows = []
    for model_name, seed, layers in itertools.product(
        ("gcn", "sage"), range(seed_count), classifiers
    ):
        torch.manual_seed(seed)
        start_time = time.perf_counter()
        model = classifiers[layers](graph, model_name, CPU)
        predictions = gcn.fit_classifier(model, graph, CLASSIFIER_EPOCHS)
        seconds = time.perf_counter() - start_time
        accuracy = gcn.compute_accuracy(graph, predictions, graph.test_nodes)
        rows.append(
            {"model": model_name, "layers": layers, "test accuracy": accuracy, "seconds": seconds}
        )
    return pd.DataFrame(rows).groupby(["model", "layers"], sort=False).mean().reset_index()


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("dblp", type=Path, help="the directory of DBLP four-area")
    add("cora", type=Path, help="the directory of Cora's Planetoid files")
    add("--seeds", type=parse_positive_int, default=5, help="how many for Cora (default: 5)")
    add("--timeout", type=float, default=120, help="seconds for PyG's MetaPath2Vec (default: 120)")
    args = parser.parse_args(argv)
    configure_malloc()
    torch.manual_seed(0)
    print_table("DBLP authors, APCPA walks", compare_metapath2vec(args.dblp, args.timeout))
    title = f"Cora, {CLASSIFIER_EPOCHS} epochs, means of {args.seeds} seeds"
    print_table(title, compare_classifiers(args.cora, args.seeds))


if __name__ == "__main__":
    main()
