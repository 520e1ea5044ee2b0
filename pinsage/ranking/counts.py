"""Item-item statistics: for each item, the items that co-occur with it, follow it and precede it.

A dot product of two embeddings blurs what these tables record exactly. Pinterest likewise runs
random walks beside PinSAGE.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pinsage.data.histories import Histories
from pinsage.data.popularity import DecayedPopularity
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.event_tables import (
    build_cooccurrence_table,
    build_transition_table,
    compute_conversion_rates,
    compute_repeat_rates,
    select_cooccurrence_limits,
)
from pinsage.ranking.graph_filters import (
    compute_spectrum,
    multiply_top_k,
    normalize_interactions,
    select_rank,
)
from pinsage.ranking.tables import DeviceTable, LowRank, Table, move_table, multiply_columns
from pinsage.ranking.terms import Cache, get_cached, to_tensor

LOW_PASS = "low-pass"
OPTIONAL_TABLE_NAMES = (LOW_PASS, "back", "habit")
# The stored sparse tables, unless a run lists its own under "table-names".
DEFAULT_TABLE_NAMES = ("walks", "forward", "back", "likeness", "itself", "habit")


@dataclass(frozen=True)
class Counts:
    """The statistics of a set of events: `(items, items)` tables, and time-decayed popularity.

    Attributes:
        item_degrees: `(items,)` numbers of distinct users.
        eigenvalues: `(rank,)` those of the "low-pass" table's factors, relative to the largest.
        log_conversion_rates: `(items,)` for a log with event types; see `compute_conversion_rates`.
        long_rows: whether the "walks" table is as large as the log can afford, or of a fixed size.
    """

    tables: dict[str, Table]
    trend: DecayedPopularity
    question: SplitConfig
    item_degrees: np.ndarray | None = None
    eigenvalues: np.ndarray | None = None
    log_conversion_rates: np.ndarray | None = None
    long_rows: bool = False

    @classmethod
    def of(
        cls,
        histories: Histories,
        num_items: int,
        question: SplitConfig,
        likeness: sp.csr_matrix | None = None,
        *,
        table_names: Collection[str] = OPTIONAL_TABLE_NAMES,
        long_rows: bool = True,
        device: torch.device | str = "cpu",
    ) -> "Counts":
        """Count every event of `histories`.

        Args:
            likeness: the items' content similarity.
            table_names: the tables to build, besides "walks", "forward", "likeness" and "itself".
            device: where the low-pass filter is computed. The result is on the host.
        """
        first_occurrence_mask = histories.get_first_occurrence_mask()
        distinct = histories.filter_by_mask(first_occurrence_mask)
        item_degrees = np.bincount(distinct.items, minlength=num_items)
        empty = sp.csr_matrix((num_items, num_items), dtype=np.float32)
        identity = sp.identity(num_items, np.float32, "csr")
        tables = {"likeness": empty if likeness is None else likeness, "itself": identity}

        tables["forward"] = empty
        if question.strategy.is_ordered:
            tables["forward"] = build_transition_table(distinct, num_items, question.max_time_gap)
        if "back" in table_names:
            tables["back"] = multiply_top_k(tables["forward"], identity)
        limits = select_cooccurrence_limits(distinct.lengths) if long_rows else ()
        tables["walks"] = build_cooccurrence_table(distinct, num_items, *limits)
        if "habit" in table_names:
            rates = np.ones(num_items)
            if not first_occurrence_mask.all():
                targets = histories.filter_targets()
                rates = compute_repeat_rates(targets, num_items, question.max_time_gap)
            tables["habit"] = sp.diags(rates, dtype=np.float32, format="csr")
        log_conversion_rates = None
        if histories.is_target is not None:
            log_conversion_rates = np.log(
                compute_conversion_rates(histories, num_items), dtype=np.float32
            )
        eigenvalues = None
        if LOW_PASS in table_names:
            entries = (
                np.ones(len(distinct.items), bool),
                distinct.items,
                np.append(0, distinct.ends),
            )
            normalized = normalize_interactions(sp.csr_matrix(entries, (len(distinct), num_items)))
            del distinct, entries
            eigenvalues, factors = compute_spectrum(normalized, select_rank(item_degrees), device)
            # With rows of about unit length, the weights' scale does not depend on the catalog.
            factors *= np.float32(np.count_nonzero(item_degrees) / len(eigenvalues)) ** 0.5
            tables[LOW_PASS] = LowRank(factors, factors)
        trend = DecayedPopularity.from_histories(histories, num_items)
        return cls(
            tables, trend, question, item_degrees, eigenvalues, log_conversion_rates, long_rows
        )

    def with_low_pass_of(self, other: "Counts", num_warm_items: int) -> "Counts":
        """Take the low-pass factors of the first `num_warm_items` from `other`, and 0 for the rest."""
        table = other.tables.get(LOW_PASS)
        if not isinstance(table, LowRank):
            return self
        padding = ((0, self.num_items - num_warm_items), (0, 0))
        factors = np.pad(table.query_factors[:num_warm_items], padding)
        tables = self.tables | {LOW_PASS: LowRank(factors, factors)}
        return replace(self, tables=tables, eigenvalues=other.eigenvalues)

    @property
    def num_items(self) -> int:
        return self.trend.log_popularity.shape[2]

    def table(self, name: str) -> Any:
        """Return the table of that name."""
        return self.tables[name]

    def get_item_scales(self, exponent: float) -> np.ndarray:
        """Return that power of the items' degrees over their mean degree, `(items,)`."""

        def compute_scales() -> np.ndarray:
            assert self.item_degrees is not None
            mean_degree = self.item_degrees.sum() / max(1, np.count_nonzero(self.item_degrees))
            relative_degrees = self.item_degrees.clip(min=1) / max(1, mean_degree)
            return (relative_degrees**exponent).astype(np.float32)

        return get_cached(self._device_cache, ("item scales", exponent), compute_scales)

    def get_spectral_gains(self, exponent: float, max_rank: int | None) -> np.ndarray:
        """Return that power of the eigenvalues, with 0 from the index `max_rank` on."""
        assert self.eigenvalues is not None
        gains = self.eigenvalues ** np.float32(exponent)
        if max_rank is not None:
            gains[max_rank:] = 0
        return gains

    def get_device_table(
        self, name: str, popularity_exponent: float, device: torch.device
    ) -> DeviceTable:
        """Return a table, with its columns scaled, on `device`. It is copied there only once."""

        def build_table() -> DeviceTable:
            table = self.tables[name]
            if popularity_exponent:
                table = multiply_columns(table, self.get_item_scales(popularity_exponent))
            return move_table(table, device)

        return get_cached(self._device_cache, (name, popularity_exponent, device), build_table)

    def get_log_popularity(self, device: torch.device) -> Tensor:
        """Return the `(half-lives, snapshots, items)` log popularity on `device`."""
        log_popularity = self.trend.log_popularity
        return get_cached(
            self._device_cache, device, lambda: to_tensor(log_popularity, device).contiguous()
        )

    @cached_property
    def _device_cache(self) -> Cache:
        return {}

    def to_state(self) -> dict[str, Any]:
        """Return the entries of a run's `data.pt` that store these statistics."""
        sparse = {name: table for name, table in self.tables.items() if sp.issparse(table)}
        stacked = sp.vstack(list(sparse.values()), "csr", np.float32)
        return {
            "tables": _to_tensors(
                data=stacked.data, indices=stacked.indices, indptr=stacked.indptr
            ),
            "table-names": list(sparse),
            "dense-tables": {
                name: torch.from_numpy(table)
                for name, table in self.tables.items()
                if isinstance(table, np.ndarray)
            },
            "low-rank-tables": {
                name: _store_factors(table)
                for name, table in self.tables.items()
                if isinstance(table, LowRank)
            },
            "table-arrays": _to_tensors(
                item_degrees=self.item_degrees,
                eigenvalues=self.eigenvalues,
                log_conversion_rates=self.log_conversion_rates,
            ),
            "long-rows": self.long_rows,
            "trend": _to_tensors(
                moments=self.trend.snapshot_times, levels=self.trend.log_popularity
            ),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], num_items: int, question: SplitConfig) -> "Counts":
        """Invert `to_state`. The large arrays are not copied."""
        tables: dict[str, Table] = {}
        stacked = state["tables"]
        for index, name in enumerate(state.get("table-names", DEFAULT_TABLE_NAMES)):
            indptr = stacked["indptr"][index * num_items : (index + 1) * num_items + 1].numpy()
            values = stacked["data"][indptr[0] : indptr[-1]].numpy()
            items = stacked["indices"][indptr[0] : indptr[-1]].numpy()
            table = sp.csr_matrix((values, items, indptr - indptr[0]), (num_items, num_items))
            table.check_format()  # SciPy's operations trust the indices
            tables[name] = table
        for name, values in state.get("dense-tables", {}).items():
            tables[name] = values.numpy()
        for name, factors in state.get("low-rank-tables", {}).items():
            query_factors = factors["query_factors"].numpy()
            item_factors = factors["item_factors"].numpy() if len(factors) > 1 else query_factors
            tables[name] = LowRank(query_factors, item_factors)
        trend = DecayedPopularity(
            state["trend"]["moments"].numpy(), state["trend"]["levels"].numpy()
        )
        arrays = {name: values.numpy() for name, values in state.get("table-arrays", {}).items()}
        return cls(tables, trend, question, **arrays, long_rows=state.get("long-rows", False))


def _store_factors(table: LowRank) -> dict[str, Tensor]:
    """A symmetric table's factors are stored once."""
    is_symmetric = table.item_factors is table.query_factors
    item_factors = None if is_symmetric else table.item_factors
    return _to_tensors(query_factors=table.query_factors, item_factors=item_factors)


def _to_tensors(**arrays: np.ndarray | None) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
