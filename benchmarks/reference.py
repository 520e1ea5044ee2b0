"""A temporal holdout with its metrics and baselines. It shares no code with the product.

Events are a frame with `user_id`, `item_id`, `time` (dates) and, optionally, `event` and `invoice`.
Scores are sparse matrices in which a missing entry is never recommended.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sparse_dot_topn import sp_matmul_topn

K = 10
DISCOUNTS = 1 / np.log2(np.arange(K) + 2)
TARGET_EVENT = "buy"
HALF_LIVES_IN_DAYS = (1, 7, 14, 30, 90, 365, np.inf)
RP3BETA_EXPONENTS = (-0.5, 0.0, 0.25, 0.5)
NUM_NEIGHBORS = 100
NUM_RP3BETA_NEIGHBORS = 500
NUM_BESTSELLERS = 300


def keep_top_entries(scores: sp.csr_matrix, count: int) -> sp.csr_matrix:
    """Keep the `count` largest positive entries of each row, stored in descending order."""
    identity = sp.identity(scores.shape[1], format="csr")
    return sp_matmul_topn(sp.csr_matrix(scores, dtype=float), identity, count, 0, sort=True)


def keep_neighbors(similarity: sp.csr_matrix, count: int) -> sp.csr_matrix:
    """Keep each item's `count` most similar other items."""
    return keep_top_entries(similarity - sp.diags(similarity.diagonal()), count)


def normalize_rows(matrix: sp.csr_matrix) -> sp.csr_matrix:
    return sp.diags(1 / matrix.sum(axis=1).A1.clip(min=1)) @ matrix


def compute_item_cosines(matrix: sp.csr_matrix) -> sp.csr_matrix:
    """Return the cosines between the columns of a binary matrix."""
    unit_columns = matrix @ sp.diags(matrix.sum(axis=0).A1.clip(min=1) ** -0.5)
    return (unit_columns.T @ unit_columns).tocsr()


def select_target_events(events: pd.DataFrame) -> pd.DataFrame:
    return events[events["event"] == TARGET_EVENT] if "event" in events else events


