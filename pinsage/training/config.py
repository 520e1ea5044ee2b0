"""Every hyperparameter of a run, how its value is resolved, and its command-line flag."""

import argparse
import math
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pinsage.system.console import InputError, parse_cutoffs
from pinsage.training.presets import (
    PRESETS,
    SPLIT_DEFAULTS,
    DatasetStatistics,
    Values,
    defaults_for,
    get_latest_query_values,
    get_pairs_file_values,
    get_preset_values,
)

T = TypeVar("T")
ACCEPTED_TYPES: dict[Any, Any] = {
    int: Integral,
    float: Real,
    bool: bool | np.bool_,
    str: str | Path,
}


def define_field(
    group: str,
    default: Any,
    help: str,
    low: float = 0,
    below: float = math.inf,
    choices: Collection[str] = (),
) -> Any:
    """Define a field of `Config`. A number must lie in `[low, below)`."""
    metadata = {"group": group, "help": help, "low": low, "below": below, "choices": choices}
    return field(default=default, metadata=metadata)


example = partial(define_field, "the DGL example's settings")
general = partial(define_field, "general settings")
graph = partial(define_field, "neighborhoods and item embeddings")
history = partial(define_field, "the history query")
objective = partial(define_field, "pairs, negatives and the loss")
optimizer = partial(define_field, "the optimizer")


@dataclass(frozen=True)
class Config:
    """The hyperparameters, with their values before the data, a preset or a flag changes them."""

    random_walk_length: int = example(2, "most item-user-item traversals in a walk", 1, 101)
    random_walk_restart_prob: float = example(
        0.5, "probability that a walk stops after a traversal", below=1
    )
    num_random_walks: int = example(200, "walks from each item", 1, 100_001)
    num_neighbors: int = example(10, "T, the most visited items kept as neighbors", 1)
    num_layers: int = example(2, "weighted-SAGE layers", below=11)
    hidden_dims: int = example(128, "dimension of every embedding", 1)
    batch_size: int = example(4096, "pairs in a step; rescales the steps and --lr", 1)
    device: str = example("cpu", "cpu, or a GPU such as cuda:0")
    num_epochs: int = example(8, "an epoch ends with a validation and a checkpoint", 1)
    batches_per_epoch: int = example(100, "steps in an epoch", 1)
    num_workers: int = example(0, "processes that draw history pairs", below=257)
    lr: float = example(0.016, "peak learning rate", 1e-12)
    k: int = example(10, "cutoffs of the metrics, such as 10,20,50; the first selects", 1)

    preset: str = general("default", "a named group of settings", choices=PRESETS)
    seed: int = general(0, "random seed", below=2**32)
    query: str = general("history", "what a query reads", choices=("history", "latest"))
    blend: bool = general(True, "add item-item statistics to the model's score")
    train_on_all: bool = general(False, "train on the held-out events too, and report no metric")
    skip_test: bool = general(False, "leave the test events unscored, as during a search")
    tensorboard: bool = general(False, "log each epoch under tensorboard/ in the run directory")
    mixed_precision: bool = general(True, "train in bfloat16 where the hardware has it")

    batch_mode: str = graph(
        "auto", "embed all items in each step, or sample blocks", choices=("auto", "full", "mini")
    )
    walk_window: int = graph(4, "walks stay within this many events of a user; 0 for no limit")
    resample_every: int = graph(1000, "steps between fresh walks", 1)
    lookalikes: bool = graph(True, "give items with few events neighbors by their features")
    cut_leaks: bool = graph(True, "keep a step's pairs out of its neighborhoods")
    num_folds: int = graph(
        4, "folds of users for --cut-leaks; under 2, edges are removed", below=65
    )
    layer_dims: int = graph(0, "dimension inside and between the layers; 0 for --hidden-dims")
    pooling: str = graph("importance", "how neighbors are pooled: a key of layers.POOLINGS")
    output: str = graph("sum", "end by adding the input, or in an MLP", choices=("sum", "mlp"))
    layer_scale: float = graph(1.0, "factor on the last layer's output in that sum")
    id_vectors: bool = graph(True, "learn an ID embedding and a bias for each item")
    degree_feature: bool = graph(False, "add the log of an item's degree to its features")
    init_scale: float = graph(0.1, "standard deviation of initial embeddings; 0 for Xavier's rule")
    id_dropout: float = graph(0.05, "fraction of items that a step treats as new", below=1)
    layer_dropout: float = graph(0.0, "dropout inside the graph layers", below=1)

    query_encoder: str = history("pool", "how a history becomes one embedding: a key of ENCODERS")
    history_length: int = history(32, "most recent events in a query", 1, 1025)
    query_dropout: float = history(0.0, "dropout in the query encoder", below=1)

    pairs: str = objective(
        "next", "where a positive comes from", choices=("next", "co-interaction")
    )
    num_positives: int = objective(1, "positives for each query of whole sessions", 1, 1025)
    skip_prob: float = objective(0.0, "probability of skipping each next item", below=1)
    user_balance: float = objective(0.0, "0 draws all events alike; toward 1, all users", below=1)
    shuffled_share: float = objective(0.0, "fraction of training that ignores the order of events")
    pairs_file: str = objective("", "train on this table of ids, with columns query and item")
    encoding: str = objective("", "of --pairs-file, if it is not in UTF-8")
    negatives: str = objective(
        "shared", "for the batch, or one for each pair", choices=("shared", "single")
    )
    num_negatives: int = objective(1024, "number of shared negatives", 1)
    hard_negatives: int = objective(0, "epoch n adds n - 1 hard negatives, up to this many")
    hard_negative_rank: int = objective(100, "their PageRank ranks, up to five times this", 1, 5001)
    mask_met: bool = objective(True, "ignore a shared negative that the user has seen")
    loss: str = objective("fused-rank-hinge", "the loss of a pair: a key of losses.LOSSES")
    margin: float = objective(1.0, "the hinge's margin, or the softmax's temperature", 1e-9)

    schedule: str = optimizer(
        "decay", "of the learning rate; decay is linear", choices=("decay", "cosine", "constant")
    )
    weight_decay: float = optimizer(0.1, "decoupled, for matrices and embeddings")
    momentum: float = optimizer(0.9, "AdamW's beta1, and Muon's momentum", below=1)
    muon: bool = optimizer(False, "update the hidden matrices by Muon, not by AdamW")
    max_epochs: int = optimizer(
        0, "go past --num-epochs, up to this, while validation rises steeply"
    )
    patience: int = optimizer(4, "stop after this many epochs without improvement; 0 for never")

    other_cutoffs: tuple[int, ...] = ()  # those of -k after the first

    def __post_init__(self) -> None:
        for definition in get_flag_fields():
            value = _check_value(definition, getattr(self, definition.name))
            object.__setattr__(self, definition.name, value)
        object.__setattr__(self, "other_cutoffs", tuple(self.other_cutoffs))
        if self.shuffled_share > 1:
            raise InputError(f"--shuffled-share must be at most 1, got {self.shuffled_share}")
        if self.walk_window == 1:
            raise InputError("--walk-window must be 0 (unlimited) or at least 2, got 1")
        if self.pairs_file and self.query == "history":
            raise InputError(
                "--pairs-file has no histories, so it needs --query latest, got history"
            )

    @property
    def cutoffs(self) -> tuple[int, ...]:
        return self.k, *self.other_cutoffs

    @property
    def window_length(self) -> int:
        """The most events that a query reads."""
        return self.history_length if self.query == "history" else 1

    @property
    def sampler_arguments(self) -> tuple[int, float, int, int, int]:
        """The arguments of `NeighborSampler` after the graph and its node types."""
        walk = (self.random_walk_length, self.random_walk_restart_prob, self.num_random_walks)
        return *walk, self.num_neighbors, self.num_layers

    @property
    def uses_item_triples(self) -> bool:
        """Whether the pairs are exactly those of `ItemToItemBatchSampler`."""
        is_item_to_item = self.pairs == "co-interaction" and self.query == "latest"
        has_one_negative = self.negatives == "single" and not self.hard_negatives
        return is_item_to_item and has_one_negative and not self.pairs_file

    def should_use_full_batch(self, num_items: int) -> bool:
        """Resolve `batch_mode`. Under "auto", whether a step's blocks would hold most items."""
        if self.batch_mode != "auto":
            return self.batch_mode == "full"
        num_negatives = self.num_negatives if self.negatives == "shared" else self.batch_size
        items_per_seed = min((1 + self.num_neighbors) ** self.num_layers, 10)
        return num_items <= (self.batch_size + num_negatives) * items_per_seed


