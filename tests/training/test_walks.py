from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from helpers import MINI_BATCH_CONFIG, SMALL_CONFIG, build_training_log, preprocess_log
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness import create_untrained_trainer
from pinsage.data.dataset import load_dataset
from pinsage.system.dgl_import import dgl
from pinsage.training.batches import Block
from pinsage.training.walks import (
    build_bipartite_graph,
    create_pinsage_sampler,
    merge_neighbors,
    most_visited,
)
from sampler import ItemToItemBatchSampler, NeighborSampler


def create_sampler(histories, length=2, num_walks=20_000, window_size=0, **options):
    g = build_bipartite_graph(build_training_log(histories, **options), window_size)
    return create_pinsage_sampler(g, "user", "item", length, 0.5, num_walks)


def count_visits(sampler, item, count):
    neighbors, visits = most_visited(sampler, torch.tensor([item]), count, seed=0)
    return {int(n): float(v) for n, v in zip(neighbors[0], visits[0], strict=True) if v}


def collate_steps(trainer, num_steps):
    for _, batch in trainer.loader.iterate(range(num_steps)):
        yield trainer.collator.collate_train(batch)


@pytest.mark.parametrize("weights", [None, [[2, 2], [2, 2]]])
def test_visit_counts_converge_to_their_expectation(weights):
    sampler = create_sampler([[0, 1], [1, 2]], weights=weights)
    assert count_visits(sampler, 0, 3) == pytest.approx(
        {1: 20_000 * 3 / 4, 2: 20_000 / 16}, abs=300
    )
    frontier = sampler(torch.tensor([0], dtype=torch.int32))
    return_count = frontier.edata["weights"][frontier.edges()[0] == 0]
    assert return_count / 20_000 == pytest.approx(11 / 16, abs=0.02)


def test_walks_follow_event_weights():
    visits = count_visits(create_sampler([[0, 1, 2, 3]], length=1, weights=[[1, 5, 1, 0]]), 0, 3)
    assert visits[1] / visits[2] == pytest.approx(5, rel=0.1)
    assert 3 not in visits


@pytest.mark.parametrize("weighted", [False, True])
def test_repeated_item_captures_no_walk(weighted):
    histories = [[0, 1], [0, 2], [0, *[3] * 10_000]]
    weights = [[1] * len(items) for items in histories] if weighted else None
    sampler = create_sampler(histories, length=1, weights=weights)
    assert count_visits(sampler, 0, 3) == pytest.approx(
        dict.fromkeys([1, 2, 3], 20_000 / 6), rel=0.1
    )


@pytest.mark.parametrize("extreme", [[1e18, 1], [3e38, 3e38], [0, 0], [1e-40, 0]], ids=str)
def test_extreme_weights_do_not_affect_other_items(extreme):
    histories = [[2 * user, 2 * user + 1] for user in range(10)]
    weights = [extreme] * 7 + [[0, 0], [1, 3], [1e-9, 1e-9]]
    sampler = create_sampler(histories, length=1, num_walks=2000, weights=weights)
    for item, visits in {14: {15: 1000}, 16: {17: 1500}, 17: {16: 500}, 19: {18: 1000}}.items():
        assert count_visits(sampler, item, 3) == pytest.approx(visits, abs=100)


def test_held_out_events_are_not_edges():
    log = replace(
        build_training_log([[0, 1, 2, 3], [4, 1]]),
        num_val=np.array([1, 0]),
        num_test=np.array([1, 1]),
    )
    edges = build_bipartite_graph(log).edges(etype="met")
    assert [nodes.tolist() for nodes in edges] == [[0, 0, 1], [0, 1, 4]]


def test_blocks_hold_each_layers_neighbors():
    g = build_bipartite_graph(build_training_log([[0, 1], [1, 2], [2, 3]]))
    sources, blocks = NeighborSampler(g, "user", "item", 1, 0.5, 100, 2, 2).sample_blocks(
        torch.tensor([3])
    )
    neighbors = [
        [set(sources[n[w > 0]].tolist()) for n, w in zip(*block, strict=True)] for block in blocks
    ]
    assert sources[:2].tolist() == [3, 2]
    assert neighbors == [[{2}, {1, 3}], [{2}]]


def test_content_neighbors_replace_lighter_neighbors_and_fill_one_slot_each():
    walked = Block(torch.tensor([[1, 2], [0, 0], [3, 4]]), torch.tensor([[9.0, 1], [0, 0], [5, 1]]))
    content = Block(
        torch.tensor([[3, 4], [0, 6], [3, 7]]), torch.tensor([[2.0, 0.5], [7, 3], [4, 2]])
    )
    neighbors, weights = merge_neighbors(walked, content)
    assert neighbors.tolist() == [[1, 3], [0, 6], [3, 7]]
    assert weights.tolist() == [[9, 2], [7, 3], [9, 2]]


