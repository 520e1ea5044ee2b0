"""Embeddings of an event's context: its rating, the gap before it, and its period of the log."""

import numpy as np
import torch
from torch import Tensor, nn

from pinsage.data.histories import Histories, Window
from pinsage.system.kernels import gather_rows

NUM_BUCKETS = 16  # of gaps, and of ratings
NUM_PERIODS = 64


class ContextEmbedding(nn.Module):
    """The sum of three learned embeddings for each event of a window, `(B, L, dims)`.

    Each value is put in a bucket, of which bucket 0 stands for an unknown value.
    """

    edges: Tensor  # (2, buckets - 2) the bucket boundaries of gaps, and of ratings
    period_edges: Tensor
    end: Tensor  # of the last period

    def __init__(self, dims: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.zeros(2, NUM_BUCKETS - 2))
        self.vectors = nn.Parameter(torch.randn(2, NUM_BUCKETS, dims) * 0.02)
        self.register_buffer("period_edges", torch.zeros(NUM_PERIODS - 2, dtype=torch.float64))
        self.register_buffer("end", torch.tensor(torch.inf, dtype=torch.float64))
        self.periods = nn.Parameter(torch.randn(NUM_PERIODS, dims) * 0.02)

    def fit(self, train: Histories) -> None:
        """Take the boundaries from quantiles of `train`, so no unit of time or rating is assumed."""
        sample = train.sample(200_000)
        users = sample.get_positions()[1]
        gaps = np.diff(sample.times)[users[1:] == users[:-1]]
        # Most gaps are short and the rare long ones matter, so their buckets narrow toward the top.
        _set_quantiles(self.edges[0], gaps[gaps > 0], 1 - 0.7 ** np.arange(NUM_BUCKETS - 2))
        self.edges[0, -1] = torch.inf  # the last bucket is for a user's first event
        ratings = sample.ratings[~np.isnan(sample.ratings)]
        _set_quantiles(self.edges[1], ratings, np.linspace(0, 1, NUM_BUCKETS)[1:-1])

        period_edges = np.nanquantile(sample.times, np.linspace(0, 1, NUM_PERIODS)[1:-1])
        self.period_edges.copy_(torch.from_numpy(period_edges))
        last_events = train.ends[train.lengths > 0] - 1
        self.end.fill_(np.nanmax(train.times[last_events]))

    def forward(self, window: Window) -> Tensor:
        times = window.times.where(window.times <= self.end, torch.nan)  # no period is that late
        gaps = _get_buckets(window.gaps, self.edges[0])
        ratings = _get_buckets(window.ratings, self.edges[1])
        periods = _get_buckets(times, self.period_edges)
        pair_vectors = self.vectors[0, :, None] + self.vectors[1]  # (buckets, buckets, dims)
        embeddings = gather_rows(pair_vectors.flatten(0, 1), gaps * NUM_BUCKETS + ratings)
        return embeddings.add_(gather_rows(self.periods, periods))


def _set_quantiles(edges: Tensor, values: np.ndarray, levels: np.ndarray) -> None:
    if len(values):
        edges.copy_(torch.from_numpy(np.quantile(values, levels, method="lower")))


def _get_buckets(values: Tensor, edges: Tensor) -> Tensor:
    return (torch.bucketize(values, edges, right=True) + 1) * ~values.isnan()
