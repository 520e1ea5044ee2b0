import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import call_script, get_error_message, load_metrics, run_python

from companions import gcn, metapath2vec
from companions.datasets import load_karate_club, read_planetoid
from companions.node_embeddings import find_nearest_nodes, save_embeddings
from pinsage.system.dgl_import import dgl
from pinsage.system.locks import lock_directory

SMALL_SKIP_GRAM = ("--walk-length", 12, "--hidden-dims", 16)


def write_bibliography(directory, **tables):
    for name, rows in tables.items():
        lines = ["\t".join(map(str, row)) + "\n" for row in rows]
        (directory / f"{name}.txt").write_text("".join(lines))
    return directory


@pytest.fixture(scope="module")
def bibliography(tmp_path_factory):
    """Generated: even authors publish at venues 0 and 1, and odd authors at venues 2 and 3."""
    rng = np.random.default_rng(0)
    papers = range(300)
    return write_bibliography(
        tmp_path_factory.mktemp("bibliography"),
        id_author=[(author, f"aAuthor{author}") for author in range(60)],
        id_conf=[(venue, f"vVenue{venue}") for venue in range(4)],
        paper_author=[
            (paper, 2 * index + paper % 2)
            for paper in papers
            for index in rng.choice(30, 2, replace=False)
        ],
        paper_conf=[(paper, 2 * (paper % 2) + rng.integers(2)) for paper in papers],
        author_label=[(author, author % 2, "name") for author in range(60)],
    )


