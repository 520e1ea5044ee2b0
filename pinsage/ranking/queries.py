"""Convert the arguments of a serving call from external ids to histories, indices and rules."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch

from pinsage.data.histories import Histories
from pinsage.data.id_map import Id, IdMap
from pinsage.data.item_decoding import add_decoded_features
from pinsage.data.serving_files import find_id_column, get_id_names
from pinsage.io.table import Table
from pinsage.ranking.rules import CategoryLabels, ItemSelection, Rules
from pinsage.ranking.run import Run
from pinsage.system.console import InputError

Rows: TypeAlias = pd.DataFrame | Table
ItemSet: TypeAlias = Iterable[Id] | Rows | ItemSelection | None
Users: TypeAlias = Iterable[Id] | slice
MAX_DIRECT_LOOKUPS = 2000  # so many ids are looked up sooner than a table of them is built
REPEAT_SAMPLE_SIZE = 100_000  # events, from which it is decided whether a log has repeats


def to_table(rows: Rows, source: str) -> Table:
    """Return `rows` as a `Table`. `source` names it in messages."""
    if isinstance(rows, Table):
        return rows
    if not isinstance(rows, pd.DataFrame):
        raise InputError(f"{source} must be a DataFrame, got {type(rows).__name__}")
    return Table.from_frame(rows, source)


def build_id_table(ids: Iterable[Id] | Id, column: str, source: str) -> Table:
    """Return a table with the one column `column`, from one id or several."""
    values = [ids] if isinstance(ids, Id) else ids
    if not isinstance(values, np.ndarray | pd.Series | pd.Index):
        values = np.array(list(values), object)
    return Table.from_frame(pd.DataFrame({column: values}), source)


@dataclass(frozen=True)
class QueryParser:
    """Parses arguments against the ids and the column names of one run."""

    run: Run
    user_map: IdMap
    item_map: IdMap
    stored_items: pd.DataFrame
    device: torch.device
    _category_labels: dict[str, CategoryLabels] = field(default_factory=dict)  # by column

    @cached_property
    def items(self) -> pd.DataFrame:
        """`stored_items`, with the feature columns that an earlier release did not store."""
        run = self.run
        return add_decoded_features(self.stored_items, run.columns, run.features, run.inputs)

    def parse_history(
        self, user: Id | None, history: Iterable[Id] | None
    ) -> tuple[Histories, list[str] | None]:
        """Return the one history of `user`, `history` or both, and the user's id if there is one."""
        names = [history] if isinstance(history, Id) else history
        items = [] if names is None else [self.item_map.find_index(name) for name in names]
        if user is None and not items:
            raise InputError("no user is given and the history is empty; give either or both")
        index = None if user is None else self.user_map.find_index(user)
        user_ids = None if index is None else [self.user_map.ids[index]]
        if index is not None and not items:
            return self.run.log.histories[index : index + 1], user_ids
        histories = self.run.log.build_history(np.array(items), index)
        return self.drop_untrained_repeats(histories), user_ids

    def parse_users(self, users: Users) -> tuple[Histories, pd.Index]:
        """Return the histories and ids of `users`. An unknown user has an empty history."""
        histories = self.run.log.histories
        if isinstance(users, slice):
            return histories[users], self.user_map.ids[users]
        table = build_id_table(users, "user_id", "users")
        table.raise_for_invalid_rows("user_id", table.get_text("user_id") == "", "is a missing id")
        indices, user_ids = find_users(self.user_map, table, "user_id")
        return select_histories(histories, indices), user_ids

    def parse_pairs(self, pairs: Rows) -> tuple[pd.DataFrame, Histories, np.ndarray, np.ndarray]:
        """Parse a table of users and items.

        Returns `(ids, histories, row_indices, items)`: a frame of `user_id` and `item_id`, the
        distinct users' histories, and each pair's history and item index (-1 if unknown).
        """
        table = to_table(pairs, "pairs")
        user_indices, user_ids = find_users(self.user_map, table, self._get_column(table, "user"))
        item_column = self._get_column(table, "item")
        items = self.item_map.find_indices(table.get_text(item_column), table.source)
        item_ids = get_stored_ids(self.item_map.ids, items, table.get_ids(item_column))
        index = pairs.index if isinstance(pairs, pd.DataFrame) else None
        ids = pd.DataFrame({"user_id": user_ids.array, "item_id": item_ids.array}, index)
        row_indices, distinct_users = pd.factorize(user_indices)
        return ids, select_histories(self.run.log.histories, distinct_users), row_indices, items

    def parse_rules(
        self,
        only: ItemSet = None,
        exclude: ItemSet = None,
        max_per_category: tuple[str, int] | None = None,
        popularity_penalty: float = 0.0,
        user_ids: pd.Index | None = None,
    ) -> Rules:
        """Parse the options of `Recommender.recommend`.

        Args:
            user_ids: the users that a per-user filter refers to, if they are not the run's.
        """
        if not math.isfinite(popularity_penalty):
            raise InputError(
                f"popularity_penalty (--popularity-penalty) must be finite, got {popularity_penalty}"
            )
        only_filter = self.parse_filter(only, "only", user_ids)
        exclude_filter = self.parse_filter(exclude, "exclude", user_ids)
        match max_per_category:
            case None:
                return Rules(only_filter, exclude_filter, popularity_penalty)
            case (str(column), int() | np.integer() as limit) if limit >= 1:
                labels = self._get_category_labels(column)
                return Rules(only_filter, exclude_filter, popularity_penalty, labels, int(limit))
        raise InputError(
            "max_per_category must be a column and an integer of at least 1, "
            f'such as ("genre", 2), got {max_per_category!r}'
        )

    def parse_filter(
        self, item_set: ItemSet, name: str, user_ids: pd.Index | None = None
    ) -> ItemSelection | None:
        """Parse the argument `name`, which is "only" or "exclude". Unknown items are counted."""
        if item_set is None or isinstance(item_set, ItemSelection):
            return item_set
        known_item_ids = self.item_map.ids
        num_items = len(known_item_ids)
        if isinstance(item_set, list | tuple | set) and 0 < len(item_set) <= MAX_DIRECT_LOOKUPS:
            # A KeyError means an id that is unknown or in another format, such as 42 for 00042.
            with suppress(KeyError):
                indices = [known_item_ids.get_loc(str(item)) for item in item_set]
                return ItemSelection.from_items(indices, num_items)

        if isinstance(item_set, pd.DataFrame | Table):
            table = to_table(item_set, name)
        else:
            table = build_id_table(item_set, get_id_names(self.run.log, "item")[0], name)
        item_names = table.get_text(self._get_column(table, "item"))
        items = self.item_map.find_indices(item_names, table.source)
        is_known = items >= 0
        if name == "only" and not is_known.any():
            raise InputError(
                f"{table.source}: has none of the run's items, so no list would remain"
            )

        user_column = table.find_column(*get_id_names(self.run.log, "user"))
        if user_column is None:
            return ItemSelection.from_items(items[is_known], num_items)
        user_map = self.user_map if user_ids is None else IdMap("user", user_ids)
        _, pair_user_ids = find_users(user_map, table, user_column)
        return ItemSelection.from_pairs(pair_user_ids[is_known], items[is_known], num_items)

    def drop_untrained_repeats(self, histories: Histories) -> Histories:
        """Drop the repeated items of `histories` if the run's own log has none."""
        if self.run.log.event_types:  # a view and a purchase of one item are two events
            return histories
        is_first = histories.get_first_occurrence_mask()
        if is_first.all() or self._log_has_repeats:
            return histories
        return histories.filter_by_mask(is_first)

    @cached_property
    def _log_has_repeats(self) -> bool:
        sample = self.run.log.histories.sample(REPEAT_SAMPLE_SIZE)
        return not sample.get_first_occurrence_mask().all()

    def _get_column(self, table: Table, role: str) -> str:
        return find_id_column(table, get_id_names(self.run.log, role))

    def _get_category_labels(self, column: str) -> CategoryLabels:
        if column not in self._category_labels:
            labels = CategoryLabels.from_column(self.items, column, self.device)
            self._category_labels[column] = labels
        return self._category_labels[column]


