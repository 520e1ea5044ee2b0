"""Query encoders: from the embeddings of a history's items to one query embedding.

The paper and DGL's example query with one item's embedding, which is `MeanEncoder` on a window
of one event. Each value of `--query-encoder` is a class in `ENCODERS`. It is built from
`(dims, length, dropout)`, and its `forward(x, window, ends)` takes

    x       (B, L, dims) the embeddings of the window's events
    window  a `Window`, whose `get_causal_mask(ends)` says which events each query may read
    ends    a slice that selects the S columns at which a query ends

and returns `(B, S, dims)` queries. In training, every column may end a query.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pinsage.data.histories import Window
from pinsage.system.kernels import dropout, gather_rows, weighted_sum
from pinsage.training.config import get_variant
from pinsage.training.context import ContextEmbedding

NUM_HEADS = 4
NUM_ATTENTION_LAYERS = 2
RESIDUAL_SCALE = 0.3
SESSION_DECAYS = (0.4, 0.95)  # the factor on an event's weight for each later session
EVENT_DROPOUT_SCALE = 0.7  # dropout of the inputs, relative to --query-dropout


class MeanEncoder(nn.Module):
    """The mean of the history's item embeddings. It has no parameters."""

    def __init__(self, dims: int, length: int, dropout: float) -> None:
        super().__init__()

    def forward(self, x: Tensor, window: Window, ends: slice) -> Tensor:
        if x.shape[1] == 1:
            return x
        causal_mask = window.get_causal_mask(ends).to(x.dtype)  # (B, S, L)
        return causal_mask @ x / causal_mask.sum(2, keepdim=True)


class RelativePositionPooling(nn.Module):
    """Multi-head attention over a history, with a learned logit for each head and distance."""

    def __init__(self, dims: int, length: int) -> None:
        super().__init__()
        self.num_heads = math.gcd(dims, NUM_HEADS)
        # The heads start as power laws, from nearly flat to nearly all on the latest item.
        exponents = torch.linspace(0.3, 3, self.num_heads)
        self.logits = nn.Parameter(-torch.arange(length).log1p()[:, None] * exponents / 5)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)  # (B, heads, L, dims / heads)

    def forward(
        self, values: Tensor, window: Window, ends: slice, attention_logits: Tensor | None = None
    ) -> Tensor:
        lags = window.get_lags(ends).clamp(min=0)  # (S, L)
        # The factor lets these few parameters move faster than the learning rate would move them.
        position_logits = gather_rows(5 * self.logits, lags).permute(2, 0, 1)  # (heads, S, L)
        mask = torch.where(window.get_causal_mask(ends), 0.0, -1e4)[:, None]  # (B, 1, S, L)
        logits = position_logits.to(values.dtype).contiguous() + mask.to(values.dtype)
        if attention_logits is not None:
            logits = logits + attention_logits
        pooled = logits.softmax(-1) @ self.split_heads(values)  # (B, heads, S, dims / heads)
        return pooled.transpose(1, 2).flatten(2)


class GatedMLP(nn.Module):
    """A SwiGLU feed-forward layer."""

    def __init__(self, input_dims: int, hidden_dims: int, output_dims: int) -> None:
        super().__init__()
        self.gate = nn.Linear(input_dims, hidden_dims)
        self.up = nn.Linear(input_dims, hidden_dims)
        self.down = nn.Linear(hidden_dims, output_dims)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PoolingEncoder(nn.Module):
    """A recency-weighted mean, corrected by a small MLP that also reads the latest item."""

    def __init__(self, dims: int, length: int, dropout: float) -> None:
        super().__init__()
        self.pool = RelativePositionPooling(dims, length) if length > 1 else None
        self.mlp = GatedMLP(2 * dims, 2 * dims, dims)
        self.dropout = dropout

    def forward(self, x: Tensor, window: Window, ends: slice) -> Tensor:
        x = dropout(x, EVENT_DROPOUT_SCALE * self.dropout, self.training)
        pooled = x if self.pool is None else self.pool(x, window, ends)  # (B, S, dims)
        pooled = dropout(pooled, self.dropout, self.training)
        latest = dropout(x[:, ends], self.dropout, self.training)
        return pooled + self.mlp(torch.cat([pooled, latest], dim=2))


