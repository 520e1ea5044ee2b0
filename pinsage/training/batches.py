"""The three arguments of the model: positives, negatives and blocks.

All are plain tensors with a `.to(device)`, so a training step needs no CUDA build of DGL. In
shapes, Q is the number of queries, M the number of positives for each, N the number of shared
negatives, H the number of negatives for each query, and T the number of neighbors of an item.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pinsage.data.histories import Window
from pinsage.system.kernels import gather_rows
from pinsage.system.transfer import to_device


class _Movable:
    def to(self, device: torch.device | str) -> Self:
        """Return a copy with every tensor on `device`."""
        return to_device(self, torch.device(device))


@dataclass(frozen=True)
class Block(_Movable):
    """One layer's neighborhoods. The destination items are the first rows of the source items.

    It unpacks as `neighbors, weights = block`.
    """

    neighbors: Tensor  # (destinations, T) rows of the sources
    weights: Tensor  # (destinations, T) visit counts; a slot with weight 0 is empty
    # Only the first block of a batch has these:
    ids: Tensor = field(default=torch.zeros(0, dtype=torch.int64))  # (sources,) item indices
    features: tuple[Tensor, ...] = ()  # each (sources, ...)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.neighbors, self.weights))

    @property
    def num_destinations(self) -> int:
        return len(self.neighbors)

    def without_edges(self, heads: Tensor, tails: Tensor) -> "Block":
        """Remove the edge between each of the rows `heads` and its tail, in both directions."""
        dst = torch.cat([heads, tails])
        src = torch.cat([tails, heads])
        is_target_edge = gather_rows(self.neighbors, dst) == src[:, None]  # (2 * pairs, T)
        match_counts = torch.zeros_like(self.weights).index_add_(0, dst, is_target_edge.float())
        return replace(self, weights=self.weights * (match_counts == 0))


@dataclass(frozen=True)
class Positives(_Movable):
    """Q queries, and the M positive items of each.

    Items are item indices before `collate_train`, and rows of the batch's embeddings after it.
    """

    window: Window  # (B, L) the events that the queries are made from; L is 1 for an item query
    is_sliding: bool  # whether every event ends a query (Q = B * L), or each row's last (Q = B)
    items: Tensor  # (Q, M)
    sampling_correction: Tensor  # (Q, M) catalog size × probability of being drawn as a negative
    offsets: Tensor | None = None  # (Q, M) a popularity prior that is added to the scores

    @property
    def query_ends(self) -> slice:
        """The columns of the window at which a query ends."""
        return slice(None) if self.is_sliding else slice(-1, None)

    @property
    def latest(self) -> Tensor:
        """`(Q,)` each query's latest item."""
        return self.window.items[:, self.query_ends].flatten()

    @property
    def latest_and_items(self) -> Tensor:
        """`(Q, 1 + M)` the items that can never be a query's negatives."""
        return torch.cat([self.latest[:, None], self.items], dim=1)

    @property
    def valid_mask(self) -> Tensor:
        """`(Q, M)` False where the positive is the query's latest item, which also marks padding."""
        return self.items != self.latest[:, None]


@dataclass(frozen=True)
class Negatives(_Movable):
    """The negative items. A weighted sum over them estimates a mean over the catalog."""

    shared: Tensor  # (N,) for all queries, distinct and in ascending order
    shared_weights: Tensor  # (N,)
    per_query: Tensor  # (Q, H) uniform or hard negatives
    per_query_weights: Tensor  # (H,)
    seen_mask: Tensor | None = None  # (B, N) whether a row's user has seen the shared negative
    shared_offsets: Tensor | None = None  # (Q, N) or (1, N), as `Positives.offsets`
    per_query_offsets: Tensor | None = None  # (Q, H)

    @property
    def weights(self) -> Tensor:
        """`(N + H,)` in the order of `ItemToItemScorer.score_negatives`."""
        return torch.cat([self.shared_weights, self.per_query_weights])


class Pairs(NamedTuple):
    """One step's training pairs."""

    positives: Positives
    negatives: Negatives
    fold: int | None = None  # the fold of users that the queries come from, if there are folds

    @classmethod
    def from_items(cls, heads: Tensor, tails: Tensor, negative_tails: Tensor) -> "Pairs":
        """Build the pairs of DGL's example: an item, its positive and one uniform negative."""
        heads = heads[:, None]
        zeros = torch.zeros_like(heads)
        unknown = torch.full_like(heads, torch.nan, dtype=torch.float32)
        window = Window(heads, zeros, unknown, unknown, unknown, zeros == 0, zeros)
        ones = torch.ones_like(unknown)
        positives = Positives(window, True, tails[:, None], ones)
        negatives = Negatives(tails[:0], ones[:0, 0], negative_tails[:, None], ones[0])
        return cls(positives, negatives)

    def list_items(self) -> list[Tensor]:
        """Return the shared negatives, the windows' items, the positives and the other negatives.

        The shared negatives come first, so that rows in order of first occurrence stay ascending.
        """
        positives, negatives, _ = self
        return [negatives.shared, positives.window.items, positives.items, negatives.per_query]

    @property
    def latest(self) -> Tensor:
        """`(Q,)` each query's latest item."""
        return self.positives.latest

    @property
    def latest_and_positives(self) -> Tensor:
        """`(Q, 1 + M)` each query's latest item, then its positives."""
        return self.positives.latest_and_items

    @property
    def own_shares(self) -> Tensor:
        """`(H,)` the weights of each query's own negatives. The hard-negative curriculum sets them."""
        return self.negatives.per_query_weights
