"""The layers of PinSAGE (Ying et al., KDD 2018).

`LinearProjector` turns an item's features into its input, `WeightedSAGEConv` is the paper's
Algorithm 1, `SAGENet` stacks it, and `ItemToItemScorer` scores the training pairs.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pinsage.data.features import Feature
from pinsage.system.kernels import dropout, gather_rows, get_first_rows, weighted_sum
from pinsage.training.batches import Block, Negatives, Positives
from pinsage.training.config import get_variant
from pinsage.training.masking import mask_per_query_negatives, mask_shared_negatives


class WeightedSAGEConv(nn.Module):
    """One graph convolution over importance neighborhoods.

        n_u = pool({ReLU(Q h_v) : v in N(u)}, visit counts)
        z_u = ReLU(W [n_u, h_u]), normalized to length 1

    Args:
        input_dims: dimension of `h`.
        hidden_dims: dimension of the neighbors' messages.
        output_dims: dimension of the result.
        act: the activation function.
        pooling: a key of `POOLINGS`.
        dropout: probability of dropout before `Q` and before `W`.

    Shapes:
        `h` is `(sources, input_dims)`, and the result is `(destinations, output_dims)`.
    """

    def __init__(
        self,
        input_dims: int,
        hidden_dims: int,
        output_dims: int,
        act: Callable[[Tensor], Tensor] = F.relu,
        *,
        pooling: str = "importance",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.Q = nn.Linear(input_dims, hidden_dims)
        self.W = nn.Linear(hidden_dims + input_dims, output_dims)
        self.act = act
        self.pool = get_variant(POOLINGS, pooling, "pooling")
        self.dropout = dropout

    def forward(self, h: Tensor, block: Block) -> Tensor:
        h_src = dropout(h, self.dropout, self.training)
        messages = self.act(self.Q(h_src))  # (sources, hidden)
        pooled = self.pool(messages, block)  # (destinations, hidden)

        h_dst = get_first_rows(h, block.num_destinations).to(pooled.dtype)
        concatenated = torch.cat([pooled, h_dst], dim=1)  # (destinations, hidden + input)
        concatenated = dropout(concatenated, self.dropout, self.training)
        z = self.act(self.W(concatenated))  # (destinations, output)
        return l2_normalize(z)


def importance_pool(messages: Tensor, block: Block) -> Tensor:
    """Average the neighbors' messages by visit count. An item with no neighbors gets zeros."""
    weights = block.weights / block.weights.sum(1, keepdim=True).clamp(min=1e-12)
    return weighted_sum(messages, block.neighbors, weights)


def mean_pool(messages: Tensor, block: Block) -> Tensor:
    """Average the neighbors' messages with equal weights."""
    return importance_pool(messages, Block(block.neighbors, block.weights.sign()))


def max_pool(messages: Tensor, block: Block) -> Tensor:
    """Take the elementwise maximum. An empty slot holds zeros, the minimum of a ReLU."""
    neighbor_messages = gather_rows(messages, block.neighbors)  # (destinations, T, hidden)
    is_neighbor = block.weights > 0
    return (neighbor_messages * is_neighbor[:, :, None]).amax(1)


# The values of --pooling. Each maps (sources, hidden) messages to (destinations, hidden).
POOLINGS = {"importance": importance_pool, "mean": mean_pool, "max": max_pool}


def l2_normalize(h: Tensor) -> Tensor:
    """Scale each row to length 1. A row of zeros stays zero."""
    squared_norms = (h * h).sum(-1, keepdim=True)
    return h * (squared_norms + 1e-12).rsqrt().to(h.dtype)


