"""The tensors that a query encoder reads: fixed-length rows of consecutive events."""

from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """B rows of L consecutive events. A row may continue from one user's events into the next's."""

    items: Tensor  # (B, L)
    position_in_sequence: Tensor  # (B, L) the number of earlier events of the same user
    times: Tensor  # (B, L) NaN if unknown
    gaps: Tensor  # (B, L) time since the user's previous event; inf for the first, NaN if unknown
    ratings: Tensor  # (B, L) NaN if unknown
    is_timestep_start: Tensor  # (B, L) see `SplitConfig.max_time_gap`
    types: Tensor  # (B, L) indices into `Log.event_types`; zeros if the log has none

    def get_lags(self, ends: slice = slice(None)) -> Tensor:
        """Return the `(S, L)` distances from each column to each of the S columns in `ends`."""
        columns = torch.arange(self.items.shape[1], device=self.items.device)
        return columns[ends, None] - columns

    def get_causal_mask(self, ends: slice = slice(None)) -> Tensor:
        """Return a `(B, S, L)` mask of the events in the history that ends at each of `ends`."""
        lags = self.get_lags(ends)
        return (lags >= 0) & (lags <= self.position_in_sequence[:, ends, None])
