"""Translating a GRPO job into verl's trainer configuration."""

from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config

from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.loss import CLIP_RATIO_C
from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.grpo.verl.worker_config import AGENT_LOOP_NAME, CPU_ROLLOUT_NAME
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.vlm import Vlm
from foresight_train.utils.errors import InputError

WORKER_CONFIG_FILENAME, MODEL_DIRECTORY_NAME = "worker.json", "start"


def build_verl_config(
    vlm: Vlm,
    grpo: GrpoConfig,
    verl: VerlConfig,
    tuning: FinetuningConfig,
    scratch_directory: Path,
    max_length: int,
) -> DictConfig:
    """Return verl's validated configuration.

    Args:
        scratch_directory: Holds the starting model and the `WorkerConfig` file.
        max_length: The maximum number of tokens in an episode.
    """
    on_cpu, bf16 = verl.device == "cpu", vlm.dtype == torch.bfloat16
    mixed_precision = {"param_dtype": "bf16" if bf16 else "fp32"}
    fsdp = {"mixed_precision": mixed_precision, "use_torch_compile": False}
    model = {
        "path": str(scratch_directory / MODEL_DIRECTORY_NAME),
        # The defaults need flash-attn, which has no wheel to pin.
        "override_config": {"attn_implementation": "sdpa"},
        "use_remove_padding": False,
        "use_fused_kernels": False,
        "enable_gradient_checkpointing": tuning.activation_checkpointing,
        "lora_rank": tuning.lora_rank,
        "lora_alpha": tuning.lora_alpha,
        "target_modules": vlm.family.lora_target_regex,
        "lora": {"merge": True},
    }
    optimizer = {"grpo_config": grpo.model_dump_json(), "train_vision": tuning.train_vision}
    actor = {
        "strategy": "fsdp2",
        "fsdp_config": fsdp,
        "ppo_mini_batch_size": 1,
        "ppo_max_token_len_per_gpu": max(grpo.micro_batch_tokens, max_length),
        **dict.fromkeys(["clip_ratio", "clip_ratio_low", "clip_ratio_high"], grpo.clip),
        "clip_ratio_c": CLIP_RATIO_C,
        "use_kl_loss": bool(grpo.kl),
        "kl_loss_coef": grpo.kl,
        "optim": {"clip_grad": grpo.gradient_clip, "override_optimizer_config": optimizer},
        "checkpoint": {"save_contents": ["model", "optimizer", "extra", "hf_model"]},
    }
    worker_count = 1 if on_cpu else verl.nodes * verl.ranks_per_node
    rollout = {
        "name": CPU_ROLLOUT_NAME if on_cpu else "vllm",
        "dtype": "bfloat16" if bf16 else "float32",
        "temperature": grpo.sampling.temperature,
        "tensor_model_parallel_size": 1,
        "gpu_memory_utilization": verl.rollout_memory,
        "max_model_len": max_length,
        "limit_images": vlm.format.frames + grpo.refinements,
        "agent": {"default_agent_loop": AGENT_LOOP_NAME, "num_workers": worker_count},
        # That check covers verl's own way of joining turns, which our agent loop does not use.
        "multi_turn": {"tokenization_sanity_check_mode": "disable"},
    }
    workers = {"model": model, "actor": actor, "rollout": rollout, "ref": {"fsdp_config": fsdp}}
    storage = {"SimpleStorage": {"num_data_storage_units": verl.nodes}}
    values: dict[str, Any] = {
        "foresight_job": str(scratch_directory / WORKER_CONFIG_FILENAME),
        "actor_rollout_ref": workers,
        "algorithm": {"adv_estimator": "grpo"},
        "data": {"train_batch_size": grpo.batch_size},
        "reward": {"num_workers": 0},
        "transfer_queue": {"enable": True, "backend": storage},
        "trainer": {
            "device": verl.device,
            "nnodes": verl.nodes,
            "n_gpus_per_node": verl.ranks_per_node,
            "logger": [],
            "resume_mode": "disable",
            "v1": {"sampler": {"poll_interval": 0.05}},
        },
    }
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer")
    OmegaConf.set_struct(config, False)
    config.merge_with(values)
    OmegaConf.set_struct(config, True)
    try:
        config.merge_with(verl.overrides)
        validate_config(config, need_reference_policy(config), need_critic(config))
        OmegaConf.resolve(config)
    except (OmegaConfBaseException, AssertionError, ValueError) as error:
        raise InputError(f"verl refuses its settings: {error}") from None
    return config