class SAGENet(nn.Module):
    """`n_layers` graph convolutions, one for each block.

    Args:
        layer_dims: dimension of the messages and of all but the last layer's output. 0 stands
            for `hidden_dims`.
        mlp: end in the paper's two-layer MLP. Otherwise the input is added, as in DGL's example.
        layer_scale: the factor on the last layer's output in that sum.
        xavier: initialize the layers as DGL's example does, and not by PyTorch's default.
    """

    def __init__(
        self,
        hidden_dims: int,
        n_layers: int,
        *,
        layer_dims: int = 0,
        pooling: str = "importance",
        dropout: float = 0.0,
        mlp: bool = False,
        layer_scale: float = 1.0,
        xavier: bool = False,
    ) -> None:
        super().__init__()
        layer_dims = layer_dims or hidden_dims
        self.convs = nn.ModuleList()
        for index in range(n_layers):
            input_dims = hidden_dims if index == 0 else layer_dims
            output_dims = hidden_dims if index == n_layers - 1 else layer_dims
            self.convs.append(
                WeightedSAGEConv(
                    input_dims, layer_dims, output_dims, pooling=pooling, dropout=dropout
                )
            )
        self.layer_scale = layer_scale
        self.mlp = None
        if mlp:
            self.mlp = nn.Sequential(
                nn.Linear(hidden_dims, hidden_dims),
                nn.ReLU(),
                nn.Linear(hidden_dims, hidden_dims, bias=False),
            )
        if xavier:
            self.convs.apply(initialize_xavier)

    def forward(self, x: Tensor, blocks: Sequence[Block]) -> Tensor:
        h = x
        # A model with no layers still has one block, which carries the input.
        for conv, block in zip(self.convs, blocks, strict=bool(self.convs)):
            h = conv(h, block)
        return self.compute_output(get_first_rows(x, len(h)), h)

    def compute_output(self, x: Tensor, h: Tensor) -> Tensor:
        """Combine the items' inputs `x` and the last layer's output `h` into their embeddings."""
        if self.mlp is not None:
            return l2_normalize(self.mlp(h).float())
        return x + self.layer_scale * h if self.convs else x


def initialize_xavier(module: nn.Module) -> None:
    """Give a linear module Xavier's weights for a ReLU, and a zero bias."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight, gain=nn.init.calculate_gain("relu"))
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def create_embedding(num_rows: int, dims: int, std: float, sparse: bool = False) -> nn.Embedding:
    """Create an embedding whose row 0, for "unknown", starts as zeros.

    With `sparse`, only the rows in use get gradients.
    """
    weight = torch.randn(num_rows, dims).mul_(std)
    weight[0] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, sparse=sparse)


def embed_ids(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """Look up item `ids`. The id -1, and the ids of items added after training, share row 0."""
    rows = ids + 1
    return embedding(rows * (rows < embedding.num_embeddings))


class BagOfWords(nn.Module):
    """The mean of the embeddings of a text's tokens. Token 0 is padding."""

    def __init__(self, *, vocabulary_size: int, hidden_dims: int, scale: float = 0.1) -> None:
        super().__init__()
        self.words = create_embedding(vocabulary_size, hidden_dims, scale)

    def forward(self, tokens: Tensor) -> Tensor:
        is_token = (tokens > 0).float()  # (items, tokens)
        weights = is_token / is_token.sum(1, keepdim=True).clamp(min=1)
        return weighted_sum(self.words.weight, tokens, weights)


