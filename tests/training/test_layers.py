import math
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import MINI_BATCH_CONFIG, SMALL_CONFIG, get_error_message
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from training_helpers import assert_close_with_gradients

import inference
from benchmarks import plain_dgl
from benchmarks.harness import create_untrained_trainer
from evaluation import evaluate_nn
from layers import POOLINGS, SAGENet, WeightedSAGEConv
from model import PinSAGEModel, apply_id_dropout
from pinsage.data.dataset import load_example_dataset
from pinsage.system.dgl_import import dgl
from pinsage.system.kernels import dropout, search_sorted_rows, weighted_sum
from pinsage.training.batches import Block
from sampler import ItemToItemBatchSampler, NeighborSampler, PinSAGECollator
from train import train


def create_trainer_with_isolated_items(dataset, **settings):
    trainer = create_untrained_trainer(dataset, **MINI_BATCH_CONFIG | settings)
    trainer.collator.sampler.neighborhoods.weights[::7] = 0
    return trainer


def test_example_calls_raise_the_hit_rate(dataset_dir):
    torch.manual_seed(0)
    dataset = load_example_dataset(dataset_dir)
    g = dataset["train-graph"]
    textsets = dataset["item-texts"]
    g.nodes["movie"].data["id"] = torch.arange(200)
    collator = PinSAGECollator(
        NeighborSampler(g, "user", "movie", 2, 0.5, 10, 3, 2), g, "movie", textsets
    )
    train_loader = DataLoader(
        ItemToItemBatchSampler(g, "user", "movie", 64), collate_fn=collator.collate_train
    )
    test_loader = DataLoader(torch.arange(200), batch_size=64, collate_fn=collator.collate_test)
    model = PinSAGEModel(g, "movie", textsets, 16, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for positives, negatives, blocks in islice(train_loader, 100):
        losses = model(
            positives.to("cpu"), negatives.to("cpu"), [block.to("cpu") for block in blocks]
        )
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    model.eval().requires_grad_(False)
    h_item = torch.cat([model.get_repr(blocks) for blocks in test_loader])
    assert losses.shape == (64,)
    assert evaluate_nn(dataset, h_item, 10, 64) > 0.2  # chance is about 0.06


def test_example_preset_uses_xavier_initialization(dataset):
    model = create_untrained_trainer(dataset, preset="example").model
    for weight in model.proj.parameters():
        assert weight.std().item() == pytest.approx(math.sqrt(2 / sum(weight.shape)), rel=0.15)
    for conv in model.sage.convs:
        for linear in (conv.Q, conv.W):
            expected_std = math.sqrt(4 / sum(linear.weight.shape))
            assert linear.weight.std().item() == pytest.approx(expected_std, rel=0.15)
            assert not linear.bias.any()


def test_layer_output_has_a_unit_row_for_each_destination():
    block = Block(torch.tensor([[1, 2], [0, 2]]), torch.ones(2, 2))
    output = WeightedSAGEConv(16, 32, 8)(torch.randn(3, 16), block)
    assert output.shape == (2, 8)
    assert output.norm(dim=1).tolist() == pytest.approx([1, 1])


def test_network_adds_its_input_to_the_last_layer():
    first = Block(torch.tensor([[1, 2], [0, 2]]), torch.ones(2, 2))
    second = Block(torch.tensor([[1]]), torch.ones(1, 1))
    net = SAGENet(16, 2)
    x = torch.randn(3, 16)
    expected = x[:1] + net.convs[1](net.convs[0](x, first), second)
    torch.testing.assert_close(net(x, [first, second]), expected)


def test_mlp_output_has_length_one():
    output = SAGENet(16, 0, mlp=True)(torch.randn(3, 16), [])
    assert output.norm(dim=1).tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    ("pooling", "expected"), [("importance", [3, 2]), ("mean", [2, 4]), ("max", [4, 8])]
)
def test_pooling_matches_worked_example(pooling, expected):
    messages = torch.tensor([[4.0, 0], [0, 8], [9, 9]])
    block = Block(torch.tensor([[0, 1, 2], [2, 2, 2]]), torch.tensor([[3.0, 1, 0], [0, 0, 0]]))
    assert POOLINGS[pooling](messages, block).tolist() == [expected, [0, 0]]