@pytest.mark.parametrize("flags", [[], ["--plus-plus"], ["--metapath", "author-paper-author"]])
def test_metapath2vec_recovers_author_clusters(bibliography, tmp_path, flags, capsys):
    call_script(metapath2vec, bibliography, "--run-dir", tmp_path, *SMALL_SKIP_GRAM, *flags)
    assert min(load_metrics(tmp_path)[name] for name in ("micro_f1", "macro_f1", "nmi")) > 0.95
    header, *rows = (tmp_path / "author.vec").read_text().splitlines()
    assert header == "60 16"
    assert [int(row.split()[0]) for row in rows] == list(range(60))
    assert {len(row.split()) for row in rows} == {17}

    capsys.readouterr()
    call_script(metapath2vec, tmp_path, "--nearest", "author7")
    authors = [int(line.split()[1]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert authors[0] == 7
    assert [author % 2 for author in authors] == [1] * 11


@pytest.mark.parametrize(
    ("metapath", "cause"),
    [("ACA", "no edges from author to conf"), ("APC", "symmetric"), ("AXA", "no node type 'x'")],
)
def test_invalid_metapath_is_rejected(bibliography, tmp_path, metapath, cause):
    flags = ["--metapath", metapath, "--run-dir", tmp_path / "run"]
    assert cause in get_error_message(metapath2vec, bibliography, *flags)
    assert not (tmp_path / "run").exists()


def test_walks_are_padded_after_dead_end():
    edges = {("a", "x", "b"): ([0, 2], [0, 2]), ("b", "y", "a"): ([0], [0])}
    g = dgl.heterograph(edges, {"a": 3, "b": 4})
    walks = metapath2vec.sample_walks(g, metapath2vec.parse_metapath("ABA", g), 1, 4, seed=0)
    assert walks.tolist() == [[0, 3, 0, 3, 0], [2, 5, -1, -1, -1]]


def test_unvisited_nodes_get_no_row(tmp_path):
    write_bibliography(
        tmp_path,
        id_author=[(author, f"a{author}") for author in range(3)],
        id_conf=[(venue, f"v{venue}") for venue in range(4)],
        paper_author=[(0, 0), (2, 2)],
        paper_conf=[(0, 0)],
    )
    call_script(metapath2vec, tmp_path, "--run-dir", tmp_path / "run", *SMALL_SKIP_GRAM)
    path = tmp_path / "run" / "author.vec"
    authors = pd.read_csv(path, sep=" ", skiprows=1, header=None, index_col=0)
    assert list(authors.index) == [0, 2]
    assert np.isfinite(authors.to_numpy()).all()


def test_plus_plus_samples_visited_negatives_from_each_type():
    visit_counts = torch.tensor([5, 0, 1, 9])
    node_groups = torch.tensor([0, 0, 1, 1])
    first, second = metapath2vec.SkipGram(visit_counts, node_groups, 4, 2).sample_negatives()
    assert set(first.tolist()) == {0}
    assert set(second.tolist()) in ({3}, {2, 3})


def test_item_embeddings_of_dataset_predict_held_out_items(dataset_dir, dataset, tmp_path):
    call_script(metapath2vec, dataset_dir, "--run-dir", tmp_path, *SMALL_SKIP_GRAM)
    embeddings = np.load(tmp_path / "item_embeddings.npy")
    histories = dataset.log.histories
    hits = []
    for start, end in zip(histories.starts, histories.ends, strict=True):
        *seen_items, target = histories.items[start:end]
        if seen_items:
            scores = embeddings @ embeddings[seen_items[-1]]
            scores[seen_items] = -np.inf
            hits.append(target in np.argsort(-scores)[:10])
    chance_level = 10 / len(embeddings)
    assert np.mean(hits) > 4 * chance_level


@pytest.mark.parametrize("model_name", ["gcn", "sage"])
def test_graph_conv_matches_dense_formula(model_name):
    graph = load_karate_club()
    conv = gcn.GraphConv(5, 3, model_name)
    h = torch.randn(34, 5)
    adjacency = torch.zeros(34, 34).index_put(graph.g.edges(), torch.tensor(1.0))
    if model_name == "gcn":
        adjacency += torch.eye(34)
        degrees = adjacency.sum(1, keepdim=True)
        expected = adjacency / (degrees * degrees.T).sqrt() @ h @ conv.weight
    else:
        neighbor_mean = adjacency / adjacency.sum(1, keepdim=True) @ h
        expected = neighbor_mean @ conv.weight[:, :3] + h @ conv.weight[:, 3:]
    torch.testing.assert_close(conv(h, gcn.build_weighted_edges(graph, model_name)), expected)


def test_gcn_script_classifies_karate_club(tmp_path):
    run_python("companions/gcn.py", "--run-dir", tmp_path)
    assert load_metrics(tmp_path)["test_accuracy"] > 0.9
    assert (tmp_path / "karate.png").stat().st_size > 10_000


def test_id_shared_by_two_types_needs_its_type(tmp_path):
    ids = ["7", "a b", "a_b", "7"]
    types = ["user", "user", "user", "item"]
    nodes = pd.DataFrame({"id": ids, "name": ids, "type": types, "visits": [9, 1, 1, 1]})
    save_embeddings(tmp_path, nodes, np.eye(4))
    rows = (tmp_path / "user.vec").read_text().splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["7", "a%20b", "a_b"]
    assert "user:7 or item:7" in get_error_message(metapath2vec, tmp_path, "--nearest", "7")
    assert find_nearest_nodes(nodes, np.eye(4), "item:7")["type"].tolist() == ["item"]


def write_planetoid_ring(directory, name, num_nodes):
    features = scipy.sparse.csr_matrix(np.eye(num_nodes))
    labels = np.eye(num_nodes)
    parts = {
        "y": labels[:1],
        "allx": features[:-1],
        "ally": labels[:-1],
        "tx": features[-1:],
        "ty": labels[-1:],
        "graph": {node: [(node + 1) % num_nodes] for node in range(num_nodes)},
    }
    for suffix, value in parts.items():
        (directory / f"ind.{name}.{suffix}").write_bytes(pickle.dumps(value))
    (directory / f"ind.{name}.test.index").write_text(f"{num_nodes - 1}\n")


def test_one_of_several_planetoid_datasets_must_be_named(tmp_path):
    write_planetoid_ring(tmp_path, "big", 5)
    write_planetoid_ring(tmp_path, "small", 4)
    assert "several datasets ('ind.big', 'ind.small')" in get_error_message(gcn, tmp_path)
    assert read_planetoid(tmp_path / "ind.small").g.num_nodes() == 4


def test_locked_run_directory_is_rejected(bibliography, tmp_path):
    with lock_directory(tmp_path):
        assert "in use" in get_error_message(gcn, "--run-dir", tmp_path)
        assert "in use" in get_error_message(metapath2vec, bibliography, "--run-dir", tmp_path)


@pytest.mark.parametrize(
    ("script", "file_name"),
    [(gcn, "config.json"), (gcn, "weights.pt"), (metapath2vec, "author.vec")],
)
def test_users_file_in_run_directory_is_not_overwritten(bibliography, tmp_path, script, file_name):
    (tmp_path / file_name).write_text("mine")
    arguments = [bibliography] if script is metapath2vec else []
    assert file_name in get_error_message(script, *arguments, "--run-dir", tmp_path)
    assert (tmp_path / file_name).read_text() == "mine"
