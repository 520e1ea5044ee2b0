"""The scoring path, for every kind of table and component, against dense NumPy."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from helpers import get_item_lists
from sklearn.metrics.pairwise import cosine_similarity

from pinsage.data.histories import Histories
from pinsage.data.popularity import DecayedPopularity
from pinsage.data.protocol import SplitConfig
from pinsage.ranking import retrieval, tables
from pinsage.ranking.ann_index import AnnIndex
from pinsage.ranking.blend import Blend
from pinsage.ranking.components import Component
from pinsage.ranking.counts import Counts
from pinsage.ranking.explanations import HAD, POPULAR, explain_recommendations
from pinsage.ranking.retrieval import (
    ItemFilter,
    iterate_scores,
    score_pairs,
    select_top_items,
    select_top_k,
)
from pinsage.ranking.scorers import EmbeddingScorer, LatestItemScorer
from pinsage.ranking.tables import LowRank, get_entries
from pinsage.ranking.terms import precompute_terms
from pinsage.system.background import run_in_threads
from pinsage.training.query import QueryEncoder

NUM_ITEMS = 700
NUM_HISTORIES = 40
COMPONENTS = {
    "short rows": Component("short", 0.7, 5, "sqrt"),
    "whole history": Component("long", transform="log1p", length_exponent=0.5, distinct=True),
    "negative entries": Component("signed", 0.9, length_exponent=0),
    "signs": Component("signed", transform="sign"),
    "diagonal": Component("itself", 0.8, transform="log1p", length_exponent=0, event_types=(1,)),
    "empty": Component("empty", transform="sqrt"),
    "scaled": Component("short", popularity_exponent=0.5),
    "dense": Component("dense", transform="sqrt", popularity_exponent=-0.3),
    "low rank": Component("low rank"),
    "low rank, decayed": Component("low rank", 0.5),
}
TRANSFORMS = {None: np.positive, "sqrt": np.sqrt, "log1p": np.log1p, "sign": np.sign}


def generate_table(rng, max_row_length):
    """Return a table whose row lengths have a long tail, with some empty rows."""
    densities = max_row_length / NUM_ITEMS * rng.random((NUM_ITEMS, 1)) ** 5
    mask = rng.random((NUM_ITEMS, NUM_ITEMS)) < densities
    return sp.csr_matrix(rng.random(mask.shape, np.float32) * mask)


@pytest.fixture(scope="module")
def histories():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, NUM_HISTORIES)
    users = np.arange(NUM_HISTORIES).repeat(lengths)
    # The last items' rows lie at the end of the CSR arrays. Their high frequency gives repeats.
    items = NUM_ITEMS - 1 - (NUM_ITEMS * rng.random(len(users)) ** 3).astype(int)
    times = rng.random(len(users))
    types = rng.integers(2, size=len(users))
    return Histories.from_events(NUM_HISTORIES, users, items, times, times, types=types)


@pytest.fixture(scope="module")
def blend(histories):
    rng = np.random.default_rng(1)
    signed = generate_table(rng, 200)
    signed.data -= 0.5
    all_tables = {
        "short": generate_table(rng, 20),
        "long": generate_table(rng, 400),
        "signed": signed,
        "itself": sp.identity(NUM_ITEMS, np.float32, "csr"),
        "empty": sp.csr_matrix((NUM_ITEMS, NUM_ITEMS), dtype=np.float32),
        "dense": rng.random((NUM_ITEMS, NUM_ITEMS), np.float32),
        "low rank": LowRank(*rng.standard_normal((2, NUM_ITEMS, 4), np.float32)),
    }
    trend = DecayedPopularity.from_histories(histories, NUM_ITEMS)
    counts = Counts(all_tables, trend, SplitConfig(), rng.integers(1, 9, NUM_ITEMS))
    embeddings = torch.from_numpy(rng.standard_normal((NUM_ITEMS, 8), np.float32))
    network = EmbeddingScorer(
        QueryEncoder("mean", 8, 4), embeddings, embeddings[:, 0], SplitConfig()
    )
    weights = {name: rng.uniform(0.5, 2) for name in ("network", "trend, long", *COMPONENTS)}
    return Blend(network, counts, weights, COMPONENTS)


@pytest.fixture(
    params=["default", "small chunks, by entry", "by score", "dense batches", "threads"]
)
def chunking(request, monkeypatch):
    """Force each of the paths that the sizes choose between."""
    if request.param == "small chunks, by entry":
        monkeypatch.setattr(retrieval, "HISTORIES_PER_BLOCK", 17)
        monkeypatch.setattr(retrieval, "MAX_CHUNK_FLOATS", 20 * NUM_ITEMS)
        monkeypatch.setitem(tables.ENTRIES_PER_CHUNK, "cpu", 500)
        monkeypatch.setattr(tables, "MAX_SCORES_PER_ENTRY", {"add": 0, "look up": 0})
    if request.param == "threads":
        monkeypatch.setattr(retrieval, "HISTORIES_PER_BLOCK", 9)
        monkeypatch.setattr(retrieval, "_select_thread_count", lambda *_: 3)
    if request.param == "dense batches":
        monkeypatch.setattr(tables, "MIN_HISTORY_DENSITY", 0)
        monkeypatch.setattr(tables, "BATCH_WIDTH", 16)
    if request.param == "by score":
        monkeypatch.setattr(tables, "MAX_SCORES_PER_ENTRY", {"add": 10**6, "look up": 10**6})


def build_dense_operands(counts, component, histories):
    """Return the dense `(histories, items)` event weights, and the scaled table."""
    table = counts.table(component.table)
    if isinstance(table, LowRank):
        table = table.query_factors @ table.item_factors.T
    table = sp.csr_matrix(table).toarray()
    table = (
        table * (counts.item_degrees / counts.item_degrees.mean()) ** component.popularity_exponent
    )
    weights = np.zeros((len(histories), NUM_ITEMS))
    for row, start, end in zip(weights, histories.starts, histories.ends, strict=True):
        for lag, position in enumerate(range(end - 1, start - 1, -1)[: component.max_events]):
            item = histories.items[position]
            is_read = histories.types[position] in (component.event_types or (0, 1))
            if is_read and component.decay**lag >= 0.15 and not (component.distinct and row[item]):
                row[item] += component.decay**lag
        row /= (row.sum() or 1) ** component.length_exponent
    return weights, table


def compute_component(counts, component, histories):
    weights, table = build_dense_operands(counts, component, histories)
    return TRANSFORMS[component.transform](weights @ table)


@pytest.mark.parametrize("name", COMPONENTS)
def test_component_equals_dense_formula(blend, histories, chunking, name):
    expected = compute_component(blend.counts, COMPONENTS[name], histories)
    scorer = Blend(None, blend.counts, {name: -2.0}, COMPONENTS)
    np.testing.assert_allclose(scorer(histories), -2 * expected, atol=1e-4)


def test_single_history_scores_equal_batch_scores(blend, histories):
    actual = torch.cat([blend(histories[row : row + 1]) for row in range(NUM_HISTORIES)])
    np.testing.assert_allclose(actual, blend(histories), atol=1e-4)


def test_scorers_sharing_terms_equal_separate_scorers(blend, histories, chunking):
    negated = replace(blend, weights={name: -weight for name, weight in blend.weights.items()})
    scorers = [blend, blend.network, negated, lambda rows: blend(rows)]
    expected = torch.stack([scorer(histories) for scorer in scorers])
    for rows, outputs in iterate_scores(scorers, histories, ItemFilter(include_seen=True)):
        np.testing.assert_allclose(torch.stack(outputs), expected[:, rows], atol=1e-4)


def test_precomputed_terms_give_same_scores(blend, histories):
    cache = {}
    precompute_terms(blend.encode(histories, cache), cache)
    assert not any(isinstance(term, tables.SparseTerm) for term in cache.values())
    _, (actual,) = next(iterate_scores([blend], histories, ItemFilter(include_seen=True), cache))
    np.testing.assert_allclose(actual, blend(histories), atol=1e-4)


def test_pair_scores_equal_list_scores(blend, histories, chunking):
    rng = np.random.default_rng(0)
    row_indices = rng.integers(3, NUM_HISTORIES, size=5000)
    items = rng.integers(NUM_ITEMS, size=5000)
    actual = score_pairs(blend, histories, row_indices, items)
    np.testing.assert_allclose(actual, blend(histories)[row_indices, items], atol=1e-4)


@pytest.mark.parametrize("with_only", [False, True])
@pytest.mark.parametrize("approximate", [False, True])
def test_top_items_obey_all_filters(blend, histories, chunking, with_only, approximate):
    rng = np.random.default_rng(0)
    allowed = rng.random(NUM_ITEMS) < 0.7
    exclude_mask = rng.random((NUM_HISTORIES, NUM_ITEMS)) < 0.1
    only_mask = rng.random((NUM_HISTORIES, NUM_ITEMS)) < (0.01 if with_only else 1)
    item_offsets = rng.random(NUM_ITEMS)
    expected = blend(histories).numpy() + item_offsets
    expected[histories.get_seen_pairs()] = -np.inf
    expected[~allowed | exclude_mask | ~only_mask] = -np.inf

    search = select_top_items
    if approximate:
        pytest.importorskip("faiss")
        index = AnnIndex.build(blend, histories)
        index.faiss_index.nprobe = index.faiss_index.nlist
        search = index.select_top_items
    scores, items = search(
        blend,
        histories,
        NUM_ITEMS,
        5,
        allowed=allowed,
        only=only_mask.T.nonzero()[::-1] if with_only else None,
        exclude=exclude_mask.T.nonzero()[::-1],
        item_offsets=item_offsets,
    )
    np.testing.assert_allclose(scores, -np.sort(-expected)[:, :5], atol=1e-4)
    listed_scores = np.take_along_axis(expected, items.numpy(), 1)
    np.testing.assert_allclose(
        scores[scores.isfinite()], listed_scores[scores.isfinite()], atol=1e-4
    )


@pytest.mark.parametrize(("num_items", "k"), [(5, 9), (3001, 1), (3001, 10), (20_011, 100)])
def test_select_top_k_equals_stock_topk(num_items, k):
    scores = torch.randn(32, num_items, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = 9
    scores[1, 3:] = -torch.inf
    values, items = select_top_k(scores, k)
    assert torch.equal(values, scores.topk(min(k, num_items)).values)
    assert torch.equal(scores.gather(1, items), values)


@pytest.mark.parametrize("name", ["long", "dense", "low rank"])
@pytest.mark.parametrize("item_count", [10, NUM_ITEMS])
def test_get_entries_equals_dense_indexing(blend, histories, name, item_count):
    sources, items = np.random.default_rng(0).integers(item_count, size=(2, 2000))
    _, expected = build_dense_operands(blend.counts, Component(name), histories)
    actual = get_entries(blend.counts.table(name), sources, items)
    np.testing.assert_allclose(actual, expected[sources, items], atol=1e-5)


def test_explanation_without_components_is_nearest_history_item(blend, histories):
    network = blend.network
    _, items = select_top_items(network, histories, NUM_ITEMS, 3)
    actual = explain_recommendations(network, network, histories, items)
    embeddings = network.item_embeddings.numpy()
    for row, window in enumerate(get_item_lists(histories.get_last_events(4))):
        cosines = cosine_similarity(embeddings[items[row]], embeddings[window])
        assert actual[row].tolist() == [window[index] for index in cosines.argmax(1)]


@pytest.mark.parametrize("name", ["short rows", "negative entries", "dense", "low rank"])
def test_explanation_is_history_item_with_largest_contribution(blend, histories, name):
    scorer = replace(blend, weights={name: 1.0})
    scores, items = select_top_items(scorer, histories, NUM_ITEMS, 3, include_seen=True)
    weights, table = build_dense_operands(blend.counts, COMPONENTS[name], histories)
    expected = (weights[:, None] * table.T[items]).argmax(2)
    expected[expected == items.numpy()] = HAD
    actual = explain_recommendations(scorer, blend.network, histories, items)
    np.testing.assert_equal(actual[scores > 0], expected[scores > 0])


def test_explanation_is_popularity_where_that_dominates(blend, histories):
    scorer = replace(blend, weights={"short rows": 0.01, "popularity": 1.0})
    histories = replace(histories, query_times=np.full(NUM_HISTORIES, np.inf))
    _, items = select_top_items(scorer, histories, NUM_ITEMS, 3)
    assert (explain_recommendations(scorer, blend.network, histories, items) == POPULAR).all()


def test_pair_scoring_allocates_nothing_of_catalog_size(histories):
    num_items = 2**30  # whose scores would not fit in memory
    embeddings = torch.ones(1, 2).expand(num_items, 2)
    scorer = LatestItemScorer(embeddings, embeddings[:, 0])
    scores = score_pairs(scorer, histories, np.array([1, 0]), np.array([num_items - 1, 5]))
    assert scores.tolist() == [3, 3]


def test_threads_sharing_scorer_get_sequential_results(blend, histories):
    shared = replace(blend, counts=replace(blend.counts))  # with nothing cached yet

    def recommend(row):
        return select_top_items(shared, histories[row : row + 1], NUM_ITEMS, 5)[1]

    with ThreadPoolExecutor(4) as pool:
        actual = torch.cat(list(pool.map(recommend, range(NUM_HISTORIES))))
    assert torch.equal(actual, select_top_items(blend, histories, NUM_ITEMS, 5)[1])


def test_unknown_weight_name_is_rejected(blend):
    with pytest.raises(ValueError, match="misspelled"):
        replace(blend, weights={"misspelled": 1.0})


def test_scoring_threads_leave_the_thread_count_unchanged():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert run_in_threads([torch.get_num_threads] * 2) == [1, 1]
        assert torch.get_num_threads() == 3
        with ThreadPoolExecutor() as executor:
            assert executor.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(original_count)
