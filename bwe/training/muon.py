"""Muon (Jordan et al., 2024). torch.optim.Muon always uses bfloat16, which AVX2 lacks."""

from collections.abc import Iterable
from typing import Any

import torch

from bwe.training.precision import use_mixed_precision


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal.

    Updates are scaled to the RMS of AdamW's, so both use the same learning rate and weight decay.
    """

    def __init__(self, matrices: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 0.1)
                with use_mixed_precision(matrix.device):
                    update = _orthogonalise_matrix(matrix.grad.lerp(momentum, 0.9).flatten(1))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
                matrix.sub_(update.reshape(matrix.shape), alpha=step_size)


def _orthogonalise_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Move all singular values of `matrix` towards 1, by quintic Newton–Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
