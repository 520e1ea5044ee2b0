"""The scorers that need no item-item statistics: the network, the latest item and a constant."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pinsage.data.histories import EVENT_ARRAYS, Histories
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.terms import (
    FLOATS_PER_CHUNK,
    Cache,
    EncodedScores,
    MatrixTerm,
    ProductTerm,
    TermScorer,
    get_cached,
    split_range,
    to_tensor,
)
from pinsage.system.transfer import to_device
from pinsage.training.query import QueryEncoder

Scorer = Callable[[Histories], Tensor]  # returns `(histories, items)` scores

HISTORIES_PER_BLOCK = 8192  # these are encoded together


@dataclass(frozen=True)
class UserEmbeddings:
    """The query of each user's whole history, which a run stores so that serving need not encode it."""

    histories: Histories  # in the order of their events
    embeddings: np.ndarray  # (users, hidden)

    def find_queries(self, histories: Histories) -> np.ndarray | None:
        """Return the queries of `histories`, or None unless each is one of `self.histories`."""
        stored = self.histories
        if any(getattr(histories, name) is not getattr(stored, name) for name in EVENT_ARRAYS):
            return None
        users = stored.ends[:-1].searchsorted(histories.ends)
        is_whole = stored.ends[users] == histories.ends
        is_whole &= stored.starts[users] == histories.starts
        return self.embeddings[users] if is_whole.all() else None


@dataclass(frozen=True)
class EmbeddingScorer(TermScorer):
    """The dot product of a history's query and an item's embedding, plus the item's bias."""

    query_encoder: QueryEncoder
    item_embeddings: Tensor  # (items, hidden)
    biases: Tensor  # (items,)
    question: SplitConfig
    latest_item_only: bool = False  # whether a query may see only the latest item of its history
    user_embeddings: UserEmbeddings | None = None

    def queries(self, histories: Histories, cache: Cache | None = None) -> Tensor:
        """Return the `(histories, hidden)` query embeddings."""
        return self.build_term(histories, {} if cache is None else cache).queries

    def embed_histories(self, histories: Histories) -> np.ndarray:
        """Return `queries` on the host, with zeros for an empty history."""
        embeddings = np.zeros((len(histories), self.item_embeddings.shape[1]), np.float32)
        nonempty_rows = np.flatnonzero(histories.lengths)
        for block in split_range(len(nonempty_rows), HISTORIES_PER_BLOCK):
            rows = nonempty_rows[block]
            embeddings[rows] = self.queries(histories[rows]).cpu().numpy()
        return embeddings

    def get_item_biases(self) -> Tensor:
        return self.biases

    def build_term(self, histories: Histories, cache: Cache) -> ProductTerm:
        return get_cached(
            cache,
            id(self),
            lambda: ProductTerm(self._get_queries(histories), self.item_embeddings.detach()),
        )

    def encode(self, histories: Histories, cache: Cache) -> EncodedScores:
        term = self.build_term(histories, cache)
        return EncodedScores.from_biases(self.biases.detach(), len(histories), {term: 1.0})

    def _get_queries(self, histories: Histories) -> Tensor:
        stored = self.user_embeddings.find_queries(histories) if self.user_embeddings else None
        if stored is None:
            return self._encode_queries(histories)
        return to_tensor(stored, self.item_embeddings.device)

    @torch.no_grad()
    def _encode_queries(self, histories: Histories) -> Tensor:
        encoder = self.query_encoder
        device = self.item_embeddings.device
        length = encoder.length_for(int(histories.lengths.max()))
        chunk_size = max(1, 8 * FLOATS_PER_CHUNK[device.type] // encoder.floats_per_query(length))
        chunks = []
        for rows in split_range(len(histories), chunk_size):
            window = histories[rows].recent(length, self.question.max_time_gap)
            if device.type != "cpu":
                window = to_device(window, device)
            chunks.append(encoder(self.item_embeddings, window))
        return torch.cat(chunks)


@dataclass(frozen=True)
class LatestItemScorer(TermScorer):
    """The dot product of an item's embedding and the latest item's, plus the item's bias."""

    item_embeddings: Tensor  # (items, dims)
    biases: Tensor  # (items,)

    def queries(self, histories: Histories, cache: Cache | None = None) -> Tensor:
        latest_items = histories.items[histories.ends - 1].astype(np.int64)
        return self.item_embeddings[to_tensor(latest_items, self.item_embeddings.device)]

    @property
    def latest_item_only(self) -> bool:
        return True

    def build_term(self, histories: Histories, cache: Cache) -> ProductTerm:
        return ProductTerm(self.queries(histories), self.item_embeddings)

    def encode(self, histories: Histories, cache: Cache) -> EncodedScores:
        term = self.build_term(histories, cache)
        return EncodedScores.from_biases(self.biases, len(histories), {term: 1.0})


@dataclass(frozen=True)
class ConstantScorer(TermScorer):
    """The same scores for every history."""

    scores: Tensor  # (items,) float32

    def encode(self, histories: Histories, cache: Cache) -> EncodedScores:
        return EncodedScores.from_biases(self.scores, len(histories), {})


def encode_histories(scorer: Scorer, histories: Histories, cache: Cache) -> EncodedScores:
    """Encode `histories` with a `TermScorer`, or with any function that returns scores."""
    if isinstance(scorer, TermScorer):
        return scorer.encode(histories, cache)
    compute_scores = torch.no_grad()(scorer)
    biases = torch.zeros_like(compute_scores(histories[:1])[0], dtype=torch.float32)
    term = MatrixTerm(lambda rows: compute_scores(histories[rows]), len(biases))
    return EncodedScores.from_biases(biases, len(histories), {term: 1.0})
