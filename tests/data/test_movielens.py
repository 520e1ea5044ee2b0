"""process_movielens1m.py, on generated files in each MovieLens layout."""

import functools
import hashlib
import http.server
import os
import pickle
import shutil
import threading
import zipfile

import pytest
from helpers import (
    call_script,
    get_dataset_contents,
    get_error_message,
    get_item_sequences,
    read_dataset_bytes,
    run_python,
)

import process_movielens1m
import train
from pinsage.data import movielens as movielens_module
from pinsage.data.dataset import load_dataset
from pinsage.system.dgl_import import dgl
from pinsage.system.safe_pickle import load_pickle


@pytest.fixture
def directory(movielens, tmp_path):
    """A copy of the generated set that a test may modify."""
    return shutil.copytree(movielens, tmp_path / "files")


def build_dataset(directory, *flags):
    call_script(process_movielens1m, directory, directory / "out", *flags)
    return load_dataset(directory / "out")


def modify_file(path, transform):
    path.write_bytes(transform(path.read_bytes()))


def test_graph_has_feature_names_of_example(dataset_dir):
    (g,), _ = dgl.load_graphs(str(dataset_dir / "train_g.bin"))
    assert {"gender", "age", "occupation", "zip"} <= set(g.nodes["user"].data)
    assert {"year", "genre"} <= set(g.nodes["movie"].data)
    assert {"rating", "timestamp"} <= set(g.edges["watched"].data)
    assert {"rating", "timestamp"} <= set(g.edges["watched-by"].data)


def test_data_file_has_keys_of_example(dataset_dir, dataset):
    data = load_pickle(dataset_dir / "data.pkl")
    expected = {
        "item-images": None,
        "user-type": "user",
        "item-type": "movie",
        "user-to-item-type": "watched",
        "item-to-user-type": "watched-by",
        "timestamp-edge-column": "timestamp",
    }
    assert {key: data[key] for key in expected} == expected
    assert list(data["item-texts"]) == ["title"]
    assert data["val-matrix"].format == "coo"
    assert data["test-matrix"].shape == (len(dataset.users.ids), 200)


def test_unrated_nodes_are_dropped_and_features_stay_aligned(directory):
    (directory / "ratings.dat").write_text("9::77::5::100\n3::27::1::100\n9::27::4::200\n")
    dataset = build_dataset(directory)
    assert get_item_sequences(dataset) == {"3": ["27"], "9": ["77", "27"]}
    assert dataset.items.titles == ["Saga1 Épisode 2 (1971)", "Saga3 Épisode 2 (1971)"]
    assert dataset.items.columns[1].vocabulary == ["Comedy", "Horror"]
    assert dataset.items.values["genre"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data.decode("latin-1").encode(),
        lambda data: data.decode("latin-1").encode("utf-8-sig"),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
    ],
    ids=["utf-8", "byte-order mark", "crlf", "blank lines", "no final newline"],
)
def test_resaved_files_give_same_dataset(directory, dataset, transform):
    for path in directory.glob("*.dat"):
        modify_file(path, transform)
    assert get_dataset_contents(build_dataset(directory)) == get_dataset_contents(dataset)


def test_encoding_flag_overrides_known_encoding(directory, dataset):
    modify_file(directory / "movies.dat", lambda data: data.decode("latin-1").encode("mac-roman"))
    assert build_dataset(directory, "--encoding", "mac-roman").items.titles == dataset.items.titles


