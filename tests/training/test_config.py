import re

import numpy as np
import pytest
from helpers import call_script

import train as training
from pinsage.system.console import InputError
from pinsage.training.config import (
    PRESETS,
    Config,
    DatasetStatistics,
    describe_sources,
    format_flag,
    get_flag_fields,
    resolve_config,
)

SPLITS = ["last-event", "last-visit", "random"]
EXAMPLE_FLAGS = """--random-walk-length --random-walk-restart-prob --num-random-walks --num-neighbors
--num-layers --hidden-dims --batch-size --device --num-epochs --batches-per-epoch --num-workers --lr -k"""


def count_pairs(config):
    return config.num_epochs * config.batches_per_epoch * config.batch_size


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_a_pinsage_and_overrides_the_data_defaults(split, preset):
    config = resolve_config({"preset": preset}, DatasetStatistics(10**6, 4000, split=split))
    assert config.num_layers >= 2
    assert "hinge" in config.loss
    assert config.blend == config.lookalikes == (preset not in ("example", "paper"))
    assert {name: getattr(config, name) for name in PRESETS[preset]} == PRESETS[preset]


@pytest.mark.parametrize("split", SPLITS)
def test_best_preset_trains_longer_under_every_split(split):
    data = DatasetStatistics(10**6, 4000, split=split)
    assert count_pairs(resolve_config({"preset": "best"}, data)) > count_pairs(
        resolve_config({}, data)
    )


def test_flags_override_the_preset():
    config = resolve_config({"preset": "example", "hidden_dims": 8}, DatasetStatistics(10**6, 4000))
    assert (config.hidden_dims, config.batch_size, config.batches_per_epoch, config.lr) == (
        8,
        32,
        20_000,
        3e-5,
    )


def test_small_log_gets_fewer_pairs_and_more_dropout():
    small = resolve_config({}, DatasetStatistics(10_000, 1000))
    large = resolve_config({}, DatasetStatistics(10**6, 1000))
    assert count_pairs(small) < count_pairs(large) / 2
    assert small.query_dropout > large.query_dropout


@pytest.mark.parametrize("split", SPLITS)
def test_defaults_change_gradually_with_the_catalog_size(split):
    sizes = np.geomspace(10_000, 200_000, 60).astype(int)
    configs = [
        resolve_config({}, DatasetStatistics(20 * size, size, split=split))
        for size in sizes.tolist()
    ]
    for name in ("hidden_dims", "num_neighbors", "num_random_walks", "batch_size", "lr"):
        log_values = np.log([getattr(config, name) for config in configs])
        assert np.abs(np.diff(log_values)).max() < np.log(1.4)


@pytest.mark.parametrize("num_events", [100, 10**6, 10**8])
@pytest.mark.parametrize(
    "flags", [{}, {"preset": "best"}, {"preset": "paper"}, {"query": "latest"}], ids=str
)
def test_batch_size_keeps_the_number_of_pairs_unless_steps_are_given(num_events, flags):
    data = DatasetStatistics(num_events, 4000)
    default = resolve_config(flags, data)
    for batch_size in (32, 2 * default.batch_size):
        config = resolve_config(flags | {"batch_size": batch_size}, data)
        assert 0 <= count_pairs(config) - count_pairs(default) < config.num_epochs * batch_size
    assert (
        resolve_config(flags | {"batch_size": 32, "batches_per_epoch": 7}, data).batches_per_epoch
        == 7
    )


def test_sources_name_every_value_that_differs_from_its_default():
    lines = describe_sources({"batch_size": 128, "seed": 3}, DatasetStatistics(10**6, 4000))
    values = dict(line.removeprefix("set by ").split(": ") for line in lines)
    assert values["flags"] == "batch_size 128, seed 3"
    assert "lr 0.004" in values["--batch-size"]  # 0.016 times the root of 128 / 2048
    assert "max_epochs" in values["the data"]


def test_given_number_of_epochs_is_not_extended():
    assert resolve_config({"num_epochs": 4}, DatasetStatistics()).max_epochs == 0


@pytest.mark.parametrize("k", ["20,5", (20, 5), [20, 5]])
def test_first_of_several_cutoffs_selects(k):
    config = resolve_config({"k": k}, DatasetStatistics())
    assert (config.k, config.cutoffs) == (20, (20, 5))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"pooling": "maen"}, "--pooling must be one of importance, mean, max, got 'maen'"),
        ({"loss": "hinj"}, "--loss must be one of hinge"),
        ({"preset": "bets"}, "--preset must be one of"),
        ({"hiden_dims": 8}, "no setting 'hiden_dims'"),
        ({"hidden_dims": "8"}, "--hidden-dims must be of type int"),
        ({"blend": "no"}, "--blend must be of type bool"),
        ({"batch_size": 0}, "--batch-size must be at least 1"),
        ({"k": (10, 0)}, "-k must be"),
        ({"walk_window": 1}, "or at least 2, got 1"),
        ({"pairs_file": "pairs.csv", "query": "history"}, "needs --query latest"),
    ],
)
def test_invalid_setting_is_rejected_before_the_dataset_is_read(flags, cause):
    with pytest.raises(InputError, match=cause):
        training.train("no such directory", **flags)


def test_numpy_numbers_and_paths_become_plain_values(tmp_path):
    config = Config(seed=np.int64(3), lr=1, query="latest", pairs_file=tmp_path)
    assert [type(value) for value in (config.seed, config.lr, config.pairs_file)] == [
        int,
        float,
        str,
    ]


def test_help_groups_every_flag_with_the_examples_first(capsys):
    with pytest.raises(SystemExit):
        call_script(training, "--help")
    text = capsys.readouterr().out.partition("the DGL example's settings:")[2]
    groups = [re.findall(r"^  (-[\w-]+)", part, re.MULTILINE) for part in text.split("\n\n")]
    assert groups[0] == EXAMPLE_FLAGS.split()
    assert {"--preset", "--train-on-all"} <= set(groups[1])
    assert sorted(sum(groups, [])) == sorted(format_flag(field.name) for field in get_flag_fields())
