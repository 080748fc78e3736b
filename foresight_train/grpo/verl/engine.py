"""verl's FSDP engine, with the prefix tree and the local runner's optimizer and schedule."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, distributed, nn
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.utils import postprocess_batch_func

from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.verl.prefix_tree import partition_micro_batches
from foresight_train.grpo.verl.sharded_vlm import ShardedVlm
from foresight_train.grpo.verl.worker_config import ENGINE_VENDOR
from foresight_train.models.linear import fuse_linear_layers
from foresight_train.models.manifest import read_model_manifest
from foresight_train.models.tree.tokens import TokenNode
from foresight_train.training.config import create_adamw

# Where TRL is installed, verl patches a class that TRL no longer has, and fails.
sys.modules.setdefault("trl", None)  # type: ignore[arg-type]


@EngineRegistry.register("language_model", "fsdp2", ["cpu", "cuda"], ENGINE_VENDOR)
class PrefixTreeFsdpEngine(FSDPEngineWithLMHead):
    """Registered through verl's engine registry, under our own vendor name."""

    engine_config: Any

    @property
    def _grpo_config(self) -> GrpoConfig:
        text = self.optimizer_config.override_optimizer_config["grpo_config"]
        return GrpoConfig.model_validate_json(text)

    def _build_module(self) -> Any:
        model = super()._build_module()
        if not self.engine_config.forward_only:
            # verl has a setting for this, which nothing reads.
            train_vision = self.optimizer_config.override_optimizer_config["train_vision"]
            model.model.visual.requires_grad_(train_vision)
        manifest = read_model_manifest(self.model_config.local_path)
        assert manifest
        self._vlm = ShardedVlm(model, self.model_config.processor, manifest.format)
        # FSDP gathers the outermost weights only inside the model's own `forward`.
        model.forward = lambda *, compute, **_: compute()
        return model

    def _build_fsdp_module(self, module: nn.Module) -> Any:
        config = self.engine_config
        fuse_linear_layers(module)
        if get_device_name() == "cpu":
            # verl would offload the reference model to pinned memory, which needs a GPU.
            self.engine_config = replace(config, forward_only=False)
        sharded = super()._build_fsdp_module(module)
        self.engine_config, self._vlm.dtype = config, self._autocast_dtype
        return sharded

    def _build_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        return create_adamw(module, self._grpo_config)

    def _build_lr_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        config = self._grpo_config
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: config.compute_learning_rate(step) / config.learning_rate
        )

    def _partition_rows(self, data: TensorDict, last_nodes: list[TokenNode]) -> list[list[int]]:
        """Split micro-batches until all ranks, which have equal row counts, have equally many."""
        micro_batches = partition_micro_batches(last_nodes, data["max_token_len_per_gpu"])
        max_count = torch.tensor(len(micro_batches), device=get_device_id())
        distributed.all_reduce(max_count, distributed.ReduceOp.MAX, self.get_data_parallel_group())
        while len(micro_batches) < max_count:
            largest = max(micro_batches, key=len)
            micro_batches.append([largest.pop()])
        return micro_batches

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable[..., Any], forward_only: bool = False
    ) -> Any:
        """Keep a scene's rows together, which verl's method scatters to balance their lengths."""
        token_count = data["loss_mask"].sum().to(get_device_id())
        distributed.all_reduce(token_count, group=self.get_data_parallel_group())
        tensordict_utils.assign_non_tensor(
            data,
            batch_num_tokens=token_count.item(),
            dp_size=self.get_data_parallel_size(),
            use_dynamic_bsz=True,  # Only then are the outputs put back in the rows' order.
        )
        last_nodes, outputs = self._vlm.build_prefix_trees(data), []
        micro_batches = self._partition_rows(data, last_nodes)
        for row_indices in micro_batches:
            self._last_nodes = [last_nodes[row] for row in row_indices]
            rows = tensordict_utils.index_select_tensor_dict(data, row_indices)
            is_last = row_indices is micro_batches[-1]
            sync_context = self._gradient_sync_context(is_last_micro_batch=is_last)
            with (
                torch.set_grad_enabled(not forward_only),
                nullcontext() if forward_only else sync_context,
            ):
                loss, output = self.forward_step(rows, loss_function, forward_only)
                if not forward_only:
                    loss.backward()
                    del output["model_output"]
            outputs.append(output)
        return postprocess_batch_func(outputs, micro_batches, data)

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], Tensor]:
        """Return the inputs, and the indices that predict loss tokens in the concatenated rows."""
        offsets = micro_batch["input_ids"].offsets().tolist()
        masks = micro_batch["loss_mask"].unbind()
        indices = [
            mask.nonzero()[:, 0].cpu() + (end - start - len(mask) - 1)
            for mask, start, end in zip(masks, offsets, offsets[1:], strict=False)
        ]
        flat_indices = torch.cat(
            [row + start for row, start in zip(indices, offsets, strict=False)]
        )
        # FSDP would copy nodes that were arguments, and each row would get a tree of its own.
        compute = partial(
            self._vlm.compute_logits_at_indices, self._last_nodes, [row.tolist() for row in indices]
        )
        return {"compute": compute}, flat_indices

    def prepare_model_outputs(
        self, output: Tensor, output_args: Tensor, micro_batch: TensorDict, **_: Any
    ) -> dict[str, Tensor]:
        """Tokens that carry no loss get no logits, and a value of 0."""
        ids, indices = micro_batch["input_ids"], output_args.to(output.device)
        log_probs = (output.float() / micro_batch["temperature"]).log_softmax(-1)
        outputs = {"log_probs": log_probs.gather(1, ids.values()[indices + 1, None])[:, 0]}
        if tensordict_utils.get_non_tensor_data(micro_batch, "calculate_entropy", False):
            outputs["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
        zeros = log_probs.new_zeros(len(ids.values()))
        return {
            name: torch.nested.nested_tensor_from_jagged(
                zeros.index_copy(0, indices, values), ids.offsets()
            )
            for name, values in outputs.items()
        }