@pytest.mark.parametrize(
    ("file_name", "transform", "cause"),
    [
        (
            "ratings.dat",
            lambda data: b"1::1::5::9\n1::2\n" + data,
            "ratings.dat, row 2: has 2 fields",
        ),
        ("ratings.dat", lambda data: b"\n1::1::five::9\n" + data, "row 2, column 'rating': 'five'"),
        ("ratings.dat", lambda data: data[:-4], "truncated"),
        ("ratings.dat", lambda data: b"", "ratings.dat: is empty"),
        ("movies.dat", lambda data: data[: data.index(b"\n150::")], "movies.dat; that file may be"),
        ("users.dat", lambda data: data + b"1::F::1::1::1\n", "'1' is listed twice"),
    ],
)
def test_invalid_input_is_named_and_earlier_output_is_kept(directory, file_name, transform, cause):
    expected = get_dataset_contents(build_dataset(directory))
    modify_file(directory / file_name, transform)
    assert cause in get_error_message(process_movielens1m, directory, directory / "out")
    assert get_dataset_contents(load_dataset(directory / "out")) == expected


def test_missing_files_are_named(directory, tmp_path):
    output_directory = tmp_path / "out"
    (directory / "movies.dat").unlink()
    message = get_error_message(process_movielens1m, directory, output_directory)
    assert "movies.dat: No such file" in message
    message = get_error_message(process_movielens1m, tmp_path, output_directory)
    assert "no ratings.dat, ratings.csv or u.data" in message
    assert not output_directory.exists()


def test_ambiguous_test_date_error_names_no_absent_flag(movielens, tmp_path):
    message = get_error_message(
        process_movielens1m, movielens, tmp_path, "--test-from", "01/02/2001"
    )
    assert message.endswith("can be read in two ways; write it as YYYY-MM-DD")


