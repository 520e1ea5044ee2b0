"""Classify nodes with a two-layer GCN (Kipf and Welling, 2017) or GraphSAGE (Hamilton et al., 2017).

python companions/gcn.py ./cora --model gcn
python companions/gcn.py                       Zachary's karate club, with a plot
"""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from companions.cli import create_parser
from companions.datasets import LabeledGraph, load_karate_club, read_planetoid
from pinsage.system.console import Arguments, handle_cli_errors, parse_positive_int
from pinsage.system.hardware import find_device
from pinsage.system.kernels import dropout, gather_rows, weighted_sum
from pinsage.system.storage import save_json, save_tensors, write_atomically
from pinsage.training.run_directory import claim_run_directory, reject_existing_files

RUNS_DIRECTORY = Path("runs/gcn")
HIDDEN_DIMS = 32
DROPOUT = 0.6
LEARNING_RATE = 0.01
L2_PENALTY = 5e-4


class WeightedEdges(NamedTuple):
    src: Tensor  # (edges,)
    dst: Tensor  # (edges,)
    weights: Tensor  # (edges, 1)


class SparseRows(NamedTuple):
    """A matrix as each row's non-zero entries, padded with zeros. Cora's density is 1 in 80."""

    columns: Tensor  # (nodes, longest row)
    values: Tensor  # (nodes, longest row)


def build_weighted_edges(graph: LabeledGraph, model_name: str) -> WeightedEdges:
    """Weight each edge u -> v: by 1 / sqrt(d_u d_v) with self-loops for "gcn", else by 1 / d_v."""
    g = graph.g.add_self_loop() if model_name == "gcn" else graph.g
    src, dst = g.edges()
    degrees = g.in_degrees().float()
    if model_name == "gcn":
        weights = (degrees[src] * degrees[dst]).rsqrt()
    else:
        weights = degrees[dst].reciprocal()
    return WeightedEdges(src, dst, weights[:, None])


def build_sparse_features(graph: LabeledGraph) -> SparseRows:
    """Convert the features to `SparseRows`, with each row scaled to sum to 1."""
    row_lengths = torch.from_numpy(np.diff(graph.features.indptr))
    is_entry = torch.arange(int(row_lengths.max())) < row_lengths[:, None]
    columns = torch.zeros(is_entry.shape, dtype=torch.int64)
    columns[is_entry] = torch.tensor(graph.features.indices).long()
    values = torch.zeros(is_entry.shape)
    values[is_entry] = torch.tensor(graph.features.data).float()
    return SparseRows(columns, F.normalize(values, p=1))


class GraphConv(nn.Module):
    """h'_v = Σ_u w_uv W h_u + b. GraphSAGE adds W_self h_v, and stores [W, W_self] as `weight`.

    Shapes: `h` is (nodes, input_dims), dense or sparse, and the result is (nodes, output_dims).
    """

    def __init__(self, input_dims: int, output_dims: int, model_name: str) -> None:
        super().__init__()
        self.has_self_weight = model_name == "sage"
        column_count = 2 * output_dims if self.has_self_weight else output_dims
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(input_dims, column_count)))
        self.bias = nn.Parameter(torch.zeros(output_dims))

    def forward(self, h: Tensor | SparseRows, edges: WeightedEdges) -> Tensor:
        output_dims = len(self.bias)
        projected = weighted_sum(self.weight, *h) if isinstance(h, SparseRows) else h @ self.weight
        h_src = projected[:, :output_dims].contiguous()  # (nodes, output_dims)
        messages = gather_rows(h_src, edges.src) * edges.weights  # (edges, output_dims)
        output = self.bias.expand_as(h_src).index_add(0, edges.dst, messages)
        if self.has_self_weight:
            output = output + projected[:, output_dims:]
        return output


class NodeClassifier(nn.Module):
    """Two `GraphConv` layers over one fixed graph. `forward` returns (nodes, classes) logits."""

    def __init__(self, graph: LabeledGraph, model_name: str, device: torch.device) -> None:
        super().__init__()
        self.features = SparseRows(*(part.to(device) for part in build_sparse_features(graph)))
        edges = build_weighted_edges(graph, model_name)
        self.edges = WeightedEdges(*(part.to(device) for part in edges))
        class_count = int(graph.labels.max()) + 1
        self.conv1 = GraphConv(graph.features.shape[1], HIDDEN_DIMS, model_name)
        self.conv2 = GraphConv(HIDDEN_DIMS, class_count, model_name)
        self.to(device)

    def forward(self) -> Tensor:
        values = dropout(self.features.values, DROPOUT, self.training)
        h = self.conv1(SparseRows(self.features.columns, values), self.edges)  # (nodes, hidden)
        h = dropout(F.relu(h), DROPOUT, self.training)
        return self.conv2(h, self.edges)  # (nodes, classes)