class AttentionLayer(nn.Module):
    """A pre-norm transformer layer with causal attention and relative positions."""

    def __init__(self, dims: int, length: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Linear(dims, dims)
        self.key = nn.Linear(dims, dims)
        self.value = nn.Linear(dims, dims)
        self.out = nn.Linear(dims, dims)
        self.pool = RelativePositionPooling(dims, length)
        self.mlp = GatedMLP(dims, 2 * dims, dims)
        self.dropout = dropout

    def forward(self, x: Tensor, window: Window, ends: slice) -> Tensor:
        normalized = F.layer_norm(x, x.shape[-1:])
        queries = self.pool.split_heads(self.query(normalized[:, ends]))
        keys = self.pool.split_heads(self.key(normalized))
        attention_logits = queries * keys.shape[-1] ** -0.5 @ keys.mT  # (B, heads, S, L)
        attended = self.out(self.pool(self.value(normalized), window, ends, attention_logits))
        x = x[:, ends].add(dropout(attended, self.dropout, self.training), alpha=RESIDUAL_SCALE)
        transformed = self.mlp(F.layer_norm(x, x.shape[-1:]))
        return x.add(dropout(transformed, self.dropout, self.training), alpha=RESIDUAL_SCALE)


class AttentionEncoder(nn.Module):
    """A small causal transformer."""

    def __init__(self, dims: int, length: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            AttentionLayer(dims, length, dropout) for _ in range(NUM_ATTENTION_LAYERS)
        )
        self.scale = nn.Parameter(torch.full((dims,), 0.2))

    def forward(self, x: Tensor, window: Window, ends: slice) -> Tensor:
        *inner_layers, last_layer = self.layers
        for layer in inner_layers:
            x = layer(x, window, slice(None))
        x = last_layer(x, window, ends)
        return F.layer_norm(x, x.shape[-1:]) * self.scale.to(x.dtype)


class SessionEncoder(nn.Module):
    """Decayed sums of a long history's embeddings, one for each decay and event type.

    All events of a session count alike, so their order changes nothing. Unlike the other encoders
    it reads the table of embeddings, and makes one query for each row, with no `(B, L, dims)` tensor.

    The sums' scales are learned only if they must weigh event types. A free scale grows until it
    cancels the embeddings' weight decay, which costs up to a sixth of NDCG on a random split.
    """

    def __init__(self, dims: int, length: int, dropout: float, num_event_types: int = 0) -> None:
        super().__init__()
        self.num_event_types = max(1, num_event_types)
        num_sums = len(SESSION_DECAYS) * self.num_event_types
        self.scales = nn.ParameterList(torch.ones(dims) for _ in range(num_sums))
        self.scales.requires_grad_(self.num_event_types > 1)
        self.dropout = dropout

    def forward(self, item_embeddings: Tensor, window: Window) -> Tensor:
        is_start = window.is_timestep_start
        session_lags = is_start.sum(1, keepdim=True) - is_start.cumsum(1)  # (B, L)
        is_event = window.get_causal_mask(slice(-1, None))[:, 0].float()
        is_event = dropout(is_event, EVENT_DROPOUT_SCALE * self.dropout, self.training)
        sums = []
        for decay in SESSION_DECAYS:
            weights = F.normalize(is_event * decay**session_lags)  # 1 / sqrt(n) for n equal events
            for event_type in range(self.num_event_types):
                type_weights = weights * (window.types == event_type)
                sums.append(weighted_sum(item_embeddings, window.items, type_weights))
        sums_by_kind = dropout(torch.stack(sums), self.dropout, self.training)  # (sums, B, dims)
        return (torch.stack(list(self.scales))[:, None] * sums_by_kind).sum(0)


ENCODERS: dict[str, type[nn.Module]] = {
    "mean": MeanEncoder,
    "pool": PoolingEncoder,
    "attention": AttentionEncoder,
    "visits": SessionEncoder,
}


class QueryEncoder(nn.Module):
    """Looks up a window's item embeddings, adds their context, and applies `ENCODERS[kind]`.

    Args:
        length: the most events that a query reads.
        context: add embeddings of each event's time, rating and type. `mean` never has them.
        num_event_types: how many types of event a history can have.
    """

    def __init__(
        self,
        kind: str,
        dims: int,
        length: int,
        *,
        dropout: float = 0.0,
        context: bool = True,
        num_event_types: int = 0,
    ) -> None:
        super().__init__()
        encoder_class = get_variant(ENCODERS, kind, "query_encoder")
        self.dims = dims
        self.length = length
        self.sums_sessions = issubclass(encoder_class, SessionEncoder)
        self.context = None
        self.event_types = None
        if self.sums_sessions:
            self.encoder = encoder_class(dims, length, dropout, num_event_types)
            return
        self.encoder = encoder_class(dims, length, dropout)
        if context and encoder_class is not MeanEncoder:
            self.context = ContextEmbedding(dims)
            self.event_types = (
                nn.Parameter(torch.zeros(num_event_types, dims)) if num_event_types else None
            )

    def length_for(self, longest_history: int) -> int:
        """Return the window length for histories up to that long. A sum needs no padding."""
        return min(self.length, longest_history) if self.sums_sessions else self.length

    def floats_per_query(self, length: int) -> int:
        """Estimate how many floats one query of `length` events holds at once."""
        if self.sums_sessions:
            return length * self.dims
        attention_floats = (
            4 * NUM_HEADS * length if isinstance(self.encoder, AttentionEncoder) else 0
        )
        return length * (8 * self.dims + attention_floats)

    def forward(
        self, item_embeddings: Tensor, window: Window, ends: slice = slice(-1, None)
    ) -> Tensor:
        """Return `(B * S, dims)`: a query for each of the S columns `ends` of each row."""
        if self.sums_sessions:
            return self.encoder(item_embeddings, window)
        if self.length == 1:  # each event is a history by itself
            window = Window(*(column[:, ends].reshape(-1, 1) for column in window))
            ends = slice(None)
        x = gather_rows(item_embeddings, window.items)  # (B, L, dims)
        if self.context is not None:
            x = x.add_(self.context(window))
        if self.event_types is not None:
            x = x + gather_rows(self.event_types, window.types)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.encoder(x, window, ends).flatten(0, 1)