@pytest.mark.parametrize(("lookalikes", "expected_categories"), [(True, {1}), (False, set())])
def test_item_without_events_gets_content_neighbors(shop, lookalikes, expected_categories):
    dataset = load_dataset(shop)
    dataset.log.histories.items[dataset.log.histories.items == 30] = 31
    neighbors, weights = create_untrained_trainer(
        dataset, **SMALL_CONFIG, lookalikes=lookalikes
    ).run.neighborhoods
    assert set((neighbors[30][weights[30] > 0] // 20).tolist()) == expected_categories


def test_walk_window_keeps_walks_among_consecutive_events():
    assert set(count_visits(create_sampler([range(9)], window_size=3), 4, 8)) == {3, 5}


def test_walks_do_not_depend_on_dgl_thread_count():
    sampler = create_sampler([range(500)], num_walks=20)
    initial_count = dgl.utils.get_num_threads()
    tables = []
    for num_threads in (1, 3):
        dgl.utils.set_num_threads(num_threads)
        tables.append(most_visited(sampler, torch.arange(500), 3, seed=0).neighbors)
    dgl.utils.set_num_threads(initial_count)
    assert torch.equal(*tables)


def test_ties_favor_no_ids():
    block = most_visited(create_sampler([range(1000)], num_walks=10), torch.arange(1000), 3, seed=0)
    assert block.neighbors.float().mean() == pytest.approx(500, abs=25)


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, unique=True), min_size=1, max_size=6),
    st.booleans(),
)
def test_neighbors_are_distinct_other_items_that_share_a_user(histories, weighted):
    weights = [[1] * len(items) for items in histories] if weighted else None
    sampler = create_sampler(histories, length=1, num_walks=500, num_items=11, weights=weights)
    block = most_visited(sampler, torch.arange(11), 10, seed=0)
    for item, (neighbors, visits) in enumerate(zip(*block, strict=True)):
        actual = neighbors[visits > 0].tolist()
        reachable = {other for items in histories if item in items for other in items} - {item}
        assert len(set(actual)) == len(actual)
        assert set(actual) <= reachable
        assert bool(actual) == bool(reachable)


def test_example_triples_are_an_item_one_traversal_and_any_item():
    torch.manual_seed(0)
    g = build_bipartite_graph(build_training_log([[0, 1], [1, 2]], 4))
    (heads, tails, negatives), second_batch = islice(
        ItemToItemBatchSampler(g, "user", "item", 500), 2
    )
    reachable = {(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 1), (2, 2), (3, 3)}
    assert set(zip(heads.tolist(), tails.tolist(), strict=True)) == reachable
    assert len(set(zip(heads.tolist(), negatives.tolist(), strict=True))) == 16
    assert not heads.equal(second_batch[0])


def test_neighborhoods_are_resampled_on_schedule(dataset):
    trainer = create_untrained_trainer(dataset, **SMALL_CONFIG, resample_every=2, cut_leaks=False)
    weights = [blocks[0].weights.clone() for _, _, blocks in collate_steps(trainer, 5)]
    assert [a.equal(b) for a, b in pairwise(weights)] == [True, False, True, False]


@pytest.mark.parametrize("fixture", ["dataset_dir", "shop"])
@pytest.mark.parametrize("settings", [SMALL_CONFIG, MINI_BATCH_CONFIG], ids=["full", "mini"])
@pytest.mark.parametrize("cut_leaks", [True, False])
def test_edge_cut_separates_query_and_positive_in_every_layer(
    request, fixture, settings, cut_leaks
):
    dataset = load_dataset(request.getfixturevalue(fixture))
    trainer = create_untrained_trainer(dataset, **settings, cut_leaks=cut_leaks, num_folds=0)
    assert trainer.collator.full_batch == (settings is SMALL_CONFIG)
    leaked_weights = np.zeros((2, 2))
    for positives, _, blocks in collate_steps(trainer, 20):
        heads = positives.latest[:, None].expand_as(positives.items).flatten()
        tails = positives.items.flatten()
        for layer, (neighbors, weights) in enumerate(blocks):
            for direction, (dst, src) in enumerate([(heads, tails), (tails, heads)]):
                leaked_weights[layer, direction] += float(
                    (weights[dst] * (neighbors[dst] == src[:, None])).sum()
                )
    assert ((leaked_weights == 0) == cut_leaks).all()


@pytest.mark.parametrize("split", ["last-event", "random"])
def test_fold_neighborhoods_hold_no_walk_of_the_batchs_users(tmp_path, split):
    """No two users share an item, so only a user's own walks could give their items a neighbor."""
    rows = [f"{user},{10 * user + event},{event}" for user in range(12) for event in range(8)]
    rows += [f"{100 + user},{1000 + item},{item}" for user in range(4) for item in range(8)]
    dataset = preprocess_log(
        tmp_path, "\n".join(["user,item,time", *rows]), "--time", "time", "--split", split
    )
    is_private = torch.tensor(dataset.items.ids.astype(int) < 1000)
    trainer = create_untrained_trainer(dataset, **SMALL_CONFIG | {"history_length": 4})
    for positives, _, blocks in collate_steps(trainer, 8):
        items = torch.cat([positives.window.items.flatten(), positives.items.flatten()])
        for block in blocks:
            assert not block.weights[items[is_private[items]]].any()
            assert block.weights[is_private].any()


@pytest.mark.parametrize("fixture", ["dataset_dir", "shop", "baskets"])
@pytest.mark.parametrize("num_folds", [0, 4])
def test_full_batch_and_mini_batch_give_equal_losses(request, fixture, num_folds):
    dataset = load_dataset(request.getfixturevalue(fixture))
    trainer = create_untrained_trainer(
        dataset, **MINI_BATCH_CONFIG, hard_negatives=1, num_folds=num_folds
    )
    losses = []
    for full_batch in (False, True):
        trainer.collator.full_batch = full_batch
        losses.append(trainer.model(*trainer.collator.collate_train([trainer.loader.pairs[15]])))
    torch.testing.assert_close(*losses)


def test_batch_of_isolated_items_trains(dataset):
    trainer = create_untrained_trainer(dataset, **SMALL_CONFIG, num_folds=0)
    trainer.collator.sampler.neighborhoods.weights.zero_()
    assert torch.stack(list(trainer.run_steps(range(2)))).isfinite().all()
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
