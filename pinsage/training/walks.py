"""Random walks from items through users to items, and their visit counts (the paper's section 3.2)."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.histories import Log
from pinsage.system.dgl_import import dgl
from pinsage.training.batches import Block

VISITS_PER_CHUNK = 1 << 20


def derive_seed(*numbers: int) -> int:
    """Return a 31-bit seed that depends on all of `numbers`."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


@contextmanager
def seeded_dgl(seed: int) -> Iterator[None]:
    """Seed DGL and limit it to one thread. Its threads get their random streams in a racy order."""
    num_threads = dgl.utils.get_num_threads()
    dgl.utils.set_num_threads(1)
    try:
        dgl.seed(seed)
        yield
    finally:
        dgl.utils.set_num_threads(num_threads)


def build_bipartite_graph(
    log: Log, window_size: int = 0, user_folds: np.ndarray | None = None
) -> dgl.DGLGraph:
    """Build the user-item graph of the training events. A repeat adds no edge.

    Args:
        window_size: if positive, each chunk of that many consecutive events of a user is a user
            node of its own, as a Pinterest user has many boards.
        user_folds: `(users,)` each user's fold, for `remove_fold`.
    """
    train = log.train.filter_by_mask(log.train.get_first_occurrence_mask())
    users = train.get_positions()[1]
    nodes = train.assign_chunk_ids(window_size) if window_size else users
    src = torch.from_numpy(nodes.astype(np.int32))
    dst = torch.from_numpy(train.items.astype(np.int32))
    edges = {("user", "met", "item"): (src, dst), ("item", "met-by", "user"): (dst, src)}
    g = dgl.heterograph(edges, {"user": int(nodes[-1]) + 1, "item": log.num_items})
    if log.weighted:
        for relation in g.etypes:
            g.edges[relation].data["weight"] = torch.from_numpy(train.ratings)
    if user_folds is not None:
        g.edges["met"].data["fold"] = torch.from_numpy(user_folds.astype(np.int8)[users])
    return g


def remove_fold(g: dgl.DGLGraph, fold: int) -> dgl.DGLGraph:
    """Return the graph of `build_bipartite_graph` without the edges of the users in `fold`."""
    edges = (g.edges["met"].data["fold"] != fold).nonzero()[:, 0].to(g.idtype)
    return g.edge_subgraph(dict.fromkeys(g.etypes, edges), relabel_nodes=False, store_ids=False)


def traverse_metapath(
    g: dgl.DGLGraph, user_type: str, item_type: str, heads: Tensor, seed: int
) -> Tensor:
    """Walk from each head to one of its users and on to an item. A head with no user stays put."""
    relations = {(source, target): name for source, name, target in g.canonical_etypes}
    metapath = [relations[item_type, user_type], relations[user_type, item_type]]
    with seeded_dgl(seed):
        traces, _ = dgl.sampling.random_walk(g, heads.flatten().to(g.idtype), metapath=metapath)
    tails = traces[:, 2].reshape(heads.shape)
    return torch.where(tails >= 0, tails, heads)


