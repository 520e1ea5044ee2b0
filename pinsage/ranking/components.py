"""The blend's components: each says which table a history reads, and how its events are weighted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from pinsage.data.arrays import pack_pairs
from pinsage.data.histories import Histories
from pinsage.ranking.counts import Counts
from pinsage.ranking.tables import EventWeights, Transform
from pinsage.ranking.terms import Cache, get_cached

MAX_EVENT_TYPES = 16  # later types get no components of their own
MIN_DECAY_WEIGHT = 0.15  # an event whose weight has decayed below this is not read
# A concave transform keeps much evidence from counting for too much. These work in place.
TRANSFORMS: dict[str | None, Transform | None] = {
    None: None,
    "sqrt": lambda values: values.rsqrt_().reciprocal_(),  # MKL's sqrt is 8 times slower on zeros
    "log1p": torch.log1p_,
    "sign": torch.Tensor.sign_,
}


@dataclass(frozen=True)
class Component:
    """`transform(Σ weight(event) × table[item(event)])` over the last events of a history.

    Attributes:
        table: a key of `Counts.tables`.
        decay: the factor on an event's weight for each later timestep of its history.
        max_events: how many of the last events are read. None reads all.
        transform: a key of `TRANSFORMS`. A table with negative entries takes None or "sign".
        length_exponent: the weights are divided by this power of their sum. 1 gives a weighted
            mean of the table's rows, and 0 a weighted sum.
        distinct: whether only the latest event with each item is read.
        event_types: the only values of `Histories.types` that are read. None reads all.
        lag_exponent: an event's weight is divided by this power of 1 plus the number of later
            timestamps in its history.
        source_exponent: an event's weight is multiplied by this power of its item's degree.
        popularity_exponent: the table's columns are multiplied by this power of the item's degree.
            Both degrees are relative to the mean degree.
        spectral_exponent: the dimensions of the low-pass table are weighted by this power of
            their eigenvalues. A higher power is a longer walk.
        max_rank: how many dimensions of the low-pass table are used. None uses all.
    """

    table: str
    decay: float = 1.0
    max_events: int | None = None
    transform: str | None = None
    length_exponent: float = 1.0
    distinct: bool = False
    event_types: tuple[int, ...] | None = None
    lag_exponent: float = 0.0
    source_exponent: float = 0.0
    popularity_exponent: float = 0.0
    spectral_exponent: float = 0.0
    max_rank: int | None = None

    @cached_property
    def unfiltered(self) -> "Component":
        """This component with equal weights on all the dimensions of the low-pass table."""
        return replace(self, spectral_exponent=0.0, max_rank=None)


def build_event_type_components(event_type: int) -> dict[str, Component]:
    """Return the components that read only the events of one type."""
    seen = Component("itself", 1.0, 2000, None, 0, distinct=True, event_types=(event_type,))
    return {
        f"had, type {event_type}": seen,
        f"had lately, type {event_type}": replace(seen, lag_exponent=0.5),
    }


# Runs store their weights under these names, so an entry must never change its meaning.
COMPONENTS = {
    "walks": Component("walks", 0.9, 256, "sqrt"),
    "forward": Component("forward", 0.4, 256, "sqrt"),
    "back": Component("back", 0.4, 256, "sqrt"),
    "likeness": Component("likeness", 0.75, 256, "sqrt"),
    "had": Component("itself", 1.0, 2000, "sign", length_exponent=0),
    "had lately": Component("itself", 0.9, 2000, "log1p", length_exponent=0),
    "habit": Component("habit", 1.0, 2000, "log1p", length_exponent=0),
    "had often": Component("itself", 0.97, 2000, "sqrt", 0.5),
    "latest walks": Component("walks", 0.5, 256, "sqrt", popularity_exponent=0.5),
    "whole-history walks": Component(
        "walks",
        1.0,
        1000,
        "sqrt",
        0.5,
        distinct=True,
        source_exponent=-0.25,
        popularity_exponent=0.15,
    ),
    "low-pass": Component("low-pass", 1.0, 1000, None, 0.5, distinct=True),
    "low-pass walks": Component(
        "low-pass", 1.0, 1000, None, 0.5, distinct=True, spectral_exponent=1
    ),
}
for _event_type in range(MAX_EVENT_TYPES):
    COMPONENTS |= build_event_type_components(_event_type)


def get_table_names(weight_sets: Iterable[dict[str, float]]) -> set[str]:
    """Return the tables that a component with a non-zero weight in any of the sets reads."""
    names = {name for weights in weight_sets for name, weight in weights.items() if weight}
    return {COMPONENTS[name].table for name in names & COMPONENTS.keys()}


class _Events(NamedTuple):
    positions: np.ndarray  # (events,) in the arrays of the histories
    row_indices: np.ndarray  # (events,)
    weights: np.ndarray  # (events,) float32

    def filter(self, keep_mask: np.ndarray) -> "_Events":
        if keep_mask.all():
            return self
        indices = keep_mask.nonzero()[0]
        return _Events(*(array[indices] for array in self))


def _list_events(
    component: Component, histories: Histories, max_time_gap: float, cache: Cache
) -> _Events:
    """Return the last `max_events` events with their decayed weights, less the negligible ones."""
    decay = min(max(component.decay, 1e-9), 1 - 1e-9)
    max_lag = int(math.log(MIN_DECAY_WEIGHT) / math.log(decay))
    max_events = component.max_events
    if max_time_gap < 0 and component.decay < 1:  # every event is a timestep of its own
        max_events = min(max_lag + 1, max_events or max_lag + 1)
    longest = get_cached(cache, "longest history", lambda: int(histories.lengths.max(initial=0)))
    max_events = longest if max_events is None else min(max_events, longest)
    if max_events < longest:
        histories = histories.get_last_events(max_events)
    positions, row_indices = get_cached(cache, ("positions", max_events), histories.get_positions)

    def get_lags(gap: float) -> np.ndarray:
        key = ("lags", max_events, gap)
        return get_cached(cache, key, lambda: histories.get_timestep_lags(gap))

    weights = np.ones(len(positions), np.float32)
    if component.lag_exponent and max_time_gap < np.inf:
        timestamp_lags = get_lags(min(max_time_gap, 0.0)).astype(np.float32)
        weights = (1 + timestamp_lags) ** np.float32(-component.lag_exponent)
    if component.decay == 1:
        return _Events(positions, row_indices, weights)
    lags = get_lags(max_time_gap)
    indices = (lags <= max_lag).nonzero()[0]
    decays = np.float32(component.decay) ** lags[indices].astype(np.float32)
    return _Events(positions[indices], row_indices[indices], weights[indices] * decays)


def _select_events(
    component: Component, histories: Histories, max_time_gap: float, cache: Cache
) -> _Events:
    events = _list_events(component, histories, max_time_gap, cache)
    if component.event_types is not None:
        types = np.zeros_like(events.positions)
        if histories.types is not None:
            types = histories.types[events.positions]
        events = events.filter(np.isin(types, component.event_types))
    if component.distinct:
        pair_keys = pack_pairs(events.row_indices, histories.items[events.positions])
        sorted_keys = np.sort(pair_keys)  # several times faster than the hash table below
        if (sorted_keys[1:] == sorted_keys[:-1]).any():
            events = events.filter(~pd.Index(pair_keys).duplicated(keep="last"))
    return events


def compute_event_weights(
    component: Component, histories: Histories, counts: Counts, cache: Cache
) -> EventWeights:
    """Return the weight that each history gives to each row of the component's table.

    `cache` belongs to `histories`.
    """
    max_time_gap = counts.question.max_time_gap
    selection = (
        component.decay,
        component.lag_exponent,
        component.max_events,
        component.event_types,
        component.distinct,
    )
    positions, row_indices, weights = get_cached(
        cache,
        ("events", max_time_gap, selection),
        lambda: _select_events(component, histories, max_time_gap, cache),
    )
    items = histories.items[positions]
    if component.length_exponent:
        totals = np.bincount(row_indices, weights) ** component.length_exponent
        weights = weights / totals.astype(np.float32)[row_indices]
    if component.source_exponent:
        weights = weights * counts.get_item_scales(component.source_exponent)[items]
    return EventWeights(row_indices, items, weights, len(histories))
