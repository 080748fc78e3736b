"""The row verl-update: an engine's log-probabilities and update for a group. No Ray is started."""

import os
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.grpo.verl.worker_config import ENGINE_VENDOR
from foresight_train.loop.episode import Episode
from foresight_train.models.checkpoint import load_on_meta_device
from foresight_train.models.finetuning import FinetuningConfig
from speed import stock
from speed.job import LORA_RANK, Job, Side
from speed.training import STEP_COMPLETION_LENGTH

_MICRO_BATCH_TOKENS = 8192


def _build_batch(job: Job) -> Any:
    from tensordict import NonTensorStack, TensorDict
    from verl.utils.tensordict_utils import nested_tensor_from_tensor_list as nested

    (model, processor), rng, rows = stock.load_model(job), np.random.default_rng(0), []
    for scene in job.select_scenes():
        chat = Episode.from_scene(scene, job.format).build_chat_messages()
        inputs = stock.encode_chats(processor, [chat])
        images = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        for response in torch.tensor(
            rng.integers(20, 250, (job.group_size, STEP_COMPLETION_LENGTH))
        ):
            ids = torch.cat([inputs.input_ids[0], response])
            token_types = (ids == model.config.image_token_id).int()[None]
            axes, _ = model.model.get_rope_index(ids[None], token_types, inputs.image_grid_thw)
            row = {
                "input_ids": ids,
                "prompts": inputs.input_ids[0],
                "responses": response,
                "position_ids": torch.cat([torch.arange(len(ids))[None], axes[:, 0]]),
                "advantages": torch.full(response.shape, rng.normal()),
                **dict.fromkeys(["loss_mask", "response_mask"], torch.ones_like(response)),
            }
            rows.append((row, images))
    columns = {name: nested([row[name] for row, _ in rows]) for name in rows[0][0]}
    image_inputs = NonTensorStack.from_list([images for _, images in rows])
    return TensorDict(columns | {"multi_modal_inputs": image_inputs}, len(rows))


def prepare_update(job: Job, is_ours: bool, lora_rank: int = LORA_RANK) -> Side:
    """Build our engine or verl's. `Side.run` returns the log-probabilities and gradient norm."""
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VERL_ENGINE_VENDOR=ENGINE_VENDOR
    )
    if not torch.distributed.is_initialized():
        backend, store = None if job.on_gpu else "gloo", torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, world_size=1, rank=0, store=store)
    for plugin in ["cpu_platform"] * (not job.on_gpu) + ["positions"]:
        import_module(f"foresight_train.grpo.verl.{plugin}")
    from verl.utils import tensordict_utils
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine import FSDPEngineWithLMHead
    from verl.workers.utils.losses import ppo_loss
    from verl.workers.utils.padding import response_from_nested

    from foresight_train.grpo.verl.engine import PrefixTreeFsdpEngine
    from foresight_train.grpo.verl.trainer_config import build_verl_config

    tuning = FinetuningConfig(lora_rank=lora_rank, train_vision=not lora_rank)
    batch = _build_batch(job)
    vlm = load_on_meta_device(job.model, job.format, tuning, job.precision)
    overrides = {"actor_rollout_ref": {"model": {"path": job.model}}}
    verl = VerlConfig(device="cuda" if job.on_gpu else "cpu", overrides=overrides)
    config = build_verl_config(
        vlm, GrpoConfig(kl=0), verl, tuning, job.scratch_directory, _MICRO_BATCH_TOKENS
    ).actor_rollout_ref
    if not is_ours:
        config.actor.optim.override_optimizer_config = None
    actor, model = map(omega_conf_to_dataclass, (config.actor, config.model))
    actor.engine.use_remove_padding = False
    torch.manual_seed(0)
    engine_class = PrefixTreeFsdpEngine if is_ours else FSDPEngineWithLMHead
    engine = engine_class(model, actor.engine, actor.optim, actor.checkpoint)
    engine.initialize()
    options = {
        "use_remove_padding": False,
        "use_dynamic_bsz": True,
        "max_token_len_per_gpu": _MICRO_BATCH_TOKENS,
        "temperature": 1.0,
        "global_batch_size": len(batch),
    }
    tensordict_utils.assign_non_tensor(batch, **options)

    def run_update() -> tuple[list[float], float]:
        with engine.eval_mode():
            log_probs = engine.infer_batch(batch)["model_output"]["log_probs"].cpu()
        batch["old_log_probs"] = response_from_nested(log_probs, batch["response_mask"])
        with engine.train_mode():
            metrics = engine.train_batch(batch, partial(ppo_loss, config=actor))["metrics"]
        return batch["old_log_probs"].values().tolist(), float(metrics["grad_norm"])

    return Side(run_update, options | {"engine": engine_class.__name__, "attention": "sdpa"})


prepare_update_ours = partial(prepare_update, is_ours=True)
prepare_update_peer = partial(prepare_update, is_ours=False)