def test_csv_layout_accepts_irregular_titles(tmp_path):
    ratings = "userId,movieId,rating,timestamp\n1,5,3.5,9\n1,6,4,8\n1,7,4,10\n"
    movies = (
        'movieId,title,genres\n5,"Matrix, The (1999)",A|B\n6,No Year,(no genres listed)\n7,,B\n'
    )
    (tmp_path / "ratings.csv").write_text(ratings)
    (tmp_path / "movies.csv").write_text(movies)
    items = build_dataset(tmp_path).items
    assert list(items.values["title"]) == ["Matrix, The", "No Year", ""]
    assert items.values["year"].tolist() == [0, -1, -1]
    assert items.values["genre"].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_100k_and_10m_layouts_give_same_dataset(tmp_path):
    texts = {
        "100k/u.data": "1\t6\t4\t20\n1\t5\t3\t10\n",
        "100k/u.item": f"5|Été (1990)|01-Jan-1990||url|0|1{'|0' * 16}|1\n6|Other||||1{'|0' * 18}\n",
        "100k/u.user": "1|24|M|writer|85711\n",
        "10m/ratings.dat": "1::6::4::20\n1::5::3::10\n",
        "10m/movies.dat": "5::Été (1990)::Action|Western\n6::Other::(no genres listed)\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "latin-1" if name.startswith("100k") else "utf-8")
    dataset = build_dataset(tmp_path / "100k")
    assert get_dataset_contents(dataset) == get_dataset_contents(build_dataset(tmp_path / "10m"))
    assert get_item_sequences(dataset) == {"1": ["5", "6"]}
    assert dataset.items.columns[1].vocabulary == ["Action", "Western"]
    assert dataset.items.titles[0] == "Été (1990)"
    vocabularies = [column.vocabulary for column in dataset.users.columns]
    assert vocabularies == [["M"], ["24"], ["writer"], ["85711"]]


def test_order_of_equal_times_matters_only_with_keep_row_order(directory):
    rows = [f"1::{movie}::3::100\n" for movie in range(1, 9)]
    for name, lines in {"ascending": rows, "descending": rows[::-1]}.items():
        (directory / "ratings.dat").write_text("".join(lines))
        call_script(process_movielens1m, directory, directory / name)
    assert read_dataset_bytes(directory / "ascending") == read_dataset_bytes(
        directory / "descending"
    )
    # The hash order is part of the format: another order would change every reported metric.
    assert get_item_sequences(load_dataset(directory / "ascending")) == {"1": list("16345728")}
    assert get_item_sequences(build_dataset(directory, "--keep-row-order")) == {
        "1": list("87654321")
    }


@pytest.mark.parametrize("text", ["userId,movieId\n1,2\n", "1::2::5::20\n", "1\t2\t5\t20\n"])
def test_test_file_may_have_any_layout(directory, text):
    (directory / "ratings.dat").write_text("1::1::5::10\n1::2::5::20\n1::3::5::30\n")
    (directory / "test").write_text(text)
    dataset = build_dataset(directory, "--test", directory / "test")
    assert get_item_sequences(dataset) == {"1": ["1", "3", "2"]}


def test_hash_seed_does_not_change_output(movielens, tmp_path):
    script = (
        "import sys, process_movielens1m, train; process_movielens1m.main(sys.argv[1:]); "
        "train.main([sys.argv[2], '--num-epochs', '1', '--batches-per-epoch', '3'])"
    )
    for seed in "12":
        run_python(
            "-c", script, movielens, tmp_path / seed, env=os.environ | {"PYTHONHASHSEED": seed}
        )
    for name in ("data.pkl", "runs/001/item_embeddings.npy"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


class DirectoryCreator:
    """Creates the directory `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def copy_dataset(source_directory, output_directory, overrides):
    shutil.copy(source_directory / "train_g.bin", output_directory)
    data = load_pickle(source_directory / "data.pkl") | overrides
    (output_directory / "data.pkl").write_bytes(pickle.dumps(data, protocol=4))


def test_loading_dataset_does_not_run_code(dataset_dir, tmp_path):
    copy_dataset(dataset_dir, tmp_path, {"x": DirectoryCreator(tmp_path / "created")})
    assert "only arrays" in get_error_message(train, tmp_path)
    assert not (tmp_path / "created").exists()


def test_dataset_of_newer_format_is_rejected(dataset_dir, tmp_path):
    copy_dataset(dataset_dir, tmp_path, {"format-version": 99})
    assert "format 99" in get_error_message(train, tmp_path)


@pytest.mark.parametrize("file_name", ["data.pkl", "train_g.bin"])
def test_truncated_dataset_file_is_named(directory, file_name):
    build_dataset(directory)
    modify_file(directory / "out" / file_name, lambda data: data[: len(data) // 2])
    assert f"{file_name}: cannot be read" in get_error_message(train, directory / "out")


@pytest.fixture
def archive_server(movielens, tmp_path, monkeypatch):
    """Serve the generated set as `ml-1m.zip` on a local port, in place of GroupLens's server."""
    with zipfile.ZipFile(tmp_path / "ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/README", "license")
        for path in movielens.glob("*.dat"):
            archive.write(path, f"ml-1m/{path.name}")
            md5 = hashlib.md5(path.read_bytes()).hexdigest()
            monkeypatch.setitem(movielens_module.MD5, path.name, md5)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/ml-1m.zip"
        monkeypatch.setattr(movielens_module, "URL", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def test_download_fetches_files_and_names_license(archive_server, dataset, tmp_path, capsys):
    call_script(process_movielens1m, tmp_path / "ml", tmp_path / "out", "--download")
    assert "license" in capsys.readouterr().out
    assert get_dataset_contents(load_dataset(tmp_path / "out")) == get_dataset_contents(dataset)


def test_download_with_wrong_md5_writes_nothing(archive_server, tmp_path, monkeypatch):
    monkeypatch.setitem(movielens_module.MD5, "users.dat", "0" * 32)
    message = get_error_message(process_movielens1m, tmp_path / "ml", tmp_path, "--download")
    assert "users.dat does not have the expected md5" in message
    assert not (tmp_path / "ml").exists()


def test_failed_download_names_url_and_directory(archive_server, tmp_path):
    (tmp_path / "ml-1m.zip").unlink()
    message = get_error_message(process_movielens1m, tmp_path / "ml", tmp_path, "--download")
    assert f"fetch {movielens_module.URL} by hand" in message
    assert str(tmp_path / "ml") in message