@pytest.mark.parametrize(
    "settings", [{}, {"pooling": "mean"}, {"pooling": "max"}, {"output": "mlp", "num_layers": 3}]
)
def test_outputs_and_gradients_match_dgl_message_passing(dataset, settings):
    trainer = create_trainer_with_isolated_items(dataset, hidden_dims=64, **settings)
    model = trainer.model
    neighbors, weights = trainer.collator.sampler.neighborhoods
    g = dgl.graph((neighbors[weights > 0], (weights > 0).nonzero()[:, 0]), num_nodes=len(weights))
    g.edata["weights"] = weights[weights > 0]
    seeds = torch.tensor([14, 3, 150, 77, 101, 199])
    sources = seeds
    dgl_blocks = []
    for _ in model.sage.convs:
        dgl_blocks.insert(0, dgl.to_block(g.in_subgraph(sources), sources))
        sources = dgl_blocks[0].srcdata[dgl.NID]

    actual = model.get_repr(trainer.collator.collate_test(seeds))
    expected = plain_dgl.embed_blocks(model, trainer.run.inputs, dgl_blocks)
    parameters = [*model.proj.parameters(), *model.sage.parameters()]
    assert_close_with_gradients(actual, expected, parameters, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_dropout": 0.5},
        {"num_layers": 0},
        {"num_layers": 3, "output": "mlp", "pooling": "max"},
        {"num_layers": 3, "layer_dims": 5, "layer_scale": 0.4},
    ],
)
def test_full_batch_and_layerwise_inference_match_mini_batches(dataset, settings, monkeypatch):
    monkeypatch.setattr(inference, "CHUNK_SIZE", 199)  # one less than the number of items
    trainer = create_trainer_with_isolated_items(dataset, **settings)
    batches = [trainer.collator.collate_test(seeds) for seeds in torch.arange(200).split(16)]
    expected = torch.cat([trainer.model.get_repr(blocks) for blocks in batches])
    torch.testing.assert_close(inference.embed_items(trainer.model, trainer.get_run()), expected)
    torch.testing.assert_close(
        inference.embed_layerwise(trainer.model, trainer.get_run()), expected
    )


def test_scorer_adds_the_trained_biases(dataset):
    model = create_untrained_trainer(dataset, **SMALL_CONFIG).model
    torch.nn.init.normal_(model.item_bias.weight)
    embeddings = torch.randn(201, 32)  # the last item is new, and gets the bias of row 0
    histories = dataset.log.train[:3]
    question = dataset.log.question
    queries = model.query(embeddings, histories.recent(32, question.max_time_gap))
    expected = queries @ embeddings.T + model.item_bias.weight[:, 0].roll(-1)
    torch.testing.assert_close(model.build_scorer(embeddings, question)(histories), expected)


def test_id_dropout_hides_ids_and_half_of_their_neighborhoods():
    torch.manual_seed(0)
    block = Block(torch.zeros(5000, 2, dtype=torch.int64), torch.ones(5000, 2), torch.arange(5000))
    (dropped,) = apply_id_dropout([block], 0.4)
    is_hidden = dropped.ids == -1
    is_isolated = dropped.weights.sum(1) == 0
    assert is_hidden.float().mean() == pytest.approx(0.4, abs=0.03)
    assert is_isolated[is_hidden].float().mean() == pytest.approx(0.5, abs=0.05)
    assert not is_isolated[~is_hidden].any()


@given(st.integers(1, 300), st.integers(0, 100))
def test_weighted_sum_matches_indexing(num_rows, seed):
    torch.manual_seed(seed)
    table = torch.randn(num_rows, 64, dtype=torch.float64, requires_grad=True)
    rows = torch.randint(num_rows, (200, 5))
    weights = torch.randn(200, 5).relu()
    expected = (table[rows] * weights[..., None]).sum(1)
    assert_close_with_gradients(weighted_sum(table, rows, weights), expected, [table])


def test_weighted_sum_passes_gradients_to_learned_weights():
    weights = torch.ones(200, 5, requires_grad=True)
    weighted_sum(
        torch.ones(3, 64), torch.zeros(200, 5, dtype=torch.int64), weights
    ).sum().backward()
    assert weights.grad.unique().tolist() == [64]


@given(st.integers(1, 70), st.integers(0, 100))
def test_search_sorted_rows_matches_torch_with_ties(num_boundaries, seed):
    torch.manual_seed(seed)
    boundaries = torch.randint(20, (50, num_boundaries)).float().sort(dim=1).values
    values = torch.randint(-1, 21, (50, 1000)).float()
    assert search_sorted_rows(boundaries, values).equal(torch.searchsorted(boundaries, values))


def test_layer_scale_is_the_length_of_what_the_layers_add():
    torch.manual_seed(0)
    x = torch.randn(10, 64)
    block = Block(torch.randint(10, (10, 3)), torch.ones(10, 3))
    added = SAGENet(64, 2, layer_dims=8, layer_scale=0.4)(x, [block, block]) - x
    torch.testing.assert_close(added.norm(dim=1), torch.full((10,), 0.4))


def test_dropout_drops_its_fraction_and_keeps_the_mean():
    torch.manual_seed(0)
    x = dropout(torch.ones(100_001), 0.3, training=True)
    assert (x == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert x.mean() == pytest.approx(1, abs=0.01)


def test_inference_never_overwrites_a_file_of_the_run(run_dir):
    assert "would overwrite" in get_error_message(
        inference, run_dir, run_dir / "item_embeddings.npy"
    )


def test_inference_through_files_handles_narrow_layers(dataset_dir, tmp_path, caplog):
    run_directory = train(dataset_dir, tmp_path / "run", **SMALL_CONFIG | {"layer_dims": 5})
    with caplog.at_level("INFO"):
        inference.embed_to_file(run_directory, tmp_path / "embeddings.npy")
    expected = np.load(run_directory / "item_embeddings.npy")
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), expected, atol=1e-6)
    assert "mini-batches" not in caplog.text
