"""The baselines that training compares with. Each is one component on the blend's scoring path."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from pinsage.data.histories import Log
from pinsage.data.popularity import HALF_LIVES
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import Component
from pinsage.ranking.counts import LOW_PASS, Counts
from pinsage.ranking.event_tables import DEGREE_EXPONENT

TIE_BREAK_WEIGHT = 1e-7  # on the log popularity
MAX_EVENTS = 1000
MAX_DECAYED_EVENTS = 100
POPULARITY_EXPONENTS = (0.0, 0.5)
RP3BETA_EXPONENTS = (0.0, 0.3, 0.6)
PURE_SVD_RANKS = (16, 48, None)
MAX_COMBINED_TYPES = 3  # with more non-target types, they are tried singly and all together

Setting = Component | str  # a component, or a key of `HALF_LIVES`


class Baseline(NamedTuple):
    name: str
    query: str  # what it reads of a history: "none", "latest" or "history"
    settings: list[Setting]  # validation selects one


def _build_neighborhood_settings(table: str, decays: list[float], max_events: int) -> list[Setting]:
    return [
        Component(table, decay, max_events, popularity_exponent=exponent)
        for decay, exponent in itertools.product(decays, POPULARITY_EXPONENTS)
    ]


# The "walks" table is divided by both items' degrees to the power DEGREE_EXPONENT. RP3beta divides
# by the source's degree, and by the destination's to the power beta.
_RP3BETA = Component("walks", 1.0, MAX_EVENTS, distinct=True, source_exponent=DEGREE_EXPONENT - 1)
_BUY_AGAIN = Component("itself", 1.0, MAX_EVENTS, length_exponent=0, popularity_exponent=0.1)
_PURE_SVD = Component(LOW_PASS, 1.0, MAX_EVENTS, length_exponent=0.5, distinct=True)

BASELINES = [
    Baseline("recent bestsellers", "none", list(HALF_LIVES)),
    Baseline(
        "buy again", "history", [replace(_BUY_AGAIN, decay=decay) for decay in (0.6, 0.9, 1.0)]
    ),
    Baseline("item-kNN", "latest", _build_neighborhood_settings("walks", [1.0], 1)),
    Baseline("Markov chain", "latest", _build_neighborhood_settings("forward", [1.0], 1)),
    Baseline(
        "item-kNN with a decay",
        "history",
        _build_neighborhood_settings("walks", [0.5, 0.8, 1.0], MAX_DECAYED_EVENTS),
    ),
    Baseline(
        "Markov chain with a decay",
        "history",
        _build_neighborhood_settings("forward", [0.5, 0.8], MAX_DECAYED_EVENTS),
    ),
    Baseline(
        "RP3beta",
        "history",
        [
            replace(_RP3BETA, popularity_exponent=DEGREE_EXPONENT - beta)
            for beta in RP3BETA_EXPONENTS
        ],
    ),
    Baseline("PureSVD", "history", [replace(_PURE_SVD, max_rank=rank) for rank in PURE_SVD_RANKS]),
]


def _build_non_target_baseline(other_types: list[int]) -> Baseline:
    """Return the rule that ranks the items of a user's non-target events, the latest first."""
    sizes = {1, len(other_types)}
    if len(other_types) <= MAX_COMBINED_TYPES:
        sizes = set(range(1, len(other_types) + 1))
    rule = Component("itself", 1.0, MAX_EVENTS, length_exponent=0, distinct=True, lag_exponent=0.5)
    settings: list[Setting] = [
        replace(rule, event_types=types)
        for size in sorted(sizes)
        for types in itertools.combinations(other_types, size)
    ]
    return Baseline("latest non-target events", "history", settings)


def list_baselines(log: Log, include_seen: bool) -> list[Baseline]:
    """Return the baselines that can score above 0 on this log."""
    baselines = [baseline for baseline in BASELINES if include_seen or baseline.name != "buy again"]
    if not log.question.strategy.is_ordered:
        baselines = [baseline for baseline in baselines if "Markov" not in baseline.name]
    other_types = [
        index for index, name in enumerate(log.event_types) if name not in log.target_events
    ]
    if other_types:
        baselines.append(_build_non_target_baseline(other_types))
    return baselines


def build_baseline_scorer(
    setting: Setting, counts: Counts, device: torch.device | str = "cpu"
) -> Blend:
    if isinstance(setting, str):
        return Blend(None, counts, {setting: 1.0}, {}, device)
    weights = {"baseline": 1.0, "popularity": TIE_BREAK_WEIGHT}
    return Blend(None, counts, weights, {"baseline": setting}, device)