def get_flag_fields() -> list[Field]:
    """Return the fields of `Config` that have a flag."""
    return [definition for definition in fields(Config) if definition.metadata]


def format_flag(name: str) -> str:
    return "-k" if name in ("k", "other_cutoffs") else "--" + name.replace("_", "-")


def _check_value(definition: Field, value: Any) -> Any:
    """Return `value` as the field's own type, since JSON cannot store a NumPy number or a path."""
    flag = format_flag(definition.name)
    expected_type: Any = definition.type
    if not isinstance(value, ACCEPTED_TYPES[expected_type]):
        raise InputError(f"{flag} must be of type {expected_type.__name__}, got {value!r}")
    if definition.metadata["choices"]:
        get_variant(dict.fromkeys(definition.metadata["choices"]), value, definition.name)
    low = definition.metadata["low"]
    below = definition.metadata["below"]
    if expected_type in (int, float) and not low <= value < below:
        upper_bound = f" and below {below}" if below < math.inf else ""
        raise InputError(f"{flag} must be at least {low}{upper_bound}, got {value}")
    return expected_type(value)


def get_variant(variants: Mapping[str, T], key: str, field_name: str) -> T:
    """Return `variants[key]`, where `key` is the value of the field `field_name`."""
    if key not in variants:
        raise InputError(
            f"{format_flag(field_name)} must be one of {', '.join(variants)}, got {key!r}"
        )
    return variants[key]


