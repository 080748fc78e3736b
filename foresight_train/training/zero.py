"""The training engine for DeepSpeed ZeRO.

DeepSpeed shards a copy of the module, which runs only the gradient passes, on all ranks in
lockstep. Sampling, validation and saving use the original module, so they need no collectives.
"""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from foresight_train.models.vlm import Vlm
from foresight_train.training import distributed
from foresight_train.training.config import TrainingConfig
from foresight_train.training.optimizer import LossOutput, Optimizer, all_reduce_metrics
from foresight_train.utils.errors import InputError, require_extra


def create_optimizer[M: nn.Module](module: M, config: TrainingConfig) -> Optimizer[M]:
    """Return a `ZeroOptimizer` if `config.zero` is set on several ranks, else an `Optimizer`."""
    is_sharded = config.zero and distributed.get_world_size() > 1
    return (ZeroOptimizer if is_sharded else Optimizer)(module, config)


def _split_module(module: nn.Module, excluded: nn.Module | None) -> list[nn.Module]:
    """Return the largest submodules that do not contain `excluded`."""
    if module is excluded:
        return []
    if excluded not in list(module.modules()):
        return [module]
    return [part for child in module.children() for part in _split_module(child, excluded)]


class _ShardedModule(nn.Module):
    """Excludes a frozen vision encoder, whose cache makes its call count differ across ranks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vlm = next(submodule for submodule in module.modules() if isinstance(submodule, Vlm))
        excluded = None if vlm.is_vision_encoder_trainable else vlm.family.vision_encoder
        self.parts = nn.ModuleList(_split_module(module, excluded))

    def forward(self, compute_loss: Callable[..., LossOutput], *args: Any) -> LossOutput:
        return compute_loss(*args)


class ZeroOptimizer[M: nn.Module](Optimizer[M]):
    """Trains a ZeRO-sharded copy of `module`. `sync_weights` copies the result back.

    It disables DeepSpeed's shared-memory op in DeepSpeed's table of compatible ops, since there is
    no setting for it. On a CPU that op needs a C++ compiler and is built on first use, while Gloo
    does the same all-reduce. The two-rank test compares the result with a single process.
    """

    def __init__(self, module: M, config: TrainingConfig) -> None:
        require_extra("deepspeed")
        import deepspeed

        self._device = next(module.parameters()).device
        self._sharded_copy = copy.deepcopy(module.cpu()).to(self._device)
        super().__init__(self._sharded_copy, config)
        self.module = module
        self.shard_count = distributed.get_world_size()
        self._synced_step = 0
        # DeepSpeed averages gradients over ranks, and `Optimizer` sums them. Adam is invariant to
        # that scale except for `eps` and the clipping threshold.
        (adamw,) = self._optimizers
        for group in adamw.param_groups:
            group["eps"] /= self.shard_count
        deepspeed_config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": config.gradient_clip / self.shard_count,
            "zero_optimization": {"stage": config.zero, "reduce_bucket_size": 1 << 24},
            "log_level": "error",
        }
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._engine, *_ = deepspeed.initialize(
            model=_ShardedModule(self._sharded_copy), optimizer=adamw, config=deepspeed_config
        )
        self._optimizers = [self._engine.optimizer]

    def accumulate_gradients[T](
        self, micro_batches: Sequence[T], compute_loss: Callable[[M, T], LossOutput]
    ) -> dict[str, float]:
        count = len(micro_batches)
        counts = distributed.all_gather_list([count])
        if not min(counts):
            raise InputError(f"With zero, a batch needs a scene for each of {len(counts)} ranks.")
        self.module.cpu()
        outputs = []
        # Ranks with fewer than `max(counts)` micro-batches run zero-loss passes, so that all ranks
        # issue the same collectives.
        for index in range(max(counts)):
            micro_batch = micro_batches[index % count]
            outputs.append(self._engine(compute_loss, self._sharded_copy, micro_batch))
            self._engine.backward(outputs[-1]["loss"] * (index < count))
        return all_reduce_metrics(outputs[:count])

    def _apply_gradients(self) -> float:
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        # DeepSpeed reports a non-finite norm as -1.
        is_finite = norm >= 0 and self._engine.was_step_applied()
        return norm * self.shard_count if is_finite else math.nan

    @torch.no_grad()
    def sync_weights(self) -> None:
        """Move `module` back to its device, and gather the trained weights into it."""
        from deepspeed.utils import safe_get_full_fp32_param

        self.module.to(self._device)
        if self._synced_step != self.global_step:
            parameters = (p for p in self.module.parameters() if p.requires_grad)
            for parameter, shard in zip(parameters, self._parameters, strict=True):
                parameter.copy_(safe_get_full_fp32_param(shard))
            self._synced_step = self.global_step

    def save_state(self, shard_directory: Path) -> dict[str, Any]:
        """Write DeepSpeed's checkpoint to `shard_directory`, and return the step count."""
        self._engine.save_checkpoint(
            shard_directory, "zero", save_latest=False, exclude_frozen_parameters=True
        )
        return {"steps": self.global_step}

    def load_state(self, state: dict[str, Any], shard_directory: Path) -> None:
        self._engine.load_checkpoint(shard_directory, "zero", load_module_strict=False)
        self.global_step = state["steps"]
