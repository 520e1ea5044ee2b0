"""The values that a run gets without flags: defaults that suit the data, and the presets."""

import math
from typing import Any, NamedTuple

import numpy as np

from pinsage.data.histories import Log
from pinsage.data.protocol import SplitConfig

Values = dict[str, Any]  # by field of `Config`

NUM_EPOCHS = 8
MIN_STEPS = 200
MAX_EPOCH_FACTOR = 3  # how many times its planned length a run may grow to while validation rises
# For the order-free objective. At full scale, the layers would outweigh its decayed ID embeddings.
SMALL_LAYERS: Values = {"layer_dims": 32, "layer_scale": 0.4}
# The data's values of these suit the default query, so a run with any other query resets them.
_QUERY_SPECIFIC_RESETS: Values = {"layer_dims": 0, "layer_scale": 1.0, "momentum": 0.9}


class DatasetStatistics(NamedTuple):
    """What the defaults need to know of the training events."""

    num_events: int = 1
    num_items: int = 1
    shuffled_bigram_ratio: float = 0.0  # near 1 if the order of events says nothing
    split: str = "last-event"
    session_size: float = 1.0  # mean number of events
    history_length: float = 20.0  # mean number of events
    num_event_types: int = 0

    @classmethod
    def from_log(cls, log: Log) -> "DatasetStatistics":
        sample = log.train.sample(300_000)
        num_sessions = sample.assign_timestep_ids(log.question.max_time_gap)[-1] + 1
        return cls(
            num_events=int(log.train.lengths.sum()),
            num_items=log.num_items,
            shuffled_bigram_ratio=sample.compute_shuffled_bigram_ratio(),
            split=log.question.split,
            session_size=float(len(sample.items) / num_sessions),
            history_length=len(sample.items) / len(sample),
            num_event_types=len(log.event_types),
        )

    def select_hidden_dims(self, dense_dims: int) -> int:
        """Return `dense_dims`, or 64 if an item has too few events to fill so large an embedding."""
        return 64 if self.num_events < 40 * self.num_items else dense_dims

    @property
    def batch_size(self) -> int:
        """The usual number of pairs in a step."""
        return 1024 if self.num_events < 50_000 else 4096

    @property
    def predicts_next_event(self) -> bool:
        return SplitConfig(self.split).strategy.predicts_next_event


