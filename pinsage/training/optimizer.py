"""AdamW for dense and sparse gradients alike, and Muon for hidden matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pinsage.system.kernels import gather_rows

ADAM_OPTIONS: dict[str, Any] = {
    "beta2": 0.98,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}
MUON_UPDATE_RMS = 0.4  # in units of the learning rate


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Bring the singular values of each `(..., m, n)` matrix near 1.

    This is Muon's Newton-Schulz iteration (Jordan et al., 2024).
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize_matrix(matrix.mT).mT
    x = matrix / matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def coalesce_gradient(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of a sparse gradient, each with the sum of all entries for that row.

    Unlike `Tensor.coalesce` it keeps repeated rows, so the host never waits for their number.
    """
    rows = grad._indices()[0]
    values = grad._values()
    positions = torch.arange(len(rows), device=rows.device)
    shared_positions = gather_rows(rows.new_empty(len(grad)).index_copy_(0, rows, positions), rows)
    sums = torch.zeros_like(values).index_add_(0, shared_positions, values)
    return rows, gather_rows(sums, shared_positions)


class _Update(NamedTuple):
    """One parameter's operands, or those rows of them that a sparse gradient touches."""

    value: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step_count: Tensor


class Optimizer:
    """Torch's fused AdamW, which here also updates only the used rows of a sparse table.

    `torch.optim.AdamW` rejects sparse gradients, and its imports take over a second.

    Args:
        weight_decay: decoupled, and not applied to biases and other vectors.
        muon: the matrices that Muon updates instead.
        momentum: the decay of the gradients' running mean.
    """

    def __init__(
        self,
        model: nn.Module,
        weight_decay: float = 0.0,
        muon: Iterable[Tensor] = (),
        momentum: float = 0.9,
    ) -> None:
        self.parameters = list(model.parameters())
        self.weight_decay = weight_decay
        self.muon = set(muon)
        self.momentum = momentum
        # For each parameter: exp_avg, exp_avg_sq and the step count.
        self.state = [
            [torch.zeros_like(p), torch.zeros_like(p), p.new_zeros(())] for p in self.parameters
        ]

    def load_state(self, state: list[list[Tensor]]) -> None:
        for tensors, saved_tensors in zip(self.state, state, strict=True):
            for tensor, saved in zip(tensors, saved_tensors, strict=True):
                tensor.copy_(saved)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the parameters and drop their gradients."""
        adam_groups: dict[float, list[_Update]] = defaultdict(list)  # by weight decay
        muon_groups: dict[torch.Size, list[_Update]] = defaultdict(list)
        gathered_rows = []
        for parameter, (exp_avg, exp_avg_sq, step_count) in zip(
            self.parameters, self.state, strict=True
        ):
            grad = parameter.grad
            if grad is None:
                continue
            parameter.grad = None
            tables: list[Tensor] = [parameter, exp_avg, exp_avg_sq]
            operands = tables
            if grad.is_sparse:
                rows, grad = coalesce_gradient(grad)
                operands = [table.index_select(0, rows) for table in tables]
                gathered_rows += [
                    (table, rows, part) for table, part in zip(tables, operands, strict=True)
                ]
            update = _Update(operands[0], grad.contiguous(), operands[1], operands[2], step_count)
            is_matrix = parameter.dim() == 2 and parameter.shape[1] > 1
            if parameter in self.muon:
                muon_groups[parameter.shape].append(update)
            else:
                adam_groups[self.weight_decay if is_matrix else 0.0].append(update)

        for weight_decay, updates in adam_groups.items():
            values, grads, exp_avgs, exp_avg_sqs, step_counts = map(
                list, zip(*updates, strict=True)
            )
            adamw(
                values,
                grads,
                exp_avgs,
                exp_avg_sqs,
                [],
                step_counts,
                lr=lr,
                weight_decay=weight_decay,
                beta1=self.momentum,
                fused=True,
                **ADAM_OPTIONS,
            )
        for updates in muon_groups.values():
            self._apply_muon(updates, lr)
        for table, rows, part in gathered_rows:
            table.index_copy_(0, rows, part)

    def _apply_muon(self, updates: list[_Update], lr: float) -> None:
        """Update matrices of one shape by their orthogonalized Nesterov momentum."""
        for update in updates:
            update.exp_avg.lerp_(update.grad, 1 - self.momentum)
            update.grad.lerp_(update.exp_avg, self.momentum)
        directions = orthogonalize_matrix(torch.stack([update.grad for update in updates]))
        directions *= lr * MUON_UPDATE_RMS * max(directions.shape[1:]) ** 0.5
        decay_factor = 1 - lr * self.weight_decay
        for update, direction in zip(updates, directions, strict=True):
            update.value.mul_(decay_factor).sub_(direction)
