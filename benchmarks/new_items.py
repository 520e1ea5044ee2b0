"""Measure cold start: how well items are recommended that training never saw.

    python -m benchmarks.new_items ./ml-1m [training flags]

A tenth of the movies is removed, a model is trained on the rest, and the movies are added again
with none, or the first five, of their training events. Users are grouped by whether their held-out
movie is new or old.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

import process_movielens1m
from benchmarks.harness import call_quietly, print_table
from data_utils import train_test_split_by_time
from evaluation import SPLITS, evaluate
from pinsage.data import movielens
from pinsage.data.histories import Histories
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.scorers import Scorer
from pinsage.system.console import Arguments, Parser, handle_cli_errors, parse_positive_int
from pinsage.training.config import add_flags, get_given_flags
from recommender import Recommender
from train import train

MODELS: dict[str, dict[str, Any]] = {"PinSAGE": {}, "no graph layers": {"num_layers": 0}}
REMOVED_FRACTION = 0.1
EVENT_COUNTS = (0, 5)  # that a new movie is added with


def build_content_baseline(texts: pd.Series, length: int = 16, decay: float = 0.8) -> Scorer:
    """Score by the TF-IDF cosine of `texts` with the last `length` items, decayed by their lag."""
    vectors = torch.tensor(TfidfVectorizer().fit_transform(texts).toarray(), dtype=torch.float32)
    similarity = vectors @ vectors.T
    weights = decay ** torch.arange(length).flip(0)
    return lambda histories: weights @ similarity[histories.recent(length).items]


def compute_hit_rates(
    scorer: Scorer, model: Recommender, targets: pd.DataFrame, num_old_items: int
) -> dict[str, float]:
    """Return hit@10 for the new and the old items among `targets`, which has one row per user."""
    histories = model.run.log.histories[model.user_ids.get_indexer(targets["user_id"])]
    items = model.item_ids.get_indexer(targets["item_id"])
    rows = np.arange(len(targets))
    held_out = replace(Histories.from_items(items), starts=rows, ends=rows + 1)
    is_new = items >= num_old_items
    num_items = len(model.item_ids)
    groups = {
        "new among all": (is_new, None),
        "new among new": (is_new, np.arange(num_items) >= num_old_items),
        "old among all": (~is_new, None),  # falls if new items displace old ones
    }
    hit_rates = {}
    for name, (users, allowed) in groups.items():
        evaluation_set = EvaluationSet(
            histories[users], held_out[users], num_items, allowed=allowed
        )
        hit_rates[name] = evaluate(scorer, evaluation_set, 10)["hit@10"]
    return hit_rates


def read_ratings(directory: Path, seed: int) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame]:
    """Return the events, whether each is of a movie that `seed` removes, and the movies."""
    _, movies, ratings = process_movielens1m.read_tables(directory, encoding="")
    events = pd.DataFrame(
        {
            "user_id": ratings.get_text("userId"),
            "item_id": ratings.get_text("movieId"),
            "weight": ratings.get_numbers("rating"),
            "time": ratings.get_numbers("timestamp"),
        }
    )
    removed_ids = (
        events["item_id"].drop_duplicates().sample(frac=REMOVED_FRACTION, random_state=seed)
    )
    catalog = pd.DataFrame({name: movies.get_text(name) for name in movielens.MOVIE_FIELDS})
    return events, events["item_id"].isin(removed_ids), catalog


def train_without_new_items(source: Path, output_directory: Path, flags: dict[str, Any]) -> Path:
    """Train without the movies that the seed removes, and return the run directory."""
    events, is_new, catalog = read_ratings(source, flags.get("seed", 0))
    output_directory.mkdir(parents=True, exist_ok=True)
    old_events = events[~is_new]
    old_events.to_csv(output_directory / "ratings.csv", header=movielens.RATING_FIELDS, index=False)
    catalog.to_csv(output_directory / "movies.csv", index=False)
    # `train_test_split_by_time` follows row order, so the run then holds out every old target.
    dataset_directory = output_directory / "out"
    arguments = [str(output_directory), str(dataset_directory), "--keep-row-order"]
    call_quietly(process_movielens1m.main, arguments)
    return call_quietly(train, dataset_directory, **flags)


def remove_last_events(model: Recommender, events: pd.DataFrame) -> Recommender:
    """Remove `events`, which end their users' histories, so that no update can learn from them."""
    log = model.run.log
    counts = events["user_id"].value_counts().reindex(model.user_ids, fill_value=0).to_numpy()
    histories = replace(log.histories, ends=log.histories.ends - counts).compact()
    log = replace(log.with_all_as_training(), histories=histories)
    return replace(model, run=replace(model.run, log=log))


def score_new_items(source: Path, run_directory: Path, split: str) -> list[dict[str, Any]]:
    """Add the removed movies to a run of `train_without_new_items`, in memory, and score it."""
    old_model = Recommender.load(run_directory)
    events, is_new, catalog = read_ratings(source, old_model.run.config.seed)
    train_rows, val_rows, test_rows = train_test_split_by_time(events, "time", "user_id")
    targets = events.iloc[test_rows if split == "test" else val_rows]
    hidden_rows = test_rows if split == "test" else np.append(val_rows, test_rows)
    old_model = remove_last_events(old_model, events[~is_new & events.index.isin(hidden_rows)])
    new_events = events[is_new & events.index.isin(train_rows)].sort_values("time", kind="stable")
    new_items = catalog[catalog["movieId"].isin(events["item_id"][is_new])]

    rows = []
    for event_count in EVENT_COUNTS:
        first_events = new_events.groupby("item_id").head(event_count) if event_count else None
        model = call_quietly(old_model.with_items, new_items, first_events)
        scorers = {"network alone": model.run.build_scorer(model.network, alone="network")}
        if model.run.counts:
            scorers["counts alone"] = model.run.build_scorer(model.network, alone="counts")
            scorers["blend"] = model.run.build_scorer(model.network)
        if not event_count:
            movies = catalog.set_index("movieId").loc[model.item_ids]
            texts = movies["title"] + " " + movies["genres"]
            scorers["content baseline"] = build_content_baseline(texts)
        for name, scorer in scorers.items():
            hit_rates = compute_hit_rates(scorer, model, targets, len(old_model.item_ids))
            rows.append({"events": event_count, "score": name, **hit_rates})
    return rows


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("movielens", type=Path, help="a directory of MovieLens files")
    parser.add_argument("--split", choices=SPLITS, default="test")
    seeds_help = "how many seeds, from --seed on; each removes other movies"
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help=seeds_help)
    add_flags(parser)
    args = parser.parse_args(argv)
    flags = get_given_flags(args)
    first_seed = flags.get("seed", 0)

    rows = []
    for seed in range(first_seed, first_seed + args.seeds):
        for name, overrides in MODELS.items():
            with tempfile.TemporaryDirectory() as directory:
                run_flags = flags | overrides | {"seed": seed}
                run_directory = train_without_new_items(args.movielens, Path(directory), run_flags)
                results = score_new_items(args.movielens, run_directory, args.split)
            rows += [{"model": name, **result} for result in results]
    means = pd.DataFrame(rows).groupby(["model", "events", "score"], sort=False).mean()
    print_table(f"hit@10, {SPLITS[args.split]} events, query history", means.reset_index())


if __name__ == "__main__":
    main()