class LinearProjector(nn.Module):
    """An item's input: the sum of its ID embedding and of one projection for each feature.

    Args:
        num_ids: number of items with an ID embedding, or 0 for none.
        scale: standard deviation of the initial ID embeddings, or 0 for Xavier's rule.
        sparse: give the tables that grow with the catalog sparse gradients.
    """

    def __init__(
        self,
        *,
        features: list[Feature],
        hidden_dims: int,
        num_ids: int = 0,
        scale: float = 0.2,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(
            create_projection(feature, hidden_dims, scale / 2, sparse) for feature in features
        )
        self.ids = create_embedding(num_ids + 1, hidden_dims, scale, sparse) if num_ids else None
        if scale == 0:
            for weight in self.inputs.parameters():
                nn.init.xavier_uniform_(weight)
            if self.ids is not None:
                nn.init.xavier_uniform_(self.ids.weight.data[1:])

    def forward(self, ids: Tensor, features: Sequence[Tensor]) -> Tensor:
        terms = [] if self.ids is None else [embed_ids(self.ids, ids)]
        for projection, values in zip(self.inputs, features, strict=True):
            term = projection(values)
            if isinstance(projection, nn.Embedding):
                term = term * (values > 0)[:, None]  # an unknown category adds nothing
            terms.append(term)
        return sum(terms[1:], start=terms[0].float())  # (items, hidden)


def create_projection(feature: Feature, hidden_dims: int, std: float, sparse: bool) -> nn.Module:
    """Create the module that maps one encoded feature to `hidden_dims` numbers."""
    if feature.kind == "category":
        return create_embedding(feature.size, hidden_dims, std, sparse)
    if feature.kind == "text":
        return BagOfWords(vocabulary_size=feature.size, hidden_dims=hidden_dims, scale=std)
    linear = nn.Linear(feature.size, hidden_dims, bias=False)
    nn.init.normal_(linear.weight, std=std)
    return linear


class ItemToItemScorer:
    """Scores one batch's pairs: score(q, i) = q · z_i + b_i, which is also what retrieval ranks by.

    Args:
        biases: `(items in the batch,)`, the b of each row of `item_embeddings`.
        margin: by how much a loss should keep a positive's score above a negative's.
    """

    def __init__(self, biases: Tensor, margin: float = 1.0) -> None:
        self.biases = biases
        self.margin = margin

    def score_positives(
        self, queries: Tensor, item_embeddings: Tensor, positives: Positives
    ) -> Tensor:
        """Return the `(Q, M)` scores of each query's positives."""
        return self._score_rows(queries, item_embeddings, positives.items, positives.offsets)

    def score_negatives(
        self, queries: Tensor, item_embeddings: Tensor, positives: Positives, negatives: Negatives
    ) -> Tensor:
        """Return `(Q, N + H)` scores: of the N shared negatives, then of each query's own H.

        A negative that must not count, such as a positive of its query, gets a very low score.
        """
        scores = []
        if negatives.shared.numel():
            scores.append(
                self.score_shared_negatives(queries, item_embeddings, positives, negatives).float()
            )
        if negatives.per_query.numel():
            scores.append(
                self.score_per_query_negatives(queries, item_embeddings, positives, negatives)
            )
        return scores[0] if len(scores) == 1 else torch.cat(scores, dim=1)

    def score_shared_negatives(
        self, queries: Tensor, item_embeddings: Tensor, positives: Positives, negatives: Negatives
    ) -> Tensor:
        """Return the first `(Q, N)` scores of `score_negatives`."""
        embeddings = gather_rows(item_embeddings, negatives.shared)  # (N, hidden)
        scores = F.linear(queries, embeddings, gather_rows(self.biases, negatives.shared))
        if negatives.shared_offsets is not None:
            scores = scores + negatives.shared_offsets
        return mask_shared_negatives(scores, positives, negatives)

    def score_per_query_negatives(
        self, queries: Tensor, item_embeddings: Tensor, positives: Positives, negatives: Negatives
    ) -> Tensor:
        """Return the last `(Q, H)` scores of `score_negatives`."""
        scores = self._score_rows(
            queries, item_embeddings, negatives.per_query, negatives.per_query_offsets
        )
        return mask_per_query_negatives(scores, positives, negatives)

    def _score_rows(
        self, queries: Tensor, item_embeddings: Tensor, rows: Tensor, offsets: Tensor | None
    ) -> Tensor:
        embeddings = gather_rows(item_embeddings, rows).to(queries.dtype)  # (Q, M, hidden)
        scores = (queries[:, None] * embeddings).sum(2) + gather_rows(self.biases, rows)
        return scores if offsets is None else scores + offsets
