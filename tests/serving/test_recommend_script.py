"""The command line: flags, result files, and the files that it must not damage."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
from helpers import call_script, get_error_message
from pandas.testing import assert_frame_equal

import recommend
import recommender as recommender_module
from recommender import Recommender


def read_result(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, dtype={"user_id": str, "item_id": str, "score": "float32"})


@pytest.mark.parametrize("name", ["lists.csv", "lists.parquet"])
def test_all_users_of_a_moved_run_are_written_in_parts(
    recommender, run_dir, tmp_path, name, monkeypatch
):
    monkeypatch.setattr(recommend, "USERS_PER_PART", 100)
    moved_run = shutil.copytree(run_dir, tmp_path / "moved")
    call_script(recommend, moved_run, "--all-users", "-k", 3, "--output", tmp_path / name)
    lists = read_result(tmp_path / name)
    assert list(lists) == ["user_id", "rank", "item_id", "score"]
    assert len(lists) == 3 * len(recommender.user_ids)
    expected = recommender.recommend(150, k=3)["item_id"]
    assert list(lists.query("user_id == '150'")["item_id"]) == list(expected)


def test_flags_give_the_results_of_the_python_calls(recommender, run_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recommend, "USERS_PER_PART", 100)
    pairs = pd.DataFrame({"user_id": [1, 150, 150], "item_id": [5, 6, 77]})
    pairs.to_csv("pairs.csv", index=False)
    rules = {"max_per_category": ("genre", 2), "popularity_penalty": 0.3}
    expected_results = {
        "--score-pairs pairs.csv": recommender.score_pairs(pairs),
        "--user 1 --history 77 78": recommender.recommend(1, [77, 78]),
        "--all-users --only pairs.csv": recommender.recommend_all(only=pairs),
        "--all-users --max-per-category genre 2 --popularity-penalty 0.3": (
            recommender.recommend_all(**rules)
        ),
        "--all-items --related-by cosine --titles --device cpu": (
            recommender.titled(recommender.similar_all(method="cosine"))
        ),
    }
    for flags, expected in expected_results.items():
        call_script(recommend, run_dir, *flags.split(), "--output", "result.parquet")
        assert_frame_equal(pd.read_parquet("result.parquet"), expected, atol=1e-4)


def test_every_anonymous_user_gets_a_list(recommender, run_dir, tmp_path, capsys):
    carts = tmp_path / "carts.csv"
    carts.write_text("user_id,item_id\nb,77.0\na,deleted\nb,deleted\nb,3\nc,\n")
    call_script(
        recommend, run_dir, "--histories", carts, "-k", 3, "--output", tmp_path / "lists.parquet"
    )
    lists = pd.read_parquet(tmp_path / "lists.parquet")
    assert "2 rows with an unknown item" in capsys.readouterr().out
    assert list(lists) == ["user_id", "rank", "item_id", "score"]
    assert "".join(lists["user_id"]) == "bbbaaaccc"
    assert list(lists["item_id"][:3]) == list(
        recommender.recommend(history=[77, 3], k=3)["item_id"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--user", "1500"], "no user has the id '1500'; the nearest are '150'"),
        (["--item", "Saga3"], "matches 25 items: 'Saga3 Épisode 1 (1970) [id 76]'"),
        (["--item", "Sgaa3 Épisode 2 (1971)"], "the nearest are 'Saga3 Épisode 2 (1971)'"),
        (["--history", 1, 1971], "no item has the id '1971'"),
        (["--user", 1, "-k", 0], "at least 1"),
        (["--user", 1, "--output", "list.xlsx"], "must end in .csv"),
        (["--item", 1, "--explain"], "--explain requires --user or"),
        (["--item", 1, "--user", 1], "--user and --item cannot be combined"),
        (["--user", 1, "--max-per-category", "genre", "two"], "N must be an integer"),
        (["--user", 1, "--device", "gpu"], "--device must be"),
        (["-k", 3], "expected a query"),
        (["--user", 1, "--approximate"], "approximate.py"),
    ],
)
def test_invalid_flags_give_one_error_line(run_dir, flags, message):
    assert message in get_error_message(recommend, run_dir, *flags)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "output",
    [
        "run/items.parquet",
        "other/users.parquet",
        "link/Users.parquet",
        "saved/items.parquet",
        "other/../stock.csv",
        "dataset/data.pkl",
    ],
)
def test_output_overwrites_no_run_dataset_or_input(shop_run, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "other"):
        shutil.copytree(shop_run, name)
    (tmp_path / "link").symlink_to("other")
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset" / "data.pkl").write_bytes(b"dataset")
    (tmp_path / "stock.csv").write_text("item_id\n1\n")
    expected = read_all_files(tmp_path)
    flags = ["--all-users", "--only", "stock.csv", "--save", "saved", "--output", output]
    assert "--output" in get_error_message(recommend, "run", *flags)
    assert read_all_files(tmp_path) == expected


def test_written_ids_that_look_like_formulas_are_read_back(recommender, tmp_path):
    items = recommender.items.assign(item_id="-N" + recommender.item_ids)
    replace(recommender, stored_items=items).save(tmp_path / "run")
    call_script(
        recommend, tmp_path / "run", "--history=-N77", "-k", 3, "--output", tmp_path / "list.csv"
    )
    written_ids = pd.read_csv(tmp_path / "list.csv")["item_id"]
    assert written_ids.str.startswith("'-N").all()
    flags = ["--only", tmp_path / "list.csv", "--output", tmp_path / "related.parquet"]
    call_script(recommend, tmp_path / "run", "--item=-N1", *flags)
    assert set(pd.read_parquet(tmp_path / "related.parquet")["item_id"]) == set(written_ids.str[1:])


def test_default_output_is_saved_inside_the_new_run(shop_run, tmp_path):
    call_script(recommend, shop_run, "--all-users", "--save", tmp_path / "saved")
    expected = Recommender.load(tmp_path / "saved").recommend_all()
    assert_frame_equal(read_result(tmp_path / "saved" / "recommendations.csv"), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--new-events ambiguous.csv", "--date-order"),
        ("--user nobody", "no user has"),
        ("--all-users --only empty.csv", "none of the run's items"),
        ("--all-users --output empty.csv/lists.csv", "empty.csv"),
    ],
)
def test_failed_command_leaves_no_saved_run(shop_run, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ambiguous.csv").write_text("user_id,item_id,time\n1,2,03/04/2021\n")
    (tmp_path / "empty.csv").write_text("item_id\n")
    assert message in get_error_message(recommend, shop_run, "--save", "runs/new", *flags.split())
    assert {path.name for path in tmp_path.iterdir()} == {"ambiguous.csv", "empty.csv"}


def test_failed_save_leaves_the_previous_output(shop_run, tmp_path, monkeypatch):
    save_run = recommender_module.save_run

    def save_until_disk_is_full(*arguments):
        save_run(*arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(recommender_module, "save_run", save_until_disk_is_full)
    output = tmp_path / "lists.csv"
    output.write_text("previous")
    arguments = [shop_run, "--all-users", "--output", output, "--save"]
    assert "never overwritten" in get_error_message(recommend, *arguments, shop_run)
    assert "No space left" in get_error_message(recommend, *arguments, tmp_path / "run")
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "previous"
