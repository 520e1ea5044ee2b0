"""RecTools' SASRec on MovieLens-1M in row order: test hit@10 after each epoch, by training time.

    python benchmarks/sasrec.py ./ml-1m sasrec.json [--seconds 3600]

It imports nothing from PinSAGE, so it runs in its own environment, after
`pip install "rectools[torch]"`. With glibc, set MALLOC_MMAP_MAX_=0 and
MALLOC_TRIM_THRESHOLD_=4000000000, so that it keeps freed memory as PinSAGE does.
benchmarks/race.py plots its points beside PinSAGE's.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

TARGET_HIT_RATE = 0.28
# Not tuned. 200 events cover most histories. The dimension and the batch size are below RecTools'
# defaults, to suit a CPU.
HYPERPARAMETERS = {
    "loss": "softmax",
    "session_max_len": 200,
    "n_factors": 64,
    "n_heads": 1,
    "n_blocks": 2,
    "batch_size": 32,
}


def read_events(directory: Path) -> pd.DataFrame:
    """Read ratings.dat in time order, with ties in row order.

    The column `later_count` is the number of the user's later events: 0 for the test event, and 1
    for the validation event.
    """
    names = ["user_id", "item_id", "time"]
    path = directory / "ratings.dat"
    events = pd.read_csv(path, sep=":", header=None, usecols=[0, 2, 6], names=names)
    events = events.sort_values("time", kind="stable", ignore_index=True)
    # Distinct times prevent RecTools from ordering the ties differently.
    events["datetime"] = pd.to_datetime(events.index, unit="s")
    events["later_count"] = events.groupby("user_id").cumcount(ascending=False)
    events["weight"] = 1.0
    return events


def create_trainer(**_: Any) -> Trainer:
    """Create a float32 CPU trainer that neither logs nor saves."""
    return Trainer(
        accelerator="cpu",
        precision=32,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def compute_hit_rate(model: SASRecModel, histories: Dataset, test_events: pd.DataFrame) -> float:
    """Compute hit@10, ranking all the items that are not in the user's history."""
    recommendations = model.recommend(test_events["user_id"], histories, k=10, filter_viewed=True)
    hits = recommendations.merge(test_events, on=["user_id", "item_id"])
    return len(hits) / len(test_events)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("movielens", type=Path, help="the directory with ratings.dat")
    add("output", type=Path, help="a JSON file, written after each epoch")
    add("--seconds", type=float, default=3600, help="start no epoch after this much training")
    args = parser.parse_args()
    events = read_events(args.movielens)
    train_dataset = Dataset.construct(events[events["later_count"] >= 2])
    test_histories = Dataset.construct(events[events["later_count"] >= 1])
    test_events = events[events["later_count"] == 0]
    seed_everything(0)
    model = SASRecModel(
        **HYPERPARAMETERS, get_trainer_func=create_trainer, recommend_torch_device="cpu"
    )
    points: list[dict[str, float]] = []
    result = {
        "settings": HYPERPARAMETERS,
        "threads": torch.get_num_threads(),
        "target": TARGET_HIT_RATE,
        "points": points,
    }
    seconds = 0.0
    hit_rate = 0.0
    while seconds < args.seconds and hit_rate < TARGET_HIT_RATE:
        start_time = time.perf_counter()
        model.fit_partial(train_dataset, min_epochs=1, max_epochs=1)
        seconds += time.perf_counter() - start_time
        hit_rate = compute_hit_rate(model, test_histories, test_events)
        points.append({"epoch": len(points) + 1, "seconds": seconds, "hit@10": hit_rate})
        args.output.write_text(json.dumps(result, indent=1))
        print(points[-1], flush=True)


if __name__ == "__main__":
    main()
