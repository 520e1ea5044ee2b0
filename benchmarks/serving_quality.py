"""The accuracy benchmarks of `python -m benchmarks.serving`: `tradeoff` and `month`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import call_quietly, print_table
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.retrieval import select_top_items
from recommender import Recommender

K = 10
PENALTIES = (0.0, 0.25, 0.5, 1.0, 2.0)
COLUMNS: dict[str, Any] = {"user": "user_id", "item": "item_id", "time": "time"}
PAIR_COLUMNS = ["user_id", "item_id"]
DAY = pd.Timedelta(days=1)


def compute_ndcg(lists: pd.DataFrame, targets: pd.DataFrame) -> pd.Series:
    """Return NDCG@K for each user in `targets`, whose rows are distinct users and items."""
    discounts = 1 / np.log2(np.arange(K) + 2)
    target_counts = targets["user_id"].value_counts()
    hits = lists.merge(targets, on=PAIR_COLUMNS)
    gains = pd.Series(discounts[hits["rank"] - 1]).groupby(hits["user_id"]).sum()
    ideal_gains = discounts.cumsum()[target_counts.clip(upper=K) - 1]
    return gains.reindex(target_counts.index, fill_value=0) / ideal_gains


def measure_tradeoff(run_directory: Path, split: str) -> list[dict[str, Any]]:
    """Score the lists under each popularity penalty, and those of the network's vectors alone."""
    model = Recommender.load(run_directory)
    run = model.run.with_cutoff(split)
    held_out = EvaluationSet.from_log(run.log, split)
    user_ids = pd.RangeIndex(len(held_out)).astype(str)
    log = replace(run.log, histories=held_out.histories)
    model = replace(model, run=replace(run, log=log), user_ids=user_ids)

    positions, users = held_out.targets.get_positions()
    target_ids = model.item_ids[held_out.targets.items[positions]]
    targets = pd.DataFrame({"user_id": user_ids[users], "item_id": target_ids})
    degrees = pd.Series(run.log.get_history(split).count_degrees(log.num_items), model.item_ids)
    head_ids = degrees.nlargest(1 + len(degrees) // 100).index
    candidate_ids = degrees.index[degrees > 0]

    def summarize_lists(name: str, lists: pd.DataFrame) -> dict[str, Any]:
        ndcg = compute_ndcg(lists, targets)
        return {
            "lists": name,
            f"hit@{K}": (ndcg > 0).mean(),
            f"ndcg@{K}": ndcg.mean(),
            "mean popularity": lists["item_id"].map(degrees).mean(),
            "top 1% share": lists["item_id"].isin(head_ids).mean(),
            "coverage": lists["item_id"].nunique() / len(degrees),
        }

    rows = []
    for penalty in PENALTIES:
        lists = model.recommend_all(K, only=candidate_ids, popularity_penalty=penalty)
        rows.append(summarize_lists(f"penalty {penalty:g}", lists))

    # The exported vectors give this scorer's ranking, here with each query's own trend.
    network = run.build_scorer(model.network, alone="network")
    is_candidate = degrees.to_numpy() > 0
    _, items = select_top_items(network, held_out.histories, log.num_items, K, False, is_candidate)
    item_ids = model.item_ids[items.numpy().ravel()]
    lists = pd.DataFrame({"user_id": user_ids.repeat(K), "item_id": item_ids})
    return [*rows, summarize_lists("vectors alone", lists.assign(rank=lists.index % K + 1))]


def score_day(
    model: Recommender, past: pd.DataFrame, day: pd.DataFrame, include_seen: bool
) -> pd.Series:
    """Return NDCG@K of the day's returning users. An item that `model` lacks is a miss."""
    targets = day.loc[day["user_id"].isin(past["user_id"]), PAIR_COLUMNS].drop_duplicates()
    if not include_seen:
        seen_pairs = pd.MultiIndex.from_frame(past[PAIR_COLUMNS])
        targets = targets[~pd.MultiIndex.from_frame(targets).isin(seen_pairs)]
    lists = call_quietly(model.recommend_all, K, include_seen, targets["user_id"].unique())
    return compute_ndcg(lists, targets)


def measure_daily_updates(
    events: pd.DataFrame, num_days: int, retraining_interval: int, flags: dict[str, Any]
) -> None:
    """Score each morning's lists on that day's events, over the log's last `num_days` days."""
    first_morning = events["time"].max().ceil("D") - num_days * DAY
    models: dict[str, Recommender] = {}
    results = []
    training_seconds = []
    update_seconds = []
    for day_index in range(num_days):
        morning = first_morning + day_index * DAY
        past = events[events["time"] < morning]
        day = events[events["time"].between(morning, morning + DAY, "left")]
        if day_index % retraining_interval == 0:
            start_time = time.perf_counter()
            model = call_quietly(
                Recommender.fit, past, **COLUMNS, text="title", train_on_all=True, **flags
            )
            training_seconds.append(time.perf_counter() - start_time)
            models.setdefault("stale", model)
            models.setdefault("updated", model)
            models["retrained and updated"] = model
        if day.empty:
            continue

        for name, model in models.items():
            for kind, include_seen in {"new items": False, "any item": True}.items():
                ndcg = score_day(model, past, day, include_seen)
                week = 1 + day_index // 7
                results.append(
                    pd.DataFrame({"run": name, "kind": kind, "week": week, "ndcg": ndcg})
                )
        for name in ("retrained and updated", "updated"):
            start_time = time.perf_counter()
            models[name] = call_quietly(models[name].with_events, day)
            update_seconds.append(time.perf_counter() - start_time)

    table = pd.concat(results).pivot_table(
        "ndcg", ["kind", "run"], "week", margins=True, margins_name="all"
    )
    title = f"NDCG@{K} by week from {first_morning:%Y-%m-%d}"
    print_table(f"{title}; retrained every {retraining_interval} days", table[:-1].reset_index())
    seconds = {
        "training": np.median(training_seconds),
        "first day": update_seconds[0],
        "last day": update_seconds[-1],
        "a day over a training": np.median(update_seconds) / np.median(training_seconds),
    }
    print_table("Seconds", [seconds])
