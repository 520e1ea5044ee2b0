"""The score that recommendations are ranked by: a linear ensemble.

    score(history, i) = w × network(history, i)
                      + Σ w_h × log_popularity_h(query time, i)
                      + w_conversion × log_conversion_rate(i), with event types
                      + Σ w_c × component_c(history, i)

components.py lists the components, and fitting.py finds the weights on validation.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.data.popularity import HALF_LIVES, POPULARITY_PRIOR_WEIGHTS, DecayedPopularity
from pinsage.ranking.components import COMPONENTS, TRANSFORMS, Component, compute_event_weights
from pinsage.ranking.counts import Counts
from pinsage.ranking.scorers import EmbeddingScorer, LatestItemScorer
from pinsage.ranking.tables import EventWeights, LowRank, get_entries
from pinsage.ranking.terms import (
    Cache,
    EncodedScores,
    ItemPairs,
    ProductTerm,
    Term,
    TermScorer,
    get_cached,
    to_tensor,
)

CONVERSION = "conversion"
ITEM_PRIORS = (*HALF_LIVES, CONVERSION)  # these depend on no history's items

Weights = dict[str, float]  # by "network", one of `ITEM_PRIORS`, or a component's name


@dataclass(frozen=True)
class Blend(TermScorer):
    """A weighted sum of the network's score, the items' popularity and the components.

    Attributes:
        network: None for a score of the statistics alone.
        weights: a name that is missing has the weight 0.
        device: where a blend without a network is scored. With one, it is the network's device.
    """

    network: EmbeddingScorer | LatestItemScorer | None
    counts: Counts
    weights: Weights
    components: dict[str, Component] = field(default_factory=lambda: COMPONENTS)
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        unknown = self.weights.keys() - {"network", *ITEM_PRIORS, *self.components}
        if unknown:
            raise ValueError(f"weights has names that are not in components: {sorted(unknown)}")

    @classmethod
    def with_popularity_prior(cls, network: EmbeddingScorer, trend: DecayedPopularity) -> "Blend":
        """Return the network's score plus the popularity prior that it was trained on top of."""
        weights = {"network": 1.0} | POPULARITY_PRIOR_WEIGHTS
        return cls(network, Counts({}, trend, network.question), weights)

    @cached_property
    def active_components(self) -> dict[str, Component]:
        """The components whose weight is not 0."""
        return {name: self.components[name] for name in self.components if self.weights.get(name)}

    @cached_property
    def offsets(self) -> Tensor:
        """The `(snapshots, items)` weighted sum of the item priors and the network's biases."""
        offsets = torch.zeros(1, self.counts.num_items, device=self._device)
        for index, name in enumerate(HALF_LIVES):
            if weight := self.weights.get(name):
                log_popularity = self.counts.get_log_popularity(self._device)[index]
                offsets = offsets.add(log_popularity, alpha=weight)
        if weight := self.weights.get(CONVERSION):
            offsets.add_(self._log_conversion_rates, alpha=weight)
        if self.network:
            offsets.add_(self.network.biases, alpha=self.weights.get("network", 0))
        return offsets.expand(len(self.counts.trend.snapshot_times), -1)

    def get_item_biases(self) -> Tensor:
        """Return the `(items,)` offsets at the end of the log."""
        return self.offsets[-1]

    def encode(self, histories: Histories, cache: Cache) -> EncodedScores:
        terms: dict[Term, float] = {}
        if self.network and self.weights.get("network"):
            terms[self.network.build_term(histories, cache)] = self.weights["network"]
        for name, component in self.active_components.items():
            term = self.build_term(component, histories, cache)
            terms[term] = terms.get(term, 0) + self.weights[name]
        terms = _merge_products(terms)
        return EncodedScores(self.offsets, self.get_snapshot_indices(histories, cache), terms)

    def get_event_weights(
        self, component: Component, histories: Histories, cache: Cache
    ) -> EventWeights:
        """Return what `component` reads. Under `--query latest` that is the latest item alone."""
        if self._latest_item_only:
            histories = histories.get_last_events(1)
            cache = cache.setdefault("latest item", {})
        return compute_event_weights(component, histories, self.counts, cache)

    def build_term(self, component: Component, histories: Histories, cache: Cache) -> Term:
        """Return the unweighted term of `component`."""
        table = self.counts.get_device_table(
            component.table, component.popularity_exponent, self._device
        )

        def build() -> Term:
            if component == component.unfiltered:
                events = self.get_event_weights(component, histories, cache)
                return table.build_term(events, TRANSFORMS[component.transform])
            term = self.build_term(component.unfiltered, histories, cache)
            assert isinstance(term, ProductTerm)
            gains = self.counts.get_spectral_gains(component.spectral_exponent, component.max_rank)
            return ProductTerm(term.queries * to_tensor(gains, self._device), term.item_embeddings)

        return get_cached(cache, (id(table), component, self._latest_item_only), build)

    def get_table_entries(
        self, component: Component, source_items: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return the entries `[source_items[n], items[n]]` of the table as `component` reads it."""
        table = self.counts.tables[component.table]
        if isinstance(table, LowRank) and component != component.unfiltered:
            gains = self.counts.get_spectral_gains(component.spectral_exponent, component.max_rank)
            entries = get_entries(table, source_items, items, gains)
        else:
            entries = get_entries(table, source_items, items)
        if component.popularity_exponent:
            entries = entries * self.counts.get_item_scales(component.popularity_exponent)[items]
        return entries

    def score_components(
        self, histories: Histories, items: Tensor, cache: Cache | None = None
    ) -> dict[str, Tensor]:
        """Return the unweighted values of everything that `weights` names and that has a table.

        `items` and each result have the shape `(histories, columns)`.
        """
        cache = {} if cache is None else cache
        pairs = ItemPairs.from_matrix(items.to(self._device))
        values = {}
        if self.network and "network" in self.weights:
            values["network"] = self.network.encode(histories, cache).score_pairs(pairs)
        snapshot_indices = self.get_snapshot_indices(histories, cache)[pairs.row_indices]
        for index, name in enumerate(HALF_LIVES):
            if name in self.weights:
                log_popularity = self.counts.get_log_popularity(self._device)[index]
                values[name] = log_popularity[snapshot_indices, pairs.items]
        if CONVERSION in self.weights:
            values[CONVERSION] = self._log_conversion_rates[pairs.items]
        for name, component in self.components.items():
            if name in self.weights and component.table in self.counts.tables:
                values[name] = self.build_term(component, histories, cache).score_pairs(pairs)
        return {name: flat_values.view(items.shape) for name, flat_values in values.items()}

    @cached_property
    def item_embeddings(self) -> Tensor:
        """The network's embeddings beside the low-rank tables' item factors, `(items, dims)`."""
        blocks = [self.network.item_embeddings] if self.network else []
        blocks += [to_tensor(table.item_factors, self._device) for table in self._low_rank.values()]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def queries(self, histories: Histories, cache: Cache | None = None) -> Tensor:
        """Return the weighted `(histories, dims)` queries that go with `item_embeddings`."""
        cache = {} if cache is None else cache
        blocks = []
        if self.network:
            blocks.append(self.weights.get("network", 0) * self.network.queries(histories, cache))
        for table_name, table in self._low_rank.items():
            block = torch.zeros(len(histories), table.item_factors.shape[1], device=self._device)
            for name, component in self.active_components.items():
                if component.table == table_name:
                    term = self.build_term(component, histories, cache)
                    assert isinstance(term, ProductTerm)
                    block.add_(term.queries, alpha=self.weights[name])
            blocks.append(block)
        return torch.cat(blocks, dim=1)

    @cached_property
    def _device(self) -> torch.device:
        if self.network:
            return self.network.item_embeddings.device
        return torch.empty(0, device=self.device).device

    @property
    def _log_conversion_rates(self) -> Tensor:
        assert self.counts.log_conversion_rates is not None
        return to_tensor(self.counts.log_conversion_rates, self._device)

    @property
    def _latest_item_only(self) -> bool:
        return self.network is not None and self.network.latest_item_only

    @property
    def _low_rank(self) -> dict[str, LowRank]:
        tables = self.counts.tables
        return {name: table for name, table in sorted(tables.items()) if isinstance(table, LowRank)}

    def get_snapshot_indices(self, histories: Histories, cache: Cache) -> Tensor:
        """Return each history's row of `offsets` and of the log popularity."""

        def compute() -> Tensor:
            query_times = histories.get_query_times(self.counts.question)
            return to_tensor(self.counts.trend.get_snapshot_indices(query_times), self._device)

        return get_cached(cache, (id(self.counts.trend), self._device), compute)


def _merge_products(terms: dict[Term, float]) -> dict[Term, float]:
    """Add up the queries of product terms with the same item embeddings, to multiply only once."""
    merged: dict[Term, float] = {}
    products: dict[int, ProductTerm] = {}
    for term, weight in terms.items():
        if isinstance(term, ProductTerm):
            if earlier := products.get(id(term.item_embeddings)):
                queries = merged.pop(earlier) * earlier.queries + weight * term.queries
                term = ProductTerm(queries, term.item_embeddings)
                weight = 1.0
            products[id(term.item_embeddings)] = term
        merged[term] = weight
    return merged