def defaults_for(data: DatasetStatistics) -> Values:
    """Return the values that depend on the training data."""
    values: Values = {
        "hidden_dims": data.select_hidden_dims(128),
        # A larger catalog gets fewer walks and neighbors, which bounds their cost.
        "num_random_walks": round(np.clip(2_000_000 / data.num_items, 20, 200)),
        "num_neighbors": round(np.clip(300_000 / data.num_items, 3, 10)),
        "resample_every": max(1000, data.num_items // 20),
        "hard_negative_rank": int(np.clip(data.num_items // 30, 1, 100)),
        "max_epochs": MAX_EPOCH_FACTOR * NUM_EPOCHS,
    }
    return values | SPLIT_DEFAULTS[data.split](data)


def get_next_event_defaults(data: DatasetStatistics) -> Values:
    """Return the defaults for a query that is a sequence, with the next event as its positive."""
    # Each item is a rare positive in a large catalog, so its embedding must learn faster.
    lr = 0.016 * np.clip((data.num_items / 10_000) ** 0.4, 1, 2.5)
    # A step embeds all of a small catalog cheaply, so it can afford more and smaller steps.
    batch_size = min(data.batch_size, 2048 if data.num_items < 8000 else 4096)
    budget = get_sequence_budget(data, max_passes=25, max_pairs=1_200_000, batch_size=batch_size)
    num_steps = NUM_EPOCHS * budget["batches_per_epoch"]
    num_passes = num_steps * batch_size / data.num_events
    is_short = num_steps < 1000  # such a run must forget its early gradients and weights sooner
    hidden_dims = data.select_hidden_dims(96)
    return budget | {
        "hidden_dims": hidden_dims,
        "layer_dims": 32 if hidden_dims > 64 else 0,
        "history_length": 64 if data.history_length > 64 else 32,
        "momentum": 0.8 if is_short else 0.9,
        "weight_decay": round(float(np.clip(0.02 * num_passes, 0.05 if is_short else 0, 0.1)), 2),
        "num_negatives": round(np.clip(data.num_items / 6, 1024, 2048)),
        "lr": round(float(lr), 3),
        # Where order says little, any other order of a history is as good an example.
        "shuffled_share": round(float(np.clip(2.5 * data.shuffled_bigram_ratio - 0.5, 0, 1)), 1),
    }


def get_sequence_budget(
    data: DatasetStatistics,
    max_passes: int,
    max_pairs: int,
    batch_size: int = 0,
    num_epochs: int = NUM_EPOCHS,
) -> Values:
    """Plan `max_passes` over the events or `max_pairs`, whichever is less, but at least one pass.

    `max_pairs` grows with a large catalog. More passes get more dropout.
    """
    batch_size = batch_size or data.batch_size
    max_pairs = max(max_pairs, 40 * data.num_items, data.num_events)
    num_pairs = min(max_passes * data.num_events, max_pairs)
    num_steps = max(MIN_STEPS, num_pairs // batch_size)
    query_dropout = np.clip(0.3 * math.log(num_pairs / data.num_events / 4), 0, 0.5)
    return {
        "batch_size": batch_size,
        "batches_per_epoch": math.ceil(num_steps / num_epochs),
        "query_dropout": round(float(query_dropout), 2),
    }


def get_next_session_defaults(data: DatasetStatistics) -> Values:
    """Return the defaults for a query of whole sessions, with the next session's items as positives."""
    budget = get_sequence_budget(data, max_passes=4, max_pairs=1_200_000)
    # Items with only a few events need more pairs than the next sessions alone provide.
    order_free_share = round(float(np.clip(1 - data.num_events / data.num_items / 8, 0, 0.6)), 1)
    has_fixed_scales = data.num_event_types < 2  # see `SessionEncoder`
    return budget | {
        **(SMALL_LAYERS if order_free_share and has_fixed_scales else {}),
        "query_encoder": "visits",
        "shuffled_share": order_free_share,
        "walk_window": 0 if order_free_share else 4,
        "history_length": 256,
        "num_positives": int(np.clip(round(data.session_size), 3 if order_free_share else 1, 16)),
        "num_negatives": 512,
        "margin": 0.5,
        # A log has far fewer sessions than events, so the model is easy to overfit.
        "query_dropout": 0.4,
        "weight_decay": max(0.1, round(25 / budget["batches_per_epoch"], 2)),
    }


def get_order_free_defaults(data: DatasetStatistics) -> Values:
    """Return the defaults for a query that is part of a history, with the rest as its positives."""
    num_users = data.num_events / data.history_length
    num_queries = 256 if data.num_events < 50_000 else 1024
    num_positives = int(np.clip(round(data.history_length / 2), 2, 32))
    num_steps = max(MIN_STEPS, 20 * num_users / num_queries)
    # More events fill a larger embedding, as far as the catalog leaves memory for it.
    hidden_dims = min(math.sqrt(data.num_events) / 7, 50_000_000 / data.num_items)
    return {
        "hidden_dims": 16 * round(np.clip(hidden_dims, 64, 160) / 16),
        **SMALL_LAYERS,
        "query_encoder": "visits",
        "history_length": 256,
        "walk_window": 0,
        "num_positives": num_positives,
        "batch_size": num_queries * num_positives,
        "batches_per_epoch": math.ceil(num_steps / NUM_EPOCHS),
        "num_negatives": round(np.clip(data.num_items / 10, 1024, 4096)),
        "margin": 1.5,
        "lr": 0.03,
        "schedule": "cosine",
        # The shorter the histories, the easier they are to memorize.
        "weight_decay": round(3.3 / math.sqrt(data.history_length), 2),
    }


SPLIT_DEFAULTS = {
    "last-event": get_next_event_defaults,
    "last-visit": get_next_session_defaults,
    "random": get_order_free_defaults,
}

# What the example and the paper share: one item as the query, and the model alone as the ranking.
_PUBLISHED_METHOD: Values = {
    **_QUERY_SPECIFIC_RESETS,
    "blend": False,
    "lookalikes": False,
    "query": "latest",
    "query_encoder": "mean",
    "query_dropout": 0.0,
    "num_positives": 1,
    "shuffled_share": 0.0,
    "mask_met": False,
    "walk_window": 0,
    "id_dropout": 0.0,
    "loss": "hinge",
    "weight_decay": 0.0,
    "max_epochs": 0,
}
PRESETS: dict[str, Values] = {
    "default": {},
    "example": {
        **_PUBLISHED_METHOD,
        "num_random_walks": 10,
        "num_neighbors": 3,
        "resample_every": 250,
        "batch_mode": "mini",
        "hidden_dims": 16,
        "init_scale": 0.0,
        "layer_dropout": 0.5,
        "pairs": "co-interaction",
        "negatives": "single",
        "margin": 1.0,
        "batch_size": 32,
        "num_epochs": 1,
        "batches_per_epoch": 20_000,
        "lr": 3e-5,
        "schedule": "constant",
        "mixed_precision": False,
    },
    "paper": {
        **_PUBLISHED_METHOD,
        "init_scale": 0.2,
        "output": "mlp",
        "id_vectors": False,
        "degree_feature": True,
        "num_negatives": 500,
        "hard_negatives": 6,
        "margin": 0.1,
        "lr": 0.005,
        "schedule": "decay",
    },
    "best": {"num_epochs": 10, "patience": 0, "max_epochs": 2 * 10},
}
_BEST_FOR_NEXT_EVENT: Values = {
    **_QUERY_SPECIFIC_RESETS,
    "init_scale": 0.2,
    "query_encoder": "attention",
    "history_length": 128,
    "query_dropout": 0.2,
    "margin": 2.0,
    "lr": 0.01,
    "muon": True,
    "weight_decay": 0.25,
}


def get_preset_values(preset: str, data: DatasetStatistics) -> Values:
    """Return `PRESETS[preset]`, with the preset's own values for the split and its budget."""
    values = PRESETS[preset]
    if preset == "paper":
        return get_sequence_budget(data, max_passes=25, max_pairs=1_200_000) | values
    if preset != "best":
        return values
    if data.predicts_next_event:
        budget = get_sequence_budget(
            data, 40, 25_000_000, batch_size=8192, num_epochs=values["num_epochs"]
        )
        return (
            budget | {"hidden_dims": data.select_hidden_dims(128)} | _BEST_FOR_NEXT_EVENT | values
        )
    # The other splits keep their query encoder, and get larger embeddings and more epochs.
    return {"hidden_dims": 2 * defaults_for(data)["hidden_dims"]} | values


def get_latest_query_values(preset: str, data: DatasetStatistics) -> Values:
    """Return what `--query latest` implies for a preset whose own query is the history."""
    if PRESETS[preset].get("query") == "latest":
        return {}
    if preset == "best" and data.predicts_next_event:
        return {}
    # One embedding must hold all that follows its item, which takes longer and smoother pairs.
    return {
        **get_sequence_budget(data, max_passes=25, max_pairs=8_000_000),
        **_QUERY_SPECIFIC_RESETS,
        "hidden_dims": data.select_hidden_dims(128),
        "query_encoder": "pool",
        "skip_prob": 0.2,
        "user_balance": 0.4,
        "num_negatives": 2048,
        "weight_decay": 0.3,
        "mask_met": False,
        "init_scale": 0.2,
    }


def get_pairs_file_values(preset: str, data: DatasetStatistics) -> Values:
    """Return what `--pairs-file` implies. The statistics and the histories lack its pairs."""
    latest = get_latest_query_values(preset, data)
    # A query is one item, whatever the split's own encoder and batches are.
    values = {name: latest[name] for name in ("query_encoder", "batch_size") if name in latest}
    overrides: Values = {"query": "latest", "blend": False, "mask_met": False}
    return _QUERY_SPECIFIC_RESETS | values | overrides
