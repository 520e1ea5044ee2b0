"""From the graph to a step's input: training pairs, importance neighborhoods and blocks.

`sample_blocks` is the first half of the paper's Algorithm 2. The pairs here are those of DGL's
example. The default pairs, which are cut from users' histories, are in pinsage/training/pairs.py.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pinsage.system.dgl_import import dgl
from pinsage.system.kernels import gather_rows
from pinsage.system.transfer import to_device
from pinsage.training.batches import Block, Negatives, Pairs, Positives
from pinsage.training.blocks import assign_rows, attach_inputs, build_blocks
from pinsage.training.item_inputs import ItemInputs
from pinsage.training.pairs import StepPairs
from pinsage.training.walks import (
    create_pinsage_sampler,
    derive_seed,
    merge_neighbors,
    most_visited,
    remove_fold,
    traverse_metapath,
)

ItemTriples = tuple[Tensor, Tensor, Tensor]  # heads, tails and negative tails, each (batch size,)
MAX_PADDED_ROWS = 1 << 18  # above this and the catalog's size, a GPU step embeds all items instead
PAIRS_PER_WALK_CALL = 8192  # a call to DGL has a fixed cost, so small batches share one


class ItemToItemBatchSampler(IterableDataset):
    """Endless batches of (heads, tails, negative tails).

    A head is a uniformly drawn item, its tail is one item-user-item traversal away, and its
    negative tail is another uniformly drawn item.

    Args:
        seed: makes each iteration repeatable. By default it is drawn from torch's generator.
    """

    def __init__(
        self,
        g: dgl.DGLGraph,
        user_type: str,
        item_type: str,
        batch_size: int,
        *,
        seed: int | None = None,
    ) -> None:
        self.g = g
        self.user_type = user_type
        self.item_type = item_type
        self.batch_size = batch_size
        self.seed = seed

    def __iter__(self) -> Iterator[ItemTriples]:
        seed = int(torch.randint(2**31, ())) if self.seed is None else self.seed
        generator = torch.Generator().manual_seed(seed)
        num_items = self.g.num_nodes(self.item_type)
        shape = (1 + PAIRS_PER_WALK_CALL // self.batch_size, self.batch_size)
        while True:
            heads = torch.randint(num_items, shape, generator=generator)
            walk_seed = int(torch.randint(2**31, (), generator=generator))
            tails = traverse_metapath(self.g, self.user_type, self.item_type, heads, walk_seed)
            negative_tails = torch.randint(num_items, shape, generator=generator)
            yield from zip(heads, tails, negative_tails, strict=True)


class NeighborSampler:
    """Finds every item's neighborhood by random walks, and builds blocks from them.

    Args:
        random_walk_length: the most item-user-item traversals in a walk.
        random_walk_restart_prob: probability that a walk stops after each traversal.
        num_random_walks: walks from each item.
        num_neighbors: T, the number of most visited items that are kept.
        num_layers: number of blocks in a batch.
        content_neighbors: neighbors by features, which compete with the walks' for the T slots.
        num_folds: if `g` assigns its users to folds, their number. A batch of one fold's users
            then gets neighborhoods that were walked without those users.
    """

    def __init__(
        self,
        g: dgl.DGLGraph,
        user_type: str,
        item_type: str,
        random_walk_length: int,
        random_walk_restart_prob: float,
        num_random_walks: int,
        num_neighbors: int,
        num_layers: int,
        *,
        content_neighbors: Block | None = None,
        num_folds: int = 0,
    ) -> None:
        self.g = g
        self.user_type = user_type
        self.item_type = item_type
        self.walk_arguments = (random_walk_length, random_walk_restart_prob, num_random_walks)
        self.num_items = g.num_nodes(item_type)
        self.num_neighbors = num_neighbors
        self.num_layers = num_layers
        self.content_neighbors = content_neighbors
        self.num_folds = num_folds

    @cached_property
    def neighborhoods(self) -> Block:
        """`(items, T)` neighborhoods from all users' walks, which evaluation and serving use."""
        return self.sample_neighbors(seed=0)

    @cached_property
    def fold_neighborhoods(self) -> list[Block]:
        """For each fold, the `(items, T)` neighborhoods without its users."""
        return [self.sample_neighbors(seed=0, excluded_fold=fold) for fold in range(self.num_folds)]

    def get_neighborhoods(self, fold: int | None = None) -> Block:
        """Return the neighborhoods for a batch of the users in `fold`, or of any users."""
        return self.neighborhoods if fold is None else self.fold_neighborhoods[fold]

    def sample_neighbors(
        self, seed: int, items: Tensor | None = None, excluded_fold: int | None = None
    ) -> Block:
        """Walk from `items` (ascending; by default all), and keep the T most visited other items."""
        if items is None:
            items = torch.arange(self.num_items)
        g = self.g if excluded_fold is None else remove_fold(self.g, excluded_fold)
        sampler = create_pinsage_sampler(g, self.user_type, self.item_type, *self.walk_arguments)
        neighborhoods = most_visited(sampler, items, self.num_neighbors, seed)
        if self.content_neighbors is None:
            return neighborhoods
        neighbors, weights = self.content_neighbors
        return merge_neighbors(neighborhoods, Block(neighbors[items], weights[items]))

    def sample_blocks(
        self, seeds: Tensor, *, fold: int | None = None
    ) -> tuple[Tensor, list[Block]]:
        """Return the items that the embeddings of `seeds` depend on, and a block for each layer.

        The items start with `seeds`. On a GPU the blocks are padded, so their shapes are fixed.
        """
        return build_blocks(self.get_neighborhoods(fold), seeds, self.num_layers)

    def sample_from_item_pairs(self, pairs: Pairs) -> tuple[Pairs, Tensor, list[Block]]:
        """Apply `sample_blocks` to all items of `pairs`, which it returns as rows of the sources."""
        positives, negatives, fold = pairs
        seeds, rows = assign_rows(pairs.list_items(), self.num_items)
        shared_rows, window_rows, positive_rows, per_query_rows = rows
        positives = replace(
            positives, window=positives.window._replace(items=window_rows), items=positive_rows
        )
        negatives = replace(negatives, shared=shared_rows, per_query=per_query_rows)
        sources, blocks = self.sample_blocks(seeds, fold=fold)
        return Pairs(positives, negatives, fold), sources, blocks


