"""Gradient accumulation and the optimizer step, for a module that every rank replicates."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foresight_train.training import distributed
from foresight_train.training.config import TrainingConfig, check_finite_metrics, create_adamw
from foresight_train.training.muon import Muon

LossOutput = dict[str, Tensor]
"""One micro-batch's additive terms of the step's metrics, including "loss"."""


def all_reduce_metrics(outputs: Sequence[LossOutput]) -> dict[str, float]:
    """Sum each metric over the micro-batches of all ranks."""
    terms = distributed.all_gather_list(
        {name: value.item() for name, value in output.items()} for output in outputs
    )
    return {name: math.fsum(term[name] for term in terms) for name in terms[0]}


def _find_muon_parameters(module: nn.Module) -> dict[Tensor, None]:
    """Return the trainable hidden matrices as an ordered set: no embeddings or output heads."""
    return dict.fromkeys(
        layer.weight
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad and "head" not in name
    )


class Optimizer[M: nn.Module]:
    """The `TrainingEngine` that trains `module` in place, with a full replica on each rank."""

    shard_count = 1

    def __init__(self, module: M, config: TrainingConfig) -> None:
        self.module = module
        self.training_config = config
        self.global_step = 0
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        muon_parameters = _find_muon_parameters(module) if config.optimiser == "muon" else {}
        self._optimizers: list[torch.optim.Optimizer] = []
        if len(muon_parameters) < len(self._parameters):
            self._optimizers.append(create_adamw(module, config, muon_parameters))
        if muon_parameters:
            self._optimizers.append(Muon(muon_parameters, weight_decay=config.weight_decay))

    def accumulate_gradients[T](
        self, micro_batches: Sequence[T], compute_loss: Callable[[M, T], LossOutput]
    ) -> dict[str, float]:
        """Backpropagate the loss of each micro-batch, and return metrics summed over all ranks.

        `compute_loss(module, micro_batch)` must use the module passed to it, which may be a copy.
        """
        outputs = []
        for micro_batch in micro_batches:
            outputs.append(compute_loss(self.module, micro_batch))
            outputs[-1]["loss"].backward()
        return all_reduce_metrics(outputs)

    def step(self, loss: float) -> dict[str, float]:
        """Sum the gradients over all ranks, clip, apply and clear them. Return the metrics.

        Raises:
            InputError: `loss` or the gradient norm is not finite.
        """
        learning_rate = self.training_config.compute_learning_rate(self.global_step)
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            group["lr"] = learning_rate * group.get("factor", 1)
        gradient_norm = self._apply_gradients()
        self.global_step += 1
        check_finite_metrics(self.global_step, loss, gradient_norm)
        return {"learning_rate": learning_rate, "gradient_norm": gradient_norm}

    def _apply_gradients(self) -> float:
        """Return the gradient norm before clipping."""
        distributed.all_reduce_gradients(self._parameters)
        norm = float(nn.utils.clip_grad_norm_(self._parameters, self.training_config.gradient_clip))
        for optimizer in self._optimizers if math.isfinite(norm) else ():
            optimizer.step()
            optimizer.zero_grad()
        return norm

    def sync_weights(self) -> None:
        """Do nothing, because the module is trained in place."""

    def save_state(self, shard_directory: Path) -> dict[str, Any]:
        """Return the step count, the optimizer states and the trainable weights."""
        moments = [optimizer.state_dict() for optimizer in self._optimizers]
        weights = [parameter.detach() for parameter in self._parameters]
        return {"steps": self.global_step, "moments": moments, "weights": weights}

    def load_state(self, state: dict[str, Any], shard_directory: Path) -> None:
        """Restore the state from `save`."""
        self.global_step = state["steps"]
        for optimizer, moments in zip(self._optimizers, state["moments"], strict=True):
            optimizer.load_state_dict(moments)
        for parameter, weight in zip(self._parameters, state["weights"], strict=True):
            parameter.detach().copy_(weight)
