"""What earlier releases wrote must keep working. The archives in stored/ are never made again.

Each holds a dataset of generated data, two finished runs with their lists, and an unfinished run.
"""

import shutil

import pandas as pd
import pytest
from helpers import ROOT, SMALL_CONFIG, call_script, load_metrics

import evaluation
from inference import embed_items
from model import load_model
from pinsage.system.storage import load_json, save_json
from recommender import Recommender
from train import train

ARCHIVES = sorted((ROOT / "tests" / "stored").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("preset", ["default", "best"])
def test_stored_run_gives_the_same_embeddings_and_lists(stored, preset):
    model = Recommender.load(stored / preset)
    for path in [stored / f"{preset}.csv", *stored.glob(f"{preset}-any.csv")]:
        expected = pd.read_csv(path, dtype={"user_id": str, "item_id": str})
        actual = model.recommend_all(3, include_seen=path.stem.endswith("any"))
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-5)
    embeddings = embed_items(load_model(model.run), model.run).numpy()
    assert embeddings == pytest.approx(model.item_vectors().to_numpy(), abs=1e-5)


@pytest.mark.parametrize("preset", ["default", "best"])
def test_stored_run_gives_its_stored_metrics(stored, preset, capsys):
    call_script(evaluation, stored / preset)
    stored_metrics = load_metrics(stored / preset)
    keys = [key for key in ("val", "val-any", "test", "test-any") if key in stored_metrics]
    for line, key in zip(capsys.readouterr().out.splitlines(), keys, strict=True):
        assert f" {stored_metrics[key]['users']} users" in line
        for name in evaluation.get_metric_names(stored_metrics[key]):
            assert f"{name} {stored_metrics[key][name]:.4f} " in line


def test_stored_unfinished_run_continues_from_its_checkpoint(stored):
    resumed = train(stored, stored / "unfinished", resume=True)
    first, second = load_metrics(resumed)["epochs"]
    expected_config = load_json(stored / "best" / "config.json")
    assert first["loss"] == load_metrics(stored / "best")["epochs"][0]["loss"]
    assert second["loss"] < first["loss"]
    assert Recommender.load(resumed).run.config.muon == expected_config.get("muon", False)


@pytest.mark.parametrize("stored", ARCHIVES[:1], indirect=True)
def test_unfinished_format_1_run_on_all_events_fits_no_blend(stored):
    path = stored / "unfinished" / "config.json"
    save_json(path, load_json(path) | {"train_on_all": True})
    (path.parent / "checkpoint.pt").unlink()
    assert not load_metrics(train(stored, path.parent, resume=True))["blend"]


def test_stored_dataset_trains(stored):
    model = Recommender.load(train(stored, **SMALL_CONFIG))
    assert model.item_ids.equals(Recommender.load(stored / "best").item_ids)