def find_users(user_map: IdMap, table: Table, column: str) -> tuple[np.ndarray, pd.Index]:
    """Return each row's user index (-1 if unknown) and id. Unknown ids are counted."""
    indices = user_map.find_indices(table.get_text(column), table.source)
    return indices, get_stored_ids(user_map.ids, indices, table.get_ids(column))


def get_stored_ids(known_ids: pd.Index, indices: np.ndarray, names: Iterable[str]) -> pd.Index:
    """Return `known_ids[indices]`, with the entry of `names` where an index is -1."""
    if (indices >= 0).all():
        return known_ids[indices]
    stored_ids = pd.Index(known_ids.array.take(indices, allow_fill=True))
    return stored_ids.where(indices >= 0, pd.Index(names, dtype=stored_ids.dtype))


def select_histories(histories: Histories, indices: np.ndarray) -> Histories:
    """Return `histories[indices]`, with an empty history where an index is -1."""
    return clear_histories(histories[indices], indices < 0)


def clear_histories(histories: Histories, mask: np.ndarray) -> Histories:
    """Return `histories` without any event, negative ones included, in the rows of `mask`."""
    negatives = histories.negatives
    if negatives is not None:
        negatives = clear_histories(negatives, mask)
    ends = np.where(mask, histories.starts, histories.ends)
    return replace(histories, ends=ends, negatives=negatives)
