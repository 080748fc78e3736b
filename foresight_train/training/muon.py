"""A variant of `torch.optim.Muon` that orthogonalizes in batches, and in float32 on a CPU.

The stock optimizer always uses bfloat16, which dominates the step on a CPU that emulates it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def _orthogonalize_matrices(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Run the Newton-Schulz iteration on [count, rows, columns] matrices, with rows <= columns."""
    linear, cubic, quintic = group["ns_coefficients"]
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    matrices = matrices.bfloat16() if matrices.is_cuda else matrices
    for _ in range(group["ns_steps"]):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Muon):
    """Muon with updates scaled to the RMS of AdamW's, so that both use one learning rate."""

    def _apply_momentum(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for (rows, columns), weights in by_shape.items():
                stack = torch.stack([self._apply_momentum(w, group["momentum"]) for w in weights])
                updates = _orthogonalize_matrices(stack.mT if rows > columns else stack, group)
                step_size = group["lr"] * 0.2 * max(rows, columns) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.T if rows > columns else update, alpha=step_size)