def fit_classifier(model: nn.Module, graph: LabeledGraph, num_epochs: int) -> np.ndarray:
    """Train `model`, and return each node's predicted class.

    The epoch with the lowest validation loss is kept, or the last if no node is for validation.
    """
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    device = next(model.parameters()).device
    labels = torch.as_tensor(graph.labels, device=device)
    train_nodes = torch.as_tensor(graph.train_nodes, device=device)
    val_nodes = torch.as_tensor(graph.val_nodes, device=device)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    best_val_loss = torch.inf
    for _ in range(num_epochs):
        model.train()
        penalty = sum(matrix.square().sum() for matrix in matrices)
        loss = F.cross_entropy(model()[train_nodes], labels[train_nodes]) + L2_PENALTY / 2 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        model.eval()
        with torch.no_grad():
            logits = model()
        val_loss = float(F.cross_entropy(logits[val_nodes], labels[val_nodes], reduction="sum"))
        if val_loss <= best_val_loss:
            best_val_loss = val_loss
            best_logits = logits
            best_weights = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(best_weights)
    return best_logits.argmax(1).cpu().numpy()


def compute_accuracy(graph: LabeledGraph, predictions: np.ndarray, nodes: np.ndarray) -> float:
    """Return the fraction of `nodes` whose prediction equals their label."""
    return float((predictions[nodes] == graph.labels[nodes]).mean())


def plot_predictions(graph: LabeledGraph, predictions: np.ndarray, path: Path) -> None:
    """Plot a small graph with two classes, and save the image to `path`."""
    import networkx
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    networkx_graph = networkx.Graph(graph.g.to_networkx())
    is_train_node = np.isin(np.arange(len(predictions)), graph.train_nodes)
    networkx.draw_networkx(
        networkx_graph,
        networkx.spring_layout(networkx_graph, seed=1),
        ax=axes,
        node_color=np.array(["skyblue", "orange"])[predictions],
        edgecolors=np.where(predictions == graph.labels, "white", "red"),
        node_size=np.where(is_train_node, 900, 300),
        linewidths=2,
        edge_color="gray",
        font_size=9,
    )
    axes.set_title("Predicted classes, given the two large nodes' labels (red ring: wrong)")
    axes.set_axis_off()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def run_training(
    graph: LabeledGraph, args: argparse.Namespace, device: torch.device, run_directory: Path
) -> None:
    """Train and evaluate the model that `args` describes, and write the run."""
    reject_existing_files(run_directory, ["config.json", "weights.pt", "karate.png"])
    print(
        f"device {device}; {args.model} on {graph.g.num_nodes():,} nodes, "
        f"with {len(graph.train_nodes)} training labels"
    )
    torch.manual_seed(args.seed)
    model = NodeClassifier(graph, args.model, device)
    start_time = time.perf_counter()
    predictions = fit_classifier(model, graph, args.num_epochs)
    train_seconds = time.perf_counter() - start_time

    metrics = {
        f"{split}_accuracy": compute_accuracy(graph, predictions, nodes)
        for split, nodes in (("val", graph.val_nodes), ("test", graph.test_nodes))
        if len(nodes)
    }
    print(", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items()))
    if not args.directory:
        plot_predictions(graph, predictions, run_directory / "karate.png")
    config = {name: getattr(args, name) for name in ("model", "num_epochs", "seed", "device")}
    save_tensors(run_directory / "weights.pt", model.cpu().state_dict())
    save_json(run_directory / "config.json", config)
    save_json(run_directory / "metrics.json", metrics | {"train_seconds": train_seconds})


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = create_parser(__doc__, RUNS_DIRECTORY)
    parser.add_argument(
        "directory",
        type=Path,
        nargs="?",
        help="a directory of Planetoid files, or one dataset in it: DIRECTORY/ind.cora",
    )
    parser.add_argument("--model", choices=("gcn", "sage"), default="gcn", help="default: gcn")
    parser.add_argument("--num-epochs", type=parse_positive_int, default=200, help="default: 200")
    args = parser.parse_args(argv)
    device = find_device(args.device)
    graph = read_planetoid(args.directory) if args.directory else load_karate_club()
    with claim_run_directory(args.run_dir, RUNS_DIRECTORY) as run_directory:
        run_training(graph, args, device, run_directory)
    print(f"wrote {run_directory}")


if __name__ == "__main__":
    main()
