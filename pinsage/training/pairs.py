"""A step's training pairs: choose the sampler of positives, and draw negatives for its queries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pinsage.data.histories import Histories, Log
from pinsage.data.popularity import POPULARITY_PRIOR_WEIGHTS, DecayedPopularity
from pinsage.data.protocol import SplitConfig
from pinsage.io.parsing import find_ids
from pinsage.io.readers import read_table
from pinsage.system.console import InputError
from pinsage.system.dgl_import import dgl
from pinsage.training.batches import Negatives, Pairs, Positives
from pinsage.training.config import Config
from pinsage.training.negatives import SharedNegatives, build_hard_negative_table, build_seen_mask
from pinsage.training.positives import HistorySampler, PositivePairs, SubsetSampler
from pinsage.training.walks import build_bipartite_graph, traverse_metapath

PairSampler = Callable[[np.random.Generator, int], PositivePairs]  # of a step's generator and index


def assign_user_folds(log: Log, config: Config) -> np.ndarray | None:
    """Deal the users into folds, or return None if this run removes edges instead.

    A user's own walks join every item of their history to their positives, so removing one edge
    would not hide a positive from a history query.
    """
    trainable_users = np.flatnonzero(log.train.lengths > 1)
    num_folds = min(config.num_folds, len(trainable_users))
    has_history_pairs = config.query == "history" and config.pairs == "next"
    if num_folds < 2 or not config.cut_leaks or not has_history_pairs:
        return None
    user_folds = np.full(len(log.train), -1)
    shuffled_users = np.random.default_rng([config.seed, 2]).permutation(trainable_users)
    user_folds[shuffled_users] = np.arange(len(shuffled_users)) % num_folds
    return user_folds


def create_pair_sampler(
    log: Log, config: Config, item_ids: pd.Index, user_folds: np.ndarray | None = None
) -> PairSampler:
    """Create the sampler of queries and positives for the log's split and the config's flags."""
    if config.pairs_file:
        given_pairs = read_pairs(Path(config.pairs_file), item_ids, config.encoding)
        return HistorySampler(given_pairs, SplitConfig(), replace(config, shuffled_share=0.0))
    if user_folds is None:
        sampler = _create_history_sampler(log.train, log.question, config)
    else:
        folds = [log.train[user_folds == fold] for fold in range(user_folds.max() + 1)]
        sampler = partial(
            _sample_fold, [_create_history_sampler(fold, log.question, config) for fold in folds]
        )
    if config.pairs == "co-interaction":
        return partial(
            _sample_co_interactions, build_bipartite_graph(replace(log, weighted=False)), sampler
        )
    return sampler


def _create_history_sampler(train: Histories, question: SplitConfig, config: Config) -> PairSampler:
    order_free_share = config.shuffled_share if question.strategy.is_ordered else 1.0
    # An encoder that follows single events learns without order from shuffled histories instead.
    if config.query_encoder != "visits" or order_free_share == 0:
        return HistorySampler(train, question, config)
    if order_free_share == 1:
        return SubsetSampler(train, config)
    return partial(
        _sample_either,
        SubsetSampler(train, config),
        HistorySampler(train, question, config),
        order_free_share,
    )


def _sample_either(
    first: PairSampler, second: PairSampler, first_share: float, rng: np.random.Generator, step: int
) -> PositivePairs:
    sampler = first if rng.random() < first_share else second
    return sampler(rng, step)


def _sample_fold(samplers: list[PairSampler], rng: np.random.Generator, step: int) -> PositivePairs:
    fold_step, fold = divmod(step, len(samplers))
    return samplers[fold](rng, fold_step)._replace(fold=fold)


def _sample_co_interactions(
    g: dgl.DGLGraph, sampler: PairSampler, rng: np.random.Generator, step: int
) -> PositivePairs:
    """Replace each positive by the item that is one traversal away from its query's latest item."""
    pairs = sampler(rng, step)
    heads = torch.from_numpy(pairs.latest).expand(pairs.items.shape)
    tails = traverse_metapath(g, "user", "item", heads, int(rng.integers(2**31)))
    return pairs._replace(items=tails.numpy())


