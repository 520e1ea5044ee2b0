"""A trained run as a Python object: external ids in, DataFrames out.

model = Recommender.fit(events, user="customer", item="product", time="date")
model = Recommender.load("out/runs/001")
model.recommend(user=42)
model.similar_items("toy story")
model.with_events(today).save("runs/today")
"""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from inference import embed_changed_items
from model import load_embedding_scorer, load_model
from pinsage.data.catalog import Catalog, VectorSources
from pinsage.data.id_map import Id, IdMap
from pinsage.data.split_options import SplitOptions
from pinsage.data.updates import add_events, read_histories
from pinsage.ranking.ann_index import LISTS, RELATED, AnnIndex, copy_index
from pinsage.ranking.cold_start import update_statistics
from pinsage.ranking.output_paths import create_unlogged_directory, require_empty_directory
from pinsage.ranking.queries import ItemSet, QueryParser, Rows, Users, to_table
from pinsage.ranking.result_frames import build_batch_frame, build_list_frame
from pinsage.ranking.rules import ItemSelection
from pinsage.ranking.run import Run, load_id_table, load_run, save_run
from pinsage.ranking.scorers import EmbeddingScorer
from pinsage.ranking.serving import Ranker
from pinsage.system.console import InputError
from pinsage.system.hardware import find_device
from pinsage.system.storage import load_json, write_atomically