class TemporalHoldout:
    """The events before `start` for training, and those from `start` to `end` as targets.

    Only users and items that occur before `start` are scored.
    """

    def __init__(self, events: pd.DataFrame, start: pd.Timestamp, end: pd.Timestamp) -> None:
        self.start = start
        self.past = events[events["time"] < start]
        self.future = select_target_events(events[events["time"].between(start, end)])
        self.users = pd.Index(self.past["user_id"].unique())
        self.items = pd.Index(self.past["item_id"].unique())
        self.seen = self.build_matrix(select_target_events(self.past)).sign()
        any_targets = self.build_matrix(self.future).sign()
        repeats = any_targets.multiply(self.seen)
        self.targets = {"new": any_targets - repeats}
        if repeats.nnz:
            self.targets["any"] = any_targets
        self.has_target = any_targets.getnnz(axis=1) > 0

    def build_matrix(
        self,
        rows: pd.DataFrame,
        values: np.ndarray | float = 1.0,
        column: str = "user_id",
        row_ids: pd.Index | None = None,
    ) -> sp.csr_matrix:
        """Sum `values` by `column` and item, skipping unknown ids. `row_ids` defaults to the users."""
        row_ids = self.users if row_ids is None else row_ids
        row_indices = row_ids.get_indexer(rows[column])
        item_indices = self.items.get_indexer(rows["item_id"])
        is_known = (row_indices >= 0) & (item_indices >= 0)
        known_values = np.broadcast_to(values, len(rows))[is_known].astype(float)
        entries = (known_values, (row_indices[is_known], item_indices[is_known]))
        return sp.csr_matrix(entries, shape=(len(row_ids), len(self.items)))

    def compute_ndcg(self, scores: sp.csr_matrix, mode: str) -> float:
        """Return NDCG@K of `(users, items)` scores, for "new" items or for "any" item."""
        if mode == "new":
            scores = scores - scores.multiply(self.seen)
        ranking = keep_top_entries(scores, K)
        row_starts = np.repeat(ranking.indptr[:-1], np.diff(ranking.indptr))
        ranking.data = DISCOUNTS[np.arange(ranking.nnz) - row_starts]
        gains = ranking.multiply(self.targets[mode]).sum(axis=1).A1
        target_counts = self.targets[mode].getnnz(axis=1)
        ideal_gains = DISCOUNTS.cumsum().take(target_counts - 1, mode="clip")
        return float((gains / ideal_gains)[target_counts > 0].mean())

    def build_similarities(self) -> Iterator[tuple[str, sp.csr_matrix]]:
        """Yield the name and the `(items, items)` matrix of each item-based baseline."""
        interactions = self.build_matrix(self.past).sign()
        yield "item-kNN", keep_neighbors(compute_item_cosines(interactions), NUM_NEIGHBORS)

        ordered = self.past.sort_values(["user_id", "time"], kind="stable")
        users = self.users.get_indexer(ordered["user_id"])
        items = self.items.get_indexer(ordered["item_id"])
        transitions = sp.csr_matrix((len(self.items), len(self.items)))
        for lag in range(1, 6):
            is_same_user = users[lag:] == users[:-lag]
            entries = (is_same_user * 0.6**lag, (items[:-lag], items[lag:]))
            transitions += sp.csr_matrix(entries, shape=transitions.shape)
        yield "Markov chain", normalize_rows(transitions)

        walks = normalize_rows(interactions.T.tocsr()) @ normalize_rows(interactions)
        degrees = interactions.sum(axis=0).A1
        for beta in RP3BETA_EXPONENTS:
            penalized = walks @ sp.diags(degrees**-beta)
            yield "RP3beta", keep_neighbors(penalized, NUM_RP3BETA_NEIGHBORS)

    def build_bestseller_scores(self, events: pd.DataFrame) -> sp.csr_matrix:
        """Score the items by their number of target events, for each user with a target."""
        counts = sp.csr_matrix(self.build_matrix(select_target_events(events)).sum(axis=0))
        return sp.csr_matrix(self.has_target[:, None]) @ keep_top_entries(counts, NUM_BESTSELLERS)

    def score_baselines(self) -> Iterator[tuple[str, sp.csr_matrix]]:
        """Yield the name and the scores of each baseline with each of its settings."""
        events = self.past.drop_duplicates(
            self.past.columns.intersection(["user_id", "item_id", "time", "event"])
        )
        events = events.assign(age=(self.start - events["time"]) / pd.Timedelta(days=1))
        padding = 1e-12 * self.build_bestseller_scores(events)  # fills short lists and breaks ties
        evaluated = events[self.has_target[self.users.get_indexer(events["user_id"])]]
        similarities = list(self.build_similarities())

        histories = [self.build_matrix(evaluated).sign()]
        for half_life in HALF_LIVES_IN_DAYS:
            yield "bestsellers", self.build_bestseller_scores(events[events["age"] <= half_life])
            weights = 0.5 ** (evaluated["age"].to_numpy() / half_life)
            histories.append(self.build_matrix(evaluated, weights))
        for history in map(sp.csr_matrix, histories):
            yield "buy again", history.multiply(self.seen) + padding
            for name, similarity in similarities:
                yield name, history @ similarity + padding

        other_types = sorted(set(events.get("event", ())) - {TARGET_EVENT})
        for count in range(1, len(other_types) + 1):
            for types in itertools.combinations(other_types, count):
                marked = evaluated[evaluated["event"].isin(types)].sort_values("age")
                latest = marked.drop_duplicates(["user_id", "item_id"])
                recency = self.build_matrix(latest, 1 / (1 + latest["age"].to_numpy()))
                yield f"latest {' or '.join(types)}", recency + padding

    def evaluate_baselines(self) -> pd.DataFrame:
        """Return each baseline's best NDCG@K over its settings, with a column for each mode."""
        rows = [
            {"baseline": name} | {mode: self.compute_ndcg(scores, mode) for mode in self.targets}
            for name, scores in self.score_baselines()
        ]
        return pd.DataFrame(rows).groupby("baseline").max()

    def build_baskets(self, events: pd.DataFrame) -> sp.csr_matrix:
        """Return the binary `(baskets, items)` matrix. A basket is an invoice, or a user's day."""
        keys = ["invoice"] if "invoice" in events else ["user_id", events["time"].dt.floor("D")]
        events = events.assign(basket=events.groupby(keys).ngroup())
        basket_ids = pd.Index(events["basket"].unique())
        return self.build_matrix(events, column="basket", row_ids=basket_ids).sign()

    def score_basket_cosine(self) -> sp.csr_matrix:
        """Return each item's K related items by the cosine of their past baskets."""
        return keep_neighbors(compute_item_cosines(self.build_baskets(self.past)), K)

    def evaluate_related_items(self, scores: sp.csr_matrix) -> dict[str, float]:
        """Evaluate `(items, items)` scores on the future baskets.

        Returns:
            "co-occurrence": the share of an item's future baskets that hold a given one of its K
                related items, as a mean over the items with a future basket.
            "mean users": the related items' mean number of past users.
        """
        baskets = self.build_baskets(self.future)
        basket_counts = baskets.sum(axis=0).A1
        is_evaluated = basket_counts > 0
        related = keep_neighbors(scores, K).sign()[is_evaluated]
        shared_counts = related.multiply((baskets.T @ baskets).tocsr()[is_evaluated]).sum(axis=1).A1
        degrees = self.build_matrix(self.past).getnnz(axis=0)
        return {
            "co-occurrence": float((shared_counts / basket_counts[is_evaluated]).mean() / K),
            "mean users": float(degrees[related.indices].mean()),
        }