def read_pairs(path: Path, item_ids: pd.Index, encoding: str = "") -> Histories:
    """Read a table with the columns `query` and `item`, each row as a history of two events."""
    columns = ["query", "item"]
    table = read_table(path, columns, encoding=encoding)
    pairs = np.stack([find_ids(item_ids, table.get_text(column)) for column in columns], axis=1)
    for column, items in zip(columns, pairs.T, strict=True):
        table.raise_for_invalid_rows(column, items < 0, "is not an item of the dataset")
    if (pairs[:, 0] == pairs[:, 1]).all():
        raise InputError(f"{path}: has no pair of two different items")
    starts = np.arange(0, pairs.size, 2)
    return replace(Histories.from_items(pairs.ravel()), starts=starts, ends=starts + 2)


class StepPairs(torch.utils.data.Dataset):
    """`pairs[step]` is that step's `Pairs`, which depend only on the seed, `rank` and the step."""

    def __init__(self, sampler: PairSampler, log: Log, config: Config, rank: int = 0) -> None:
        self.sampler = sampler
        self.config = config
        self.rank = rank
        self.num_items = log.num_items
        self.shared = None
        self.sampling_correction = np.ones(log.num_items, np.float32)
        if config.negatives == "shared":
            self.shared = SharedNegatives(log.count_degrees(), config.num_negatives)
            self.sampling_correction = self.shared.probabilities * log.num_items
        if config.hard_negatives:
            self.hard_negatives = build_hard_negative_table(
                log, config.walk_window, config.hard_negative_rank, config.seed
            )
        # The blend knows what is popular when a session starts, so the model need not learn it.
        self.popularity = None
        if config.blend and log.question.strategy.predicts_next_session:
            self.popularity = DecayedPopularity.from_histories(log.train, log.num_items)

    def __getitem__(self, step: int) -> Pairs:
        rng = np.random.default_rng([self.config.seed, self.rank, step])
        pairs = self.sampler(rng, step)
        shared = np.zeros(0, np.int64)
        shared_weights = np.zeros(0, np.float32)
        seen_mask = None
        if self.shared is not None:
            shared, shared_weights = self.shared.sample(rng)
            if self.config.mask_met and pairs.seen is not None:
                seen_mask = torch.from_numpy(build_seen_mask(pairs.seen, shared))
        epoch_index = step // self.config.batches_per_epoch
        per_query, per_query_weights = self._sample_per_query_negatives(
            rng, pairs.latest, epoch_index
        )

        positives = Positives(
            pairs.window,
            pairs.is_sliding,
            torch.from_numpy(pairs.items),
            torch.from_numpy(self.sampling_correction[pairs.items]),
            self._get_offsets(pairs.query_times, pairs.items),
        )
        negatives = Negatives(
            torch.from_numpy(shared),
            torch.from_numpy(shared_weights),
            torch.from_numpy(per_query),
            torch.from_numpy(per_query_weights),
            seen_mask,
            self._get_offsets(pairs.query_times, shared),
            self._get_offsets(pairs.query_times, per_query),
        )
        return Pairs(positives, negatives, pairs.fold)

    def _sample_per_query_negatives(
        self, rng: np.random.Generator, latest: np.ndarray, epoch_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(Q, H)` uniform and hard negatives, and their `(H,)` weights."""
        num_uniform = 1 if self.shared is None else 0
        negatives = rng.integers(self.num_items, size=(len(latest), num_uniform))
        weights = np.ones(num_uniform, np.float32)
        num_hard = self.config.hard_negatives
        if not num_hard:
            return negatives, weights
        columns = rng.integers(self.hard_negatives.shape[1], size=(len(latest), num_hard))
        # The curriculum gives weight 0 to those whose epoch has not come, so shapes never change.
        hard_weights = (np.arange(num_hard) < epoch_index) / (
            1 if self.shared is None else self.shared.count
        )
        negatives = np.hstack([negatives, self.hard_negatives[latest, columns]])
        return negatives, np.append(weights, hard_weights).astype(np.float32)

    def _get_offsets(self, query_times: np.ndarray | None, items: np.ndarray) -> Tensor | None:
        """Return the popularity prior of `items` at the queries' times, or over all time."""
        if self.popularity is None:
            return None
        if query_times is not None:
            return torch.from_numpy(self.popularity.get_training_prior(query_times, items))
        all_time_popularity = self.popularity.log_popularity[-1, -1, np.atleast_2d(items)]
        return torch.from_numpy(sum(POPULARITY_PRIOR_WEIGHTS.values()) * all_time_popularity)
