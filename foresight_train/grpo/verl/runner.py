"""GRPO steps on verl's trainer, with our batches, rewards and advantages."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
import transfer_queue
from omegaconf import DictConfig
from safetensors.torch import load_file
from tensordict import TensorDict
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.skip import SkipManager

from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.trainer import (
    Metrics,
    SeededSceneBatch,
    compute_advantages,
    log_episode_images,
    score_trees,
)
from foresight_train.grpo.verl.rows import deserialize_tree, iter_training_sequences
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.vlm import Vlm
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.scene import Scene
from foresight_train.training.config import TrainingConfig, check_finite_metrics
from foresight_train.training.metrics import MetricsLogger

_TreeAdvantages = list[list[list[float]]]
"""Indexed by scene, training sequence and response token."""
_AdvantageFunction = Callable[[list[Any]], tuple[_TreeAdvantages, Metrics]]


class _Trainer(PPOTrainerSync):
    """Takes one update on each batch that it is given, instead of reading a dataloader."""

    def initialize_workers(self) -> None:
        self.init()
        SkipManager.init(self.config)
        self.curr_step_profile = False
        self.agent_loop_manager = AgentLoopManagerTQ.create(
            config=self.config,
            llm_client=self.get_llm_client(),
            reward_loop_worker_handles=self.get_reward_handles(),
        )

    def run_training_step(
        self, step: int, batch: SeededSceneBatch, advantage_function: _AdvantageFunction
    ) -> dict[str, Any]:
        self.global_steps, self._batch, self._advantage_function = step, batch, advantage_function
        self.config.data.train_batch_size = len(batch)
        # Rollout servers sleep between steps, which leaves their memory to validation.
        self.checkpoint_manager.update_weights(step - 1)
        metrics: dict[str, Any] = {}
        self.prepare_step()
        trained = self._step_once(metrics, {}, len(batch))
        transfer_queue.kv_clear(keys=trained.keys, partition_id=trained.partition_id)
        return metrics

    def on_init_end(self) -> None:
        return None

    def _init_dataloader(self) -> None:
        return None

    def _next_train_batch(self, num_prompts: int | None = None) -> TensorDict:
        self._uids = [uuid4().hex for _ in self._batch]
        scenes = [json.dumps([s.id, seed.entropy, seed.spawn_key]) for s, seed in self._batch]
        columns = {"uid": self._uids, "scene": scenes, "index": range(len(scenes))}
        prompts = tensordict_utils.get_tensordict(
            {name: np.array(column, dtype=object) for name, column in columns.items()}
        )
        tensordict_utils.assign_non_tensor_data(prompts, "global_steps", self.global_steps)
        return prompts

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        return dp_size

    def _balance_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep a scene's rows adjacent, because they share their prefix only within one rank."""
        batch = super()._balance_batch(batch, *args, **kwargs)
        batch.reorder(sorted(range(len(batch)), key=batch.keys.__getitem__))
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        self.config.actor_rollout_ref.actor.ppo_mini_batch_size = len(batch)
        return super()._update_actor(batch, metrics)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        def get_fields(keys: list[str], *fields: str) -> TensorDict:
            return transfer_queue.kv_batch_get(keys, batch.partition_id, list(fields))

        first_keys = [f"{uid}_0_0" for uid in self._uids]
        if failed := set(first_keys) - set(batch.keys):
            raise RuntimeError(f"The rollouts of {len(failed)} scenes failed.")
        extras = get_fields(first_keys, "extra_fields")["extra_fields"]
        trees, tree_metrics = self._advantage_function([json.loads(e["tree"]) for e in extras])
        by_key = {
            f"{uid}_0_{index}": sequence
            for uid, tree in zip(self._uids, trees, strict=True)
            for index, sequence in enumerate(tree)
        }
        # verl pads the batch with rows whose one response token is masked.
        values = [
            torch.tensor([0] if tag.get("is_padding") else by_key[key], dtype=torch.float32)
            for key, tag in zip(batch.keys, batch.tags, strict=True)
        ]
        advantages = torch.nested.as_nested_tensor(values, layout=torch.jagged)
        rows = get_fields(batch.keys, "response_mask", "rollout_log_probs", "old_log_probs")
        rows = rows.to_padded_tensor()
        gaps = (rows["old_log_probs"] - rows["rollout_log_probs"])[rows["response_mask"].bool()]
        metrics["foresight"] = tree_metrics | {"sampler_gap": gaps.abs().mean().item()}
        fields = TensorDict({"advantages": advantages}, batch_size=len(batch))
        return transfer_queue.kv_batch_put(batch.keys, batch.partition_id, fields=fields)