def normalize_flags(flags: Values) -> Values:
    """Check the names of `flags`, and split several cutoffs into `k` and `other_cutoffs`."""
    unknown_names = flags.keys() - {definition.name for definition in fields(Config)}
    if unknown_names:
        raise InputError(
            f"there is no setting {min(unknown_names)!r}; `python model.py --help` lists them"
        )
    cutoffs = flags.get("k")
    if not isinstance(cutoffs, str | tuple | list):
        return flags
    try:
        k, *other_cutoffs = parse_cutoffs(
            cutoffs if isinstance(cutoffs, str) else ",".join(map(str, cutoffs))
        )
    except argparse.ArgumentTypeError as error:
        raise InputError(f"-k {error}") from None
    return flags | {"k": k, "other_cutoffs": tuple(other_cutoffs)}


def list_config_layers(flags: Values, data: DatasetStatistics) -> dict[str, Values]:
    """Return the values that each source sets, by the source's name. A later source wins."""
    flags = normalize_flags(flags)
    preset = Config(preset=flags.get("preset", "default")).preset
    layers = {"the data": defaults_for(data), f"--preset {preset}": get_preset_values(preset, data)}
    if flags.get("pairs_file"):
        layers["--pairs-file"] = get_pairs_file_values(preset, data)
    elif flags.get("query") == "latest":
        layers["--query latest"] = get_latest_query_values(preset, data)
    if "num_epochs" in flags:
        layers["--num-epochs"] = {"max_epochs": 0}
    has_fixed_steps = "batches_per_epoch" in flags or "batches_per_epoch" in PRESETS[preset]
    if "batch_size" in flags and not has_fixed_steps:
        batch_size = Config(batch_size=flags["batch_size"]).batch_size
        layers["--batch-size"] = _rescale_for_batch_size(_merge_layers(layers), batch_size)
    return layers | {"flags": flags}


def _merge_layers(layers: dict[str, Values]) -> Config:
    return Config(**{name: value for values in layers.values() for name, value in values.items()})


def _rescale_for_batch_size(config: Config, batch_size: int) -> Values:
    """Keep the number of training pairs. A smaller batch is noisier, so it gets smaller updates."""
    ratio = config.batch_size / batch_size
    update_scale = max(1, ratio) ** -0.5
    return {
        "batches_per_epoch": math.ceil(config.batches_per_epoch * ratio),
        "resample_every": math.ceil(config.resample_every * ratio),
        "lr": config.lr * update_scale,
        "weight_decay": config.weight_decay * update_scale,
    }


def resolve_config(flags: Values, data: DatasetStatistics) -> Config:
    """Merge, in order: the defaults, the data's, the preset, values derived from flags, and flags."""
    return _merge_layers(list_config_layers(flags, data))


def describe_sources(flags: Values, data: DatasetStatistics) -> list[str]:
    """Return a line for each source, with its values that are in force and differ from the defaults."""
    layers = list_config_layers(flags, data)
    config = _merge_layers(layers)
    sources = {name: source for source, values in layers.items() for name in values}
    changes: dict[str, list[str]] = {source: [] for source in layers}
    for definition in fields(Config):
        value = getattr(config, definition.name)
        if value != definition.default:
            text = f"{value:.4g}" if isinstance(value, float) else str(value)
            changes[sources[definition.name]].append(f"{definition.name} {text}")
    return [f"set by {source}: {', '.join(texts)}" for source, texts in changes.items() if texts]


def add_flags(
    parser: argparse.ArgumentParser, choices: Mapping[str, Collection[str]] | None = None
) -> None:
    """Add a flag for each field of `Config`. One that is not given stays out of the result.

    Args:
        choices: by field name, the keys of dicts that this module cannot import.
    """
    data_dependent = {
        name for split in SPLIT_DEFAULTS for name in defaults_for(DatasetStatistics(split=split))
    }
    get_group = cache(parser.add_argument_group)
    for definition in get_flag_fields():
        default = (
            "suited to the data" if definition.name in data_dependent else repr(definition.default)
        )
        allowed = (choices or {}).get(definition.name, definition.metadata["choices"])
        get_group(definition.metadata["group"]).add_argument(
            format_flag(definition.name),
            default=argparse.SUPPRESS,
            help=f"{definition.metadata['help']} (default: {default})",
            **_get_parser_options(definition, allowed),
        )


def _get_parser_options(definition: Field, choices: Collection[str]) -> dict[str, Any]:
    if definition.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if choices:
        return {"choices": list(choices)}
    metavars: dict[Any, str] = {int: "N", float: "X", str: "NAME"}
    parse = _parse_k if definition.name == "k" else definition.type
    return {"type": parse, "metavar": metavars[definition.type]}


def _parse_k(text: str) -> int | tuple[int, ...]:
    cutoffs = parse_cutoffs(text)
    return cutoffs[0] if len(cutoffs) == 1 else cutoffs


def get_given_flags(args: argparse.Namespace) -> Values:
    """Return the flags of `add_flags` that were given, by field name."""
    return {
        definition.name: getattr(args, definition.name)
        for definition in get_flag_fields()
        if definition.name in args
    }
