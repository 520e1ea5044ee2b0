"""A change to the code that a reader sees must change what is trained, scored and saved."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, SMALL_CONFIG, call_script

import evaluation
import inference
import layers
import losses
import sampler
import train as training
from model import PinSAGEModel
from pinsage.training.presets import PRESETS
from pinsage.training.query import ENCODERS
from recommender import Recommender
from train import train

SETTINGS = SMALL_CONFIG | {
    "num_epochs": 1,
    "batches_per_epoch": 3,
    "blend": False,
    "skip_test": True,
}


def load_embeddings(run_directory):
    return np.load(run_directory / "item_embeddings.npy")


@pytest.fixture
def restore_variants(monkeypatch):
    monkeypatch.setattr(layers, "WeightedSAGEConv", layers.WeightedSAGEConv)
    variants = [layers.POOLINGS, losses.LOSSES, ENCODERS]
    copies = [dict(mapping) for mapping in variants]
    yield
    for mapping, copy in zip(variants, copies, strict=True):
        mapping.clear()
        mapping.update(copy)


def test_each_change_on_the_page_changes_the_saved_embeddings(
    dataset_dir, tmp_path, monkeypatch, restore_variants
):
    shutil.copytree(dataset_dir, tmp_path / "out", ignore=shutil.ignore_patterns("runs"))
    monkeypatch.chdir(tmp_path)
    unchanged_run = train("out", num_epochs=1, batches_per_epoch=10)
    page = (ROOT / "docs" / "changing-the-model.md").read_text("utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    for name in ("pooling_run", "loss_run", "encoder_run", "layer_run"):
        assert not np.allclose(load_embeddings(namespace[name]), load_embeddings(unchanged_run))
    call_script(inference, namespace["layer_run"], "vectors.npy")
    assert np.load("vectors.npy") == pytest.approx(
        load_embeddings(namespace["layer_run"]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("variants", "flag", "key"),
    [
        (losses.LOSSES, "--loss", "hinge"),
        (layers.POOLINGS, "--pooling", "max"),
        (ENCODERS, "--query-encoder", "pool"),
    ],
)
def test_new_variant_is_usable_by_flag(dataset_dir, tmp_path, monkeypatch, variants, flag, key):
    monkeypatch.setitem(variants, "custom", variants[key])
    for name in (key, "custom"):
        call_script(
            training,
            dataset_dir,
            "--run-dir",
            tmp_path / name,
            flag,
            name,
            "--num-epochs",
            1,
            "--batches-per-epoch",
            2,
            "--no-blend",
            "--skip-test",
        )
    assert np.array_equal(load_embeddings(tmp_path / "custom"), load_embeddings(tmp_path / key))


class ExpectedCall(Exception):
    pass


def raise_expected_call(*_, **__):
    raise ExpectedCall


@pytest.mark.parametrize(
    ("owner", "name", "settings"),
    [
        (losses, "hinge", {"loss": "hinge"}),
        (losses, "hinge", {"loss": "rank-hinge"}),
        (losses, "hinge", {"preset": "paper"}),
        *[(sampler.PinSAGECollator, "collate_train", {"preset": preset}) for preset in PRESETS],
        *[(PinSAGEModel, "forward", {"preset": preset}) for preset in PRESETS],
        (sampler.ItemToItemBatchSampler, "__iter__", {"preset": "example"}),
        (sampler.NeighborSampler, "sample_from_item_pairs", {"preset": "example"}),
        (sampler.NeighborSampler, "sample_blocks", {"preset": "example"}),
        (sampler.PinSAGECollator, "collate_test", {"preset": "example"}),
        (evaluation.LatestNNRecommender, "recommend", {"preset": "example"}),
        (evaluation, "prec", {"preset": "example"}),
    ],
)
def test_training_calls_the_function_that_a_reader_sees(
    dataset_dir, tmp_path, monkeypatch, owner, name, settings
):
    monkeypatch.setattr(owner, name, raise_expected_call)
    with pytest.raises(ExpectedCall):
        train(dataset_dir, tmp_path, **SETTINGS | settings)


@pytest.mark.parametrize("is_large", [False, True], ids=["small catalog", "large catalog"])
@pytest.mark.parametrize("owner", [PinSAGEModel, layers.WeightedSAGEConv])
def test_changed_definition_reaches_saved_exported_and_new_embeddings(
    shop, tmp_path, monkeypatch, owner, is_large
):
    """The change adds 100 to the first column."""
    name = "get_repr" if owner is PinSAGEModel else "forward"
    original = getattr(owner, name)
    offset = torch.zeros(32).index_fill_(0, torch.tensor([0]), 100)
    monkeypatch.setattr(owner, name, lambda *arguments: original(*arguments) + offset)
    if is_large:
        monkeypatch.setattr(inference, "MAX_FULL_BATCH_FLOATS", 0)
    run_directory = train(shop, tmp_path / "run", **SETTINGS)
    call_script(inference, run_directory, tmp_path / "vectors.npy")
    new_item = pd.DataFrame({"item_id": ["new"], "title": ["n3"]})
    assert load_embeddings(run_directory)[:, 0].min() > 90
    assert np.load(tmp_path / "vectors.npy")[:, 0].min() > 90
    assert Recommender.load(run_directory).embed(new_item).iloc[0, 0] > 90