class WeightedPinSAGESampler(dgl.sampling.PinSAGESampler):
    """Follows each edge in proportion to its `weight`, and returns every visit count.

    DGL's weighted step reads all of a node's edges, whereas this one is a binary search.
    """

    def __init__(self, g: dgl.DGLGraph, *arguments: object) -> None:
        super().__init__(g, *arguments)
        self.rng = np.random.default_rng(0)
        self.transitions = {
            relation: self._build_transitions(g, relation) for relation in self.metapath
        }

    @staticmethod
    def _build_transitions(g: dgl.DGLGraph, relation: str) -> tuple[Tensor, Tensor, Tensor]:
        """Return the edges' cumulative probabilities, each node's bounds in them, and the targets."""
        src, dst = (nodes.long() for nodes in g.edges(etype=relation))
        # An edge of weight 0 is followed only from a node that has no other.
        weights = g.edges[relation].data["weight"].double().clamp(1e-60, 1e60)
        # Each node's probabilities sum to 1, so one node's weights cost another's no precision.
        probabilities = weights / torch.bincount(src, weights)[src]
        order = src.argsort(stable=True)
        cumulative = F.pad(probabilities[order].cumsum(0), (1, 0))
        offsets = F.pad(g.out_degrees(etype=relation).cumsum(0), (1, 0))
        return cumulative, cumulative[offsets], dst[order]

    def __call__(self, seed_nodes: Tensor) -> dgl.DGLGraph:
        starts = seed_nodes.long().repeat_interleave(self.num_random_walks)
        nodes = starts
        num_items = self.G.num_nodes(self.ntype)
        visit_keys = []
        for hop, relation in enumerate(self.full_metapath):
            cumulative, bounds, targets = self.transitions[relation]
            stop_noise, edge_noise = torch.from_numpy(self.rng.random((2, len(nodes))))
            upper_bounds = bounds[nodes + 1]
            points = torch.lerp(bounds[nodes], upper_bounds, edge_noise)
            continues = (stop_noise >= self.restart_prob[hop]) & (points < upper_bounds)
            starts = starts[continues]
            nodes = targets[torch.searchsorted(cumulative, points[continues], right=True) - 1]
            if hop % 2:
                visit_keys.append(starts * num_items + nodes)
        keys, visit_counts = torch.cat(visit_keys).unique(return_counts=True)
        frontier = dgl.graph((keys % num_items, keys // num_items), num_nodes=num_items)
        frontier.edata["weights"] = visit_counts
        return frontier


def create_pinsage_sampler(
    g: dgl.DGLGraph, user_type: str, item_type: str, length: int, stop_prob: float, num_walks: int
) -> dgl.sampling.PinSAGESampler:
    """Create a sampler that keeps every visited item. DGL's own top T favors high ids in a tie."""
    is_weighted = "weight" in g.edges[g.etypes[0]].data
    sampler_class = WeightedPinSAGESampler if is_weighted else dgl.sampling.PinSAGESampler
    return sampler_class(g, item_type, user_type, length, stop_prob, num_walks, length * num_walks)


def most_visited(
    sampler: dgl.sampling.PinSAGESampler, items: Tensor, count: int, seed: int
) -> Block:
    """Return the `count` other items that the walks from each of `items` visit most.

    `items` must be ascending. Ties are broken at random.
    """
    generator = torch.Generator().manual_seed(seed)
    if isinstance(sampler, WeightedPinSAGESampler):
        sampler.rng = np.random.default_rng(seed)
    top_neighbors = []
    top_counts = []
    for chunk in items.split(max(1, VISITS_PER_CHUNK // max(count, sampler.num_neighbors))):
        with seeded_dgl(int(torch.randint(2**31, (), generator=generator))):
            frontier = sampler(chunk.to(sampler.G.idtype))
        visited, starts = (nodes.long() for nodes in frontier.edges())  # grouped by start item
        sizes = torch.searchsorted(starts, chunk).diff(append=torch.tensor([len(starts)]))
        is_filled = torch.arange(max(count, int(sizes.max()))) < sizes[:, None]  # (chunk, width)
        neighbors = chunk[:, None].masked_scatter(is_filled, visited)
        visit_counts = torch.zeros(is_filled.shape).masked_scatter_(
            is_filled, frontier.edata["weights"].float()
        )
        visit_counts *= neighbors != chunk[:, None]  # an item is not its own neighbor
        tie_break_noise = torch.rand(is_filled.shape, generator=generator) / 2
        columns = (visit_counts + tie_break_noise).topk(count).indices
        top_neighbors.append(neighbors.gather(1, columns))
        top_counts.append(visit_counts.gather(1, columns))
    return Block(torch.cat(top_neighbors), torch.cat(top_counts))


def merge_neighbors(walked: Block, content: Block) -> Block:
    """Keep each item's T heaviest neighbors. One that is in both blocks gets both its weights."""
    is_same = walked.neighbors[:, :, None] == content.neighbors[:, None]  # (items, T, T)
    is_same &= walked.weights[:, :, None] > 0
    walked_weights = walked.weights + (is_same * content.weights[:, None]).sum(2)
    content_weights = content.weights * ~is_same.any(1)
    neighbors = torch.cat([walked.neighbors, content.neighbors], dim=1)
    weights = torch.cat([walked_weights, content_weights], dim=1)
    columns = weights.argsort(dim=1, descending=True, stable=True)[:, : walked.weights.shape[1]]
    return Block(neighbors.gather(1, columns), weights.gather(1, columns))