class PinSAGECollator:
    """Turns a batch of pairs, or of items, into the model's arguments.

    Args:
        g: the user-item graph, whose item nodes hold their features.
        ntype: the items' node type.
        textsets: for each text feature, every item's text.
        item_inputs: the encoded features, if the caller has them. The graph is then not read.
        cut_leaks: remove the edges between each query's latest item and its positives.
        full_batch: make every block the whole graph, which is faster than sampling blocks
            when those would hold most of the catalog. The losses are the same.
    """

    def __init__(
        self,
        sampler: NeighborSampler,
        g: dgl.DGLGraph,
        ntype: str,
        textsets: Mapping[str, Any] | None,
        *,
        item_inputs: ItemInputs | None = None,
        cut_leaks: bool = True,
        full_batch: bool = False,
    ) -> None:
        self.sampler = sampler
        self.features = (item_inputs or ItemInputs.from_graph(g, ntype, textsets)).values
        self.cut_leaks = cut_leaks
        self.full_batch = full_batch

    def collate_train(
        self, batches: Sequence[ItemTriples | Pairs]
    ) -> tuple[Positives, Negatives, list[Block]]:
        """Return `(positives, negatives, blocks)` for a `DataLoader`'s list of one batch."""
        (batch,) = batches
        pairs = batch if isinstance(batch, Pairs) else Pairs.from_items(*batch)
        if self.full_batch or self._exceeds_catalog(pairs):
            sources = None
            blocks = [self.sampler.get_neighborhoods(pairs.fold)] * self.sampler.num_layers
        else:
            pairs, sources, blocks = self.sampler.sample_from_item_pairs(pairs)

        # A fold's neighborhoods hold none of its users' pairs, so they have no edge to remove.
        if self.cut_leaks and pairs.fold is None:
            tails = pairs.positives.items
            heads = pairs.latest[:, None].expand_as(tails)
            blocks = [block.without_edges(heads.flatten(), tails.flatten()) for block in blocks]
        return pairs.positives, pairs.negatives, self.assign_features(blocks, sources)

    def _exceeds_catalog(self, pairs: Pairs) -> bool:
        """Whether padded blocks for `pairs`, which only a GPU has, would outgrow the whole graph."""
        rows_per_seed = (1 + self.sampler.num_neighbors) ** self.sampler.num_layers
        num_rows = rows_per_seed * sum(part.numel() for part in pairs.list_items())
        return not pairs.latest.is_cpu and num_rows > max(MAX_PADDED_ROWS, self.sampler.num_items)

    def collate_test(self, samples: Sequence[Tensor | int] | Tensor) -> list[Block]:
        """Return the blocks from which `get_repr` embeds the items `samples`, in their order."""
        seeds = torch.as_tensor(samples, device=self.sampler.neighborhoods.weights.device)
        sources, blocks = self.sampler.sample_blocks(seeds)
        return self.assign_features(blocks, sources)

    def assign_features(self, blocks: list[Block], sources: Tensor | None) -> list[Block]:
        """Give the first block the ids and features of the items `sources`, or of all items."""
        if sources is None:
            sources = torch.arange(
                self.sampler.num_items, device=self.sampler.neighborhoods.weights.device
            )
            return attach_inputs(blocks, sources, self.features)
        return attach_inputs(
            blocks, sources, [gather_rows(values, sources) for values in self.features]
        )


