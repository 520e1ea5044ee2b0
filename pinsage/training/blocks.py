"""Number the items of a mini-batch, and build one layer's block from the neighborhoods."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pinsage.system.kernels import gather_rows
from pinsage.training.batches import Block


def assign_rows(parts: Sequence[Tensor], num_items: int) -> tuple[Tensor, list[Tensor]]:
    """Return `(items, rows)` such that `items[rows[i]] == parts[i]`, in order of first occurrence.

    On the CPU `items` are distinct. On a GPU the host would have to wait for their number, so the
    repeats stay in `items` as padding that no row refers to.
    """
    items = torch.cat([part.flatten() for part in parts])
    if items.is_cpu:
        rows, items = map(torch.from_numpy, pd.factorize(items.numpy()))
    else:
        positions = torch.arange(len(items), device=items.device)
        first_positions = items.new_empty(num_items).scatter_reduce_(
            0, items, positions, "amin", include_self=False
        )
        rows = gather_rows(first_positions, items)
    flat_rows = rows.split([part.numel() for part in parts])
    return items, [
        part_rows.view(part.shape) for part_rows, part in zip(flat_rows, parts, strict=True)
    ]


def build_block(neighborhoods: Block, destinations: Tensor) -> tuple[Tensor, Block]:
    """Return the source items, which start with `destinations`, and the block that reads them."""
    neighbors = gather_rows(neighborhoods.neighbors, destinations)  # (destinations, T) item indices
    weights = gather_rows(neighborhoods.weights, destinations)
    sources, (destination_rows, neighbor_rows) = assign_rows(
        [destinations, neighbors], len(neighborhoods.weights)
    )
    if destinations.is_cpu and len(destinations) and destination_rows.max() < len(destinations) - 1:
        raise ValueError("the seeds of sample_blocks must be distinct")
    return sources, Block(neighbor_rows, weights)


def attach_inputs(blocks: Sequence[Block], ids: Tensor, features: Sequence[Tensor]) -> list[Block]:
    """Put the source items' `ids` and `features` on the first block.

    With no blocks, as for a model with no layers, they go on one block with no neighbors.
    """
    if not blocks:
        no_neighbors = ids.new_zeros(len(ids), 0)
        blocks = [Block(no_neighbors, no_neighbors.float())]
    return [replace(blocks[0], ids=ids, features=tuple(features)), *blocks[1:]]


def build_blocks(
    neighborhoods: Block, seeds: Tensor, num_layers: int
) -> tuple[Tensor, list[Block]]:
    """Return the first layer's source items, and one block for each layer, first layer first."""
    sources = seeds
    blocks: list[Block] = []
    for _ in range(num_layers):
        sources, block = build_block(neighborhoods, sources)
        blocks.insert(0, block)
    return sources, blocks