@dataclass(frozen=True, repr=False, eq=False)
class Recommender:
    """Recommends from one run. Returned ids are text, and bad input raises `InputError`.

    An instance never changes, so threads may share it: `with_events` and `with_items` return a
    new one.
    """

    run: Run
    network: EmbeddingScorer
    user_ids: pd.Index
    stored_items: pd.DataFrame  # the run's items.parquet, in index order
    metrics: dict[str, Any]
    run_directory: Path | None = None
    index: AnnIndex | None = None
    related_index: AnnIndex | None = None

    @classmethod
    def fit(
        cls, events: pd.DataFrame | str | Path, run_dir: str | Path | None = None, **flags: Any
    ) -> "Recommender":
        """Preprocess a log and train on it.

        Args:
            events: the log, as a DataFrame or a path. Columns that no flag names are ignored.
            run_dir: where to write the run. Without it, no file is left.
            flags: the keywords of `process_interactions.prepare` and `train.train`, which are the
                scripts' flags (`user`, `item`, `time`, `device`, ...) and `on_epoch_end`.
        """
        from process_interactions import prepare  # these import DGL, which serving does not need
        from train import train

        names = {
            *inspect.signature(prepare).parameters,
            *inspect.signature(SplitOptions).parameters,
        }
        preprocessing_flags = {name: flags.pop(name) for name in names & flags.keys()}
        # The caller's random state is restored. Reading that of a GPU would initialize CUDA.
        cuda_devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with create_unlogged_directory() as dataset_directory, torch.random.fork_rng(cuda_devices):
            prepare(events, dataset_directory, **preprocessing_flags)
            run_directory = train(dataset_directory, run_dir, **flags)
            model = cls.load(run_directory, device=flags.get("device", "cpu"))
            if run_dir:
                return model
            return copy.deepcopy(replace(model, run_directory=None))  # `load` maps the files

    @classmethod
    def load(
        cls,
        run_directory: str | Path,
        approximate: bool = False,
        device: str | torch.device = "cpu",
    ) -> "Recommender":
        """Open a finished run.

        Args:
            run_directory: as training or `save` wrote it.
            approximate: whether to search the index that approximate.py built.
            device: where items are scored: "cpu", "cuda" or "cuda:N".
        """
        directory = Path(run_directory)
        scoring_device = find_device(str(device))
        run = load_run(directory)
        network = load_embedding_scorer(directory, run, scoring_device)
        items = load_id_table(directory, "items", run.log.num_items)
        users = load_id_table(directory, "users", len(run.log.histories))
        metrics = load_json(directory / "metrics.json")
        model = cls(run, network, pd.Index(users["user_id"]), items, metrics, directory.resolve())
        if approximate:
            model = replace(model, index=AnnIndex.load(directory / LISTS, network.item_embeddings))
        if approximate and (directory / RELATED).exists():
            related_index = AnnIndex.load(directory / RELATED, network.item_embeddings)
            model = replace(model, related_index=related_index)
        return model

    def save(self, run_directory: str | Path) -> None:
        """Write a complete run, with all added events and items, to a new or empty directory."""
        directory = Path(run_directory)
        require_empty_directory(directory)
        with write_atomically(directory.resolve()) as temporary:
            save_run(
                temporary, self.run, self.network, self.user_ids, self.stored_items, self.metrics
            )
            if self.run_directory:
                copy_index(self.run_directory, temporary)

    def recommend(
        self,
        user: Id | None = None,
        history: Iterable[Id] | None = None,
        k: int = 10,
        include_seen: bool = False,
        *,
        only: ItemSet = None,
        exclude: ItemSet = None,
        max_per_category: tuple[str, int] | None = None,
        popularity_penalty: float = 0.0,
        explain: bool = False,
    ) -> pd.DataFrame:
        """Return one list, with the columns `rank, item_id, score` and any `title`.

        Args:
            user: the id of a known user.
            history: ids or titles of items, oldest first. With `user`, they follow that user's
                own events.
            k: the length of the list, which is shorter only if fewer items are eligible.
            include_seen: whether items of the history are eligible too.
            only: the eligible items, as ids or as a DataFrame with the column `item_id`. If it
                also has `user_id`, a row applies to that user, and other users get no list.
            exclude: items that are not eligible, in the same forms.
            max_per_category: `(column, n)` allows at most `n` items for each label in that column
                of `items`.
            popularity_penalty: favors less popular items. Each unit halves the mean number of
                events of the listed items, averaged over the run's users.
            explain: whether to add the column `because`.
        """
        histories, user_ids = self._parser.parse_history(user, history)
        rules = self._parser.parse_rules(only, exclude, max_per_category, popularity_penalty)
        result = self._ranker.recommend_items(histories, user_ids, k, include_seen, rules, explain)
        return build_list_frame(result, self._parser.item_map)

    def recommend_all(
        self,
        k: int = 10,
        include_seen: bool = False,
        users: Users = slice(None),
        *,
        explain: bool = False,
        **rule_options: Any,
    ) -> pd.DataFrame:
        """Return many users' lists, with the columns `user_id, rank, item_id, score`.

        Args:
            users: ids, or a slice of `user_ids`. An unknown id gets the current bestsellers.
            k, include_seen, explain: as for `recommend`.
            rule_options: `only`, `exclude`, `max_per_category` and `popularity_penalty`, likewise.
        """
        histories, user_ids = self._parser.parse_users(users)
        rules = self._parser.parse_rules(**rule_options)
        result = self._ranker.recommend_items(histories, user_ids, k, include_seen, rules, explain)
        return build_batch_frame(result, self._parser.item_map, user_ids, "user_id", "item_id")

    def recommend_histories(
        self,
        events: Rows,
        k: int = 10,
        include_seen: bool = False,
        date_order: str | None = None,
        *,
        explain: bool = False,
        **rule_options: Any,
    ) -> pd.DataFrame:
        """Return a list for each anonymous user in `events`, with the columns of `recommend_all`.

        Args:
            events, date_order: as for `with_events`. The user ids only separate the histories.
            k, include_seen, explain, rule_options: as for `recommend_all`.
        """
        table = to_table(events, "histories")
        histories, user_ids = read_histories(table, self.run.log, self.item_ids, date_order)
        histories = self._parser.drop_untrained_repeats(histories)
        rules = self._parser.parse_rules(**rule_options, user_ids=user_ids)
        result = self._ranker.recommend_items(histories, user_ids, k, include_seen, rules, explain)
        return build_batch_frame(result, self._parser.item_map, user_ids, "user_id", "item_id")

    def score_pairs(self, pairs: Rows, include_seen: bool = False) -> pd.DataFrame:
        """Return `user_id, item_id, score` for each row of `pairs`, in order and with its index.

        A score is the one that the item has in the user's list, but no item is filtered out. An
        unknown user gets the bestsellers' scores, and an unknown item gets NaN.

        Args:
            pairs: has the columns `user_id` and `item_id`.
            include_seen: whether to give the scores of lists with `include_seen`.
        """
        frame, histories, row_indices, items = self._parser.parse_pairs(pairs)
        is_known = items >= 0
        scores = np.full(len(frame), np.nan, np.float32)
        scores[is_known] = self._ranker.score_pairs(
            histories, row_indices[is_known], items[is_known], include_seen
        )
        return frame.assign(score=scores)

    def similar_items(
        self, item: Id, k: int = 10, *, method: str | None = None, **rule_options: Any
    ) -> pd.DataFrame:
        """Return the items related to one item, with the columns of `recommend`.

        Args:
            item: an id, a title, or a part of exactly one title.
            method: "blend", "cosine" (of the embeddings), or None for the run's default.
            k, rule_options: as for `recommend_all`. A filter's `user_id` column is ignored.
        """
        items = np.array([self.find_item(item)])
        rules = self._parser.parse_rules(**rule_options)
        result = self._ranker.find_related_items(items, k, method, rules)
        return build_list_frame(result, self._parser.item_map)

    def similar_all(
        self, k: int = 10, *, method: str | None = None, **rule_options: Any
    ) -> pd.DataFrame:
        """Return `item_id, rank, similar_id, score` for every item. See `similar_items`."""
        rules = self._parser.parse_rules(**rule_options)
        result = self._ranker.find_related_items(np.arange(len(self.item_ids)), k, method, rules)
        item_map = self._parser.item_map
        return build_batch_frame(result, item_map, self.item_ids, "item_id", "similar_id")

    def item_vectors(self, with_bias: bool = False) -> pd.DataFrame:
        """Return the item embeddings, indexed by id.

        Args:
            with_bias: whether to add the column `bias`. The dot product with a row of
                `embed_users(with_bias=True)` is then the network's score.
        """
        embeddings = self.network.item_embeddings.cpu().numpy()
        vectors = pd.DataFrame(embeddings, index=self.item_ids, copy=True)
        return vectors.assign(bias=self._ranker.get_item_biases()) if with_bias else vectors

    def embed_users(self, users: Users = slice(None), with_bias: bool = False) -> pd.DataFrame:
        """Return the users' query embeddings, indexed by id.

        Args:
            users: as for `recommend_all`. A user with no known event gets zeros.
            with_bias: whether to add a column `bias` of ones, to match `item_vectors`.
        """
        histories, user_ids = self._parser.parse_users(users)
        embeddings = self.network.embed_histories(histories)
        vectors = pd.DataFrame(embeddings, index=user_ids.rename("user_id"), copy=False)
        return vectors.assign(bias=np.float32(1)) if with_bias else vectors

    def with_events(self, events: Rows, date_order: str | None = None) -> "Recommender":
        """Return a recommender that also knows `events`. The network is not trained again.

        Args:
            events: has the columns `user_id`, `item_id` and optionally `time`, `weight` and
                `event_type`, under those names or under the names in the training log.
            date_order: "dmy", "mdy" or "ymd", if it differs from that of the training log.
        """
        return self._add_events(events, date_order)._update_statistics()

    def with_items(
        self,
        items: Rows,
        events: Rows | None = None,
        vectors: VectorSources = None,
        date_order: str | None = None,
    ) -> "Recommender":
        """Return a recommender that also knows `items`. Only new and changed items are embedded.

        Args:
            items: has an id column and the run's feature columns. It may be the whole catalog.
            events, date_order: as for `with_events`. The events may involve the new items.
            vectors: for a run that was trained with `vectors`, a DataFrame indexed by item id, or
                a list of them in the order of training.
        """
        catalog = self._read_catalog(items, vectors)
        model, content_similarity = self._add_items(catalog, events, date_order)
        if content_similarity is None and events is None:
            return model
        return model._update_statistics(content_similarity)

    def embed(
        self, items: Rows, events: Rows | None = None, vectors: VectorSources = None
    ) -> pd.DataFrame:
        """Return the embeddings that `with_items` would give `items`, indexed by id."""
        catalog = self._read_catalog(items, vectors)
        model, _ = self._add_items(catalog, events, None)
        return model.item_vectors().iloc[catalog.indices]

    def titled(self, lists: pd.DataFrame) -> pd.DataFrame:
        """Return `lists` with `title` for its `item_id`, and `similar_title` for any `similar_id`.

        The title of an unknown id is missing.
        """
        item_map = self._parser.item_map
        if item_map.titles is None:
            raise InputError("the run has no titles; they come from the first --text column")
        id_columns = {"title": "item_id"}
        if "similar_id" in lists:
            id_columns["similar_title"] = "similar_id"
        titles = {}
        for title_column, id_column in id_columns.items():
            ids = to_table(lists.filter([id_column]), "lists").get_text(id_column)
            indices = item_map.find_indices(ids, "lists")
            titles[title_column] = item_map.titles.array.take(indices, allow_fill=True)
        return lists.assign(**titles)

    def parse_filter(self, item_set: ItemSet, name: str) -> ItemSelection | None:
        """Parse a value of `only` or `exclude`, as `name` says, once for use in many calls."""
        return self._parser.parse_filter(item_set, name)

    def find_user(self, user: Id) -> int:
        """Return the position of the id `user` in `user_ids`."""
        return self._parser.user_map.find_index(user)

    def find_item(self, item: Id) -> int:
        """Return the position in `item_ids` of an id, a title, or a part of exactly one title."""
        return self._parser.item_map.find_index(item)

    @property
    def items(self) -> pd.DataFrame:
        """A row for each item: `item_id`, any `title`, and the feature columns except vectors."""
        return self._parser.items.copy(deep=False)

    @cached_property
    def item_ids(self) -> pd.Index:
        return pd.Index(self.stored_items["item_id"])

    @cached_property
    def _parser(self) -> QueryParser:
        item_map = IdMap("item", self.item_ids, self.stored_items.get("title"))
        device = self.network.item_embeddings.device
        return QueryParser(
            self.run, IdMap("user", self.user_ids), item_map, self.stored_items, device
        )

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self.run, self.network, self.index, self.related_index)

    def _read_catalog(self, items: Rows, vectors: VectorSources) -> Catalog:
        table = to_table(items, "items")
        return Catalog.from_table(table, vectors, self.run.log, self.run.columns, self.item_ids)

    def _add_events(self, events: Rows, date_order: str | None) -> "Recommender":
        table = to_table(events, "events")
        log, user_ids = add_events(self.run.log, table, self.user_ids, self.item_ids, date_order)
        return replace(self, run=replace(self.run, log=log), user_ids=user_ids)

    def _add_items(
        self, catalog: Catalog, events: Rows | None, date_order: str | None
    ) -> tuple["Recommender", sp.csr_matrix | None]:
        """Return the updated model, still with the old statistics, and any new content similarity."""
        items = catalog.update_item_frame(self.items)
        log = replace(self.run.log, num_items=len(items))
        model = replace(self, run=replace(self.run, log=log), stored_items=items)
        if events is not None:
            model = model._add_events(events, date_order)

        log = model.run.log.with_all_as_training()
        inputs, changed_items = catalog.update_inputs(self.run.features, self.run.inputs, log)
        if not len(changed_items):
            return model, None
        run = replace(model.run, inputs=inputs, log=log)
        old_embeddings = self.network.item_embeddings
        run, embeddings, similarity = embed_changed_items(run, old_embeddings.cpu(), changed_items)
        device = old_embeddings.device
        network = load_model(run).to(device).build_scorer(embeddings.to(device), log.question)
        return replace(model, run=run, network=network), similarity

    def _update_statistics(self, content_similarity: sp.csr_matrix | None = None) -> "Recommender":
        """Count the whole log again, and drop the metrics, since no event is held out any more."""
        held_out_prefixes = ("val", "test", "verdict")
        metrics = {
            key: value
            for key, value in self.metrics.items()
            if not key.startswith(held_out_prefixes)
        }
        metrics["epochs"] = [
            {key: value for key, value in epoch.items() if key != "val"}
            for epoch in metrics["epochs"]
        ]
        return replace(self, run=update_statistics(self.run, content_similarity), metrics=metrics)