class BatchLoader:
    """Yields each training step's batch on the host, and keeps the neighborhoods on `device` fresh.

    A batch depends only on `seed`, `rank` and the step, so a resumed run repeats an unbroken one.

    Args:
        resample_every: number of steps between fresh random walks.
        num_workers: processes that draw `StepPairs` while the model trains.
    """

    def __init__(
        self,
        pairs: ItemToItemBatchSampler | StepPairs,
        sampler: NeighborSampler,
        device: torch.device,
        *,
        seed: int,
        rank: int,
        resample_every: int,
        num_workers: int,
    ) -> None:
        self.pairs = pairs
        self.sampler = sampler
        self.seed = seed
        self.rank = rank
        self.resample_every = resample_every
        self.walk_index = 0
        sampler.neighborhoods, *sampler.fold_neighborhoods = to_device(
            self._sample_neighborhoods(), device
        )
        self.step_indices: list[int] = []
        if isinstance(pairs, StepPairs):
            self.loader = DataLoader(
                pairs,
                sampler=self.step_indices,
                collate_fn=list,
                num_workers=num_workers,
                persistent_workers=num_workers > 0,
                generator=torch.Generator(),  # or the loader would draw from dropout's generator
            )

    def iterate(self, steps: range) -> Iterator[tuple[int, list[ItemTriples | Pairs]]]:
        """Yield each of `steps`, with the argument of `collate_train` for it."""
        epoch_seed = derive_seed(self.seed, self.rank, steps.start)
        torch.manual_seed(epoch_seed)  # for dropout
        batches: Iterator[list]
        if isinstance(self.pairs, StepPairs):
            self.step_indices[:] = steps
            batches = iter(self.loader)
        else:
            self.pairs.seed = epoch_seed
            batches = ([triples] for triples in islice(self.pairs, len(steps)))
        for step, batch in zip(steps, batches, strict=True):
            if step // self.resample_every != self.walk_index and self.sampler.num_layers:
                self.walk_index = step // self.resample_every
                self._refresh_neighborhoods()
            yield step, batch

    def _sample_neighborhoods(self) -> list[Block]:
        seed = derive_seed(self.seed, self.walk_index)
        folds = [None, *range(self.sampler.num_folds)]
        return [self.sampler.sample_neighbors(seed, excluded_fold=fold) for fold in folds]

    def _refresh_neighborhoods(self) -> None:
        """Copy fresh neighborhoods into the tensors that are on the device."""
        current = [self.sampler.neighborhoods, *self.sampler.fold_neighborhoods]
        for old, new in zip(current, self._sample_neighborhoods(), strict=True):
            old.neighbors.copy_(new.neighbors)
            old.weights.copy_(new.weights)
