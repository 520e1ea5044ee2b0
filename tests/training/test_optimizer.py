import pytest
import torch
from helpers import SMALL_CONFIG
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.harness import create_untrained_trainer
from pinsage.training.config import Config
from pinsage.training.optimizer import Optimizer, orthogonalize_matrix
from pinsage.training.schedule import get_learning_rate, plan_epochs


def create_table(num_rows, dims, sparse=False):
    return nn.Embedding.from_pretrained(torch.ones(num_rows, dims), freeze=False, sparse=sparse)


@pytest.mark.parametrize("sparse", [False, True])
def test_steps_match_torch_adamw_on_the_rows_in_use(sparse):
    table = create_table(4, 3, sparse)
    reference = create_table(4, 3)
    optimizer = Optimizer(table, weight_decay=0.1)
    reference_optimizer = torch.optim.AdamW(
        reference.parameters(), 0.05, (0.9, 0.98), weight_decay=0.1
    )
    for step in range(3):
        reference_optimizer.zero_grad()
        for module in (table, reference):
            (
                module(torch.tensor([2, 0, 2])).pow(3) * torch.tensor([[1.0], [2], [step - 2]])
            ).sum().backward()
        reference_optimizer.step()
        optimizer.step(0.05)
    expected = reference.weight.detach().clone()
    if sparse:
        expected[[1, 3]] = 1
    torch.testing.assert_close(table.weight, expected)


def test_weight_decay_spares_biases():
    model = nn.ModuleList([nn.Linear(3, 3), nn.Embedding(3, 1)])
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    Optimizer(model, weight_decay=0.5).step(lr=1)
    assert [parameter.unique().tolist() for parameter in model.parameters()] == [[0.5], [1], [1]]


@given(st.integers(1, 12), st.integers(1, 12), st.integers(-6, 6))
def test_orthogonalization_equalizes_singular_values(num_rows, num_columns, magnitude):
    torch.manual_seed(num_rows)
    left, _, right = torch.linalg.svd(torch.randn(num_rows, num_columns), full_matrices=False)
    matrix = left * torch.logspace(magnitude, magnitude - 1.5, len(right)) @ right
    values = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25
    assert not orthogonalize_matrix(0 * matrix).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_steps_match_torch():
    torch.manual_seed(0)
    tables = nn.ModuleList(create_table(12, 5) for _ in range(2))
    references = nn.ModuleList(create_table(12, 5) for _ in range(2))
    optimizer = Optimizer(tables, 0.1, muon=tables.parameters())
    # Torch's updates have half our size, so it gets twice the rate and half the decay.
    reference_optimizer = torch.optim.Muon(
        references.parameters(), 0.2, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for grads in torch.randn(4, 2, 12, 5):
        for table, reference, grad in zip(tables, references, grads, strict=True):
            table.weight.grad = grad.clone()
            reference.weight.grad = grad.clone()
        optimizer.step(0.1)
        reference_optimizer.step()
    # Torch orthogonalizes in bfloat16.
    torch.testing.assert_close(tables.state_dict(), references.state_dict(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("decay", [0.1, 1, 0.5, 1 / 90]),
        ("cosine", [0.1, 1, 0.5, 0.000305]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_learning_rate_follows_schedule(schedule, expected):
    config = Config(lr=1, batches_per_epoch=10, schedule=schedule)
    assert [get_learning_rate(config, step, 10) for step in (0, 9, 55, 99)] == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("scores", "max_epochs", "expected"),
    [
        ([0.1, 0.2, 0.3], 24, 8),  # too early to tell
        ([0.1, 0.3, 0.31, 0.32, 0.33], 24, 8),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.51, 0.52], 24, 11),  # epoch 6 is the last steep one
        ([0.1, 0.3, 0.1, 0.1, 0.3], 24, 8),  # a recovery is no gain
        ([0.1, 0.3, 0.3, 0.3, 0.3, 0.3, 0.4, 0.5], 24, 8),  # the gain of the decay itself
        ([1.2**epoch for epoch in range(12)], 14, 14),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 0, 8),
    ],
)
def test_plan_grows_while_validation_rises_steeply(scores, max_epochs, expected):
    assert plan_epochs(8, max_epochs, scores) == expected


def test_step_moves_every_parameter_at_the_scheduled_rate(dataset):
    trainer = create_untrained_trainer(
        dataset, **SMALL_CONFIG | {"num_epochs": 10}, lr=0.1, weight_decay=0.0
    )
    parameters = list(trainer.model.parameters())
    initial_values = [parameter.detach().clone() for parameter in parameters]
    list(trainer.run_steps(range(1)))
    changes = [
        float((new.detach() - old).abs().max())
        for new, old in zip(parameters, initial_values, strict=True)
    ]
    assert changes == pytest.approx(
        [0.01] * len(changes), rel=0.01
    )  # Adam's first step is the rate
    assert not trainer.model.training
