import json
import shutil
import statistics

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CONFIG, call_script, generate_shop_log, get_error_message, load_metrics

import report
from pinsage.ranking import plots
from pinsage.ranking.comparison import (
    build_comparison_table,
    format_comparison,
    group_runs,
    load_run_summary,
)
from recommender import Recommender
from train import train

TINY_CONFIG = SMALL_CONFIG | {"batches_per_epoch": 3, "blend": False}


@pytest.fixture(scope="module")
def runs(dataset_dir, baskets, tmp_path_factory):
    """Run directories by name. "seed1" and "seed2" differ only in their seed."""
    directory = tmp_path_factory.mktemp("runs")
    arguments_by_name = {
        "seed1": (dataset_dir, {"seed": 1}),
        "seed2": (dataset_dir, {"seed": 2}),
        "narrow": (dataset_dir, {"seed": 1, "hidden_dims": 8}),
        "untested": (dataset_dir, {"seed": 3, "skip_test": True, "k": (5, 10)}),
        "all": (dataset_dir, {"seed": 1, "train_on_all": True}),
        "baskets": (baskets, {"seed": 3}),
    }
    return {
        name: train(dataset_directory, directory / name, **TINY_CONFIG | flags)
        for name, (dataset_directory, flags) in arguments_by_name.items()
    }


def load_groups(*directories):
    return group_runs([load_run_summary(directory) for directory in directories])


def test_table_has_differing_settings_and_statistics_over_seeds(runs, tmp_path, capsys):
    directories = [runs["seed1"], runs["narrow"], runs["seed2"]]
    call_script(report, *directories, "--output", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    ndcgs = [load_metrics(runs[name])["test"]["ndcg@10"] for name in ("seed1", "seed2")]
    mean = statistics.mean(ndcgs)
    std = statistics.stdev(ndcgs)
    assert list(table.columns[:5]) == ["runs", "run_count", "seeds", "hidden_dims", "epochs"]
    assert table["hidden_dims"].tolist() == [32, 8]
    assert table["run_count"].tolist() == [2, 1]
    assert table["test ndcg@10"][0] == pytest.approx(mean)
    assert table["test ndcg@10 std"].tolist() == pytest.approx([std, np.nan], nan_ok=True)
    assert f"{mean:.4f} ± {std:.4f}" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "table_curves.png").std() > 0.02


def test_curves_overlay_validation_ndcg_of_each_run(runs):
    directories = [runs["seed1"], runs["seed2"], runs["narrow"]]
    _, axes = plots.plot_learning_curves(load_groups(*directories)).axes
    expected_curves = [
        [epoch["val"]["ndcg@10"] for epoch in load_metrics(directory)["epochs"]]
        for directory in directories
    ]
    assert [list(line.get_ydata()) for line in axes.lines] == expected_curves
    assert [line.get_color() for line in axes.lines] == ["C0", "C0", "C1"]
    labels = [text.get_text() for text in axes.get_legend().texts]
    assert labels == ["hidden_dims 32", "hidden_dims 8"]


def test_different_datasets_are_neither_averaged_nor_overlaid(runs):
    groups = load_groups(runs["seed1"], runs["baskets"], runs["seed2"])
    assert [(group.dataset, len(group.runs)) for group in groups] == [("A", 2), ("B", 1)]
    assert "different datasets" in format_comparison(groups)
    assert len(plots.plot_learning_curves(groups).axes) == 4


def test_run_without_test_has_no_metrics_and_keeps_its_dataset(runs, tmp_path, capsys):
    call_script(report, runs["all"], runs["seed1"], "--output", tmp_path / "table.parquet")
    table = pd.read_parquet(tmp_path / "table.parquet")
    assert table["test hit@10"].isna().tolist() == [True, False]
    assert "dataset" not in table
    assert f"--train-on-all): {runs['all']}\n" in capsys.readouterr().out


def test_skipped_test_and_other_cutoffs_leave_cells_empty(runs):
    groups = load_groups(runs["seed1"], runs["untested"])
    assert groups[1].settings == {"k": "5,10", "skip_test": True}
    table = build_comparison_table(groups)
    assert table["val ndcg@10"].notna().all()
    assert table["val ndcg@5"].isna().tolist() == [True, False]
    assert table["test ndcg@10"].isna().tolist() == [False, True]
    titles = [axes.get_title() for axes in plots.plot_learning_curves(groups).axes[1::2]]
    assert titles == ["Validation ndcg@10, network alone", "Validation ndcg@5, network alone"]


def test_seed_without_test_is_not_averaged_with_tested_seeds(runs, tmp_path):
    directory = shutil.copytree(runs["seed2"], tmp_path / "untested")
    content = {key: value for key, value in load_metrics(directory).items() if "test" not in key}
    (directory / "metrics.json").write_text(json.dumps(content))
    assert len(load_groups(runs["seed1"], directory)) == 2


def test_repeated_seed_is_not_counted_as_a_sample(runs, tmp_path):
    copy = shutil.copytree(runs["seed1"], tmp_path / "copy")
    summaries = report.load_finished_runs([runs["seed1"], copy, runs["seed1"], runs["seed2"]])
    assert [len(group.runs) for group in group_runs(summaries)] == [2, 1]


def test_unfinished_run_is_skipped_with_a_message(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(runs["seed1"] / "config.json", tmp_path)
    call_script(report, runs["all"], tmp_path)
    assert f"skipping {tmp_path}, which did not finish" in capsys.readouterr().out
    assert (tmp_path / "comparison_curves.png").exists()
    assert "did not finish" in get_error_message(report, tmp_path)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--output", "items.parquet", "would overwrite a file of that run"),
        ("--output", "table.xlsx", ".csv"),
        ("--plot", "curves.txt", "--plot must end in"),
        ("--item", "77", "--item requires a single run, got 2"),
    ],
)
def test_invalid_flag_writes_nothing(runs, monkeypatch, flag, value, cause):
    monkeypatch.chdir(runs["seed1"])
    contents = {path: path.read_bytes() for path in runs["seed1"].iterdir()}
    assert cause in get_error_message(report, runs["seed1"], runs["seed2"], flag, value)
    assert {path: path.read_bytes() for path in runs["seed1"].iterdir()} == contents


def test_single_run_gets_three_figures(run_dir, tmp_path):
    directory = shutil.copytree(run_dir, tmp_path / "run")
    call_script(report, directory, "--item", 77)
    for name in ("learning_curves", "item_map", "neighborhood"):
        assert matplotlib.image.imread(directory / f"{name}.png").std() > 0.02


def test_map_labels_come_from_item_tags(recommender):
    name, labels = plots.get_item_labels(recommender.run, None, np.array([0, 30, 76]))
    assert name == "genre"
    assert list(labels) == ["Action", "Comedy", "Horror"]


def test_unknown_category_is_rejected(run_dir):
    message = get_error_message(report, run_dir, "--category", "size")
    assert "no category 'size'; it has 'year', 'genre'" in message


def test_map_without_category_names_clusters_after_popular_items(shop_run):
    recommender = Recommender.load(shop_run)
    embeddings = recommender.network.item_embeddings.numpy()
    item_names = report.get_item_names(recommender.items)
    (axes,) = plots.plot_item_map(recommender.run, embeddings, item_names, None).axes
    assert axes.texts[0].get_text() in set(generate_shop_log()["title"].value_counts().index[:10])
    categories = {text.get_text().split()[0] for text in axes.get_legend().texts}
    assert len(categories) == 6  # all that the log was generated with
