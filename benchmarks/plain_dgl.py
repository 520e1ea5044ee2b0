"""PinSAGE in plain DGL: walks, `to_block` and `update_all` for every batch.

It uses a `PinSAGEModel`'s weights, so it is both the reference for speed and for the layers' tests.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import WeightedSAGEConv, importance_pool, max_pool
from model import PinSAGEModel
from pinsage.ranking.run import Run
from pinsage.system.dgl_import import dgl
from pinsage.training.walks import build_bipartite_graph


def apply_layer(conv: WeightedSAGEConv, block: dgl.DGLGraph, h: Tensor) -> Tensor:
    """Compute `conv(h, block)` by DGL's message passing."""
    weights = block.edata["weights"].float()
    block.edata["w"] = weights if conv.pool is importance_pool else torch.ones_like(weights)
    block.srcdata["n"] = F.relu(conv.Q(F.dropout(h, conv.dropout, conv.training)))
    fn = dgl.function
    if conv.pool is max_pool:
        block.update_all(fn.copy_u("n", "m"), fn.max("m", "pooled"))
        pooled = block.dstdata["pooled"]
    else:
        block.update_all(fn.u_mul_e("n", "w", "m"), fn.sum("m", "pooled"))
        block.update_all(fn.copy_e("w", "m"), fn.sum("m", "total"))
        pooled = block.dstdata["pooled"] / block.dstdata["total"][:, None].clamp(min=1)
    concatenated = torch.cat([pooled, h[: block.num_dst_nodes()]], dim=1)
    return F.normalize(F.relu(conv.W(F.dropout(concatenated, conv.dropout, conv.training))))


def embed_blocks(model: PinSAGEModel, inputs: list[Tensor], blocks: list[dgl.DGLGraph]) -> Tensor:
    """Compute `model.get_repr` for DGL blocks, given all the items' encoded features."""
    ids = blocks[0].srcdata[dgl.NID].long()
    x = model.proj(ids, [values[ids] for values in inputs])
    h = x
    for conv, block in zip(model.sage.convs, blocks, strict=True):
        assert isinstance(conv, WeightedSAGEConv)
        h = apply_layer(conv, block, h)
    return model.sage.compute_output(x[: len(h)], h)


def run_steps(model: PinSAGEModel, run: Run) -> Iterator[float]:
    """Train without end on co-interaction pairs with one negative each, and yield each loss."""
    config = run.config
    g = build_bipartite_graph(run.log).long()
    sampler = dgl.sampling.PinSAGESampler(g, "item", "user", *config.sampler_arguments[:4])
    optimizer = torch.optim.Adam(model.parameters(), config.lr)
    model.train()
    while True:
        heads, negatives = torch.randint(run.log.num_items, (2, config.batch_size))
        tails = dgl.sampling.random_walk(g, heads, metapath=["met-by", "met"])[0][:, 2]
        triples = torch.stack([heads, tails, negatives])[:, tails >= 0]
        items, rows = triples.unique(return_inverse=True)
        src = triples[:2].flatten()
        dst = triples[:2].flip(0).flatten()
        seeds = items
        blocks: list[dgl.DGLGraph] = []
        for _ in range(config.num_layers):
            frontier = sampler(seeds)
            frontier.remove_edges(frontier.edge_ids(src, dst, return_uv=True)[2])
            blocks.insert(0, dgl.to_block(frontier, seeds))
            seeds = blocks[0].srcdata[dgl.NID]
        embeddings = embed_blocks(model, run.inputs, blocks)
        biases = model.get_biases(items)
        positive, negative = (embeddings[rows[0]] * embeddings[rows[1:]]).sum(2) + biases[rows[1:]]
        loss = (negative - positive + config.margin).relu().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()