class VerlGrpoRunner:
    """A `GrpoRunner` that is also its own `TrainingEngine`. Ray must be running.

    verl trains its own copy of the model, and `sync_weights` copies the weights into `vlm`.
    Every node must be able to write to `scratch_directory`.
    """

    def __init__(
        self,
        vlm: Vlm,
        reward_model: RewardModel | None,
        config: GrpoConfig,
        verl_config: DictConfig,
        scratch_directory: Path,
        log: MetricsLogger,
    ) -> None:
        self._vlm, self._reward_model, self._config, self._log = vlm, reward_model, config, log
        self.engine, self._scratch_directory = self, scratch_directory
        self.training_config: TrainingConfig = config
        self.global_step = self._synced_step = 0
        self.shard_count = verl_config.trainer.nnodes * verl_config.trainer.n_gpus_per_node
        self._trainer = _Trainer(verl_config)
        self._trainer.initialize_workers()

    def _compute_sequence_advantages(
        self, scenes: list[Scene], serialized_trees: list[Any]
    ) -> tuple[_TreeAdvantages, Metrics]:
        config = self._config
        roots = [RolloutNode.from_scene(self._vlm, scene, config.refinements) for scene in scenes]
        for root, serialized in zip(roots, serialized_trees, strict=True):
            deserialize_tree(root, serialized)
        log_episode_images(self._log, self.global_step, scenes, roots)
        rewards, reward_metrics = score_trees(scenes, roots, self._reward_model, config)
        trees, rollout_metrics = compute_advantages(scenes, roots, rewards, config)
        advantages = {tokens: values.tolist() for tree in trees for tokens, values in tree.items()}
        return [
            [row.scatter_values(advantages.__getitem__) for row in iter_training_sequences(root)]
            for root in roots
        ], rollout_metrics | reward_metrics

    def accumulate_gradients(self, batch: SeededSceneBatch) -> Metrics:
        """Take a whole step, because verl also applies the gradient."""
        function = partial(self._compute_sequence_advantages, [scene for scene, _ in batch])
        metrics = self._trainer.run_training_step(self.global_step + 1, batch, function)
        verl_names = {"loss": "actor/loss", "gradient_norm": "actor/grad_norm"}
        verl_names |= {"kl": "actor/kl_loss"} if self._config.kl else {}
        self._gradient_norm = float(metrics["actor/grad_norm"])
        return {name: float(metrics[key]) for name, key in verl_names.items()} | metrics[
            "foresight"
        ]

    def step(self, loss: float) -> Metrics:
        self.global_step += 1
        check_finite_metrics(self.global_step, loss, self._gradient_norm)
        return {"learning_rate": self._config.compute_learning_rate(self.global_step - 1)}

    def sync_weights(self) -> None:
        if self._synced_step == self.global_step:
            return
        with tempfile.TemporaryDirectory(dir=self._scratch_directory) as directory:
            self.save_state(Path(directory))
            files = Path(directory, "huggingface").glob("*.safetensors")
            self._vlm.load_weights({k: v for file in files for k, v in load_file(file).items()})
        self._synced_step = self.global_step

    def save_state(self, shard_directory: Path) -> dict[str, Any]:
        self._trainer.actor_rollout_wg.save_checkpoint(str(shard_directory), None, self.global_step)
        return {"steps": self.global_step}

    def load_state(self, state: dict[str, Any], shard_directory: Path) -> None:
        self._trainer.actor_rollout_wg.load_checkpoint(str(shard_directory))
        self.global_step = state["steps"]
