"""verl's rollout on a CPU: the local sampler behind a token-in, token-out server."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from PIL import Image
from verl.workers.rollout import base, replica

from foresight_train.grpo.verl.worker_config import CPU_ROLLOUT_NAME
from foresight_train.loop.messages import ImageRef
from foresight_train.models import checkpoint
from foresight_train.models.options import Precision, Sampling
from foresight_train.models.tree.sampler import SamplingRequest, open_sampler
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode
from foresight_train.scenes.frame import Frame

_MAX_BATCH_SIZE = 256
_BATCH_WAIT_SECONDS = 0.05


def _get_server_name(rank: int) -> str:
    return f"{CPU_ROLLOUT_NAME}_{rank}"


class CpuRolloutServer:
    """Requests that arrive together are sampled together, and equal prompts are prefilled once."""

    def __init__(self, model_directory: str, dtype: str) -> None:
        precision: Precision = "bf16" if dtype == "bfloat16" else "fp32"
        self._vlm = checkpoint.load(Path(model_directory), precision=precision).vlm
        self._version = 0
        self._queue: list[tuple[TokenNode, dict[str, Any]]] = []
        self._completions: dict[TokenNode, TokenizedCompletion] = {}

    def load_weights(self, weights: dict[str, torch.Tensor], version: int) -> None:
        self._vlm.load_weights(weights)
        self._version = version

    def _sample_next_batch(self) -> None:
        batch, self._queue = self._queue[:_MAX_BATCH_SIZE], self._queue[_MAX_BATCH_SIZE:]
        prompts: dict[object, TokenNode] = {}
        requests = [
            SamplingRequest(
                prompts.setdefault((*node.token_ids, *node.images), node), "", params["seed"]
            )
            for node, params in batch
        ]
        options = {key: batch[0][1][key] for key in ("temperature", "max_tokens")}
        with open_sampler(self._vlm, Sampling(constrained=False, **options)) as sampler:
            completions = sampler.sample_completions(requests)
        self._completions.update(zip((node for node, _ in batch), completions, strict=True))

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: Sequence[Image.Image],
        **_: Any,
    ) -> replica.TokenOutput:
        images = [
            ImageRef(Frame.from_pixels(np.asarray(image)), image.size) for image in image_data
        ]
        prompt = self._vlm.chat_encoder.create_node(prompt_ids, images)
        self._queue.append((prompt, sampling_params))
        await asyncio.sleep(_BATCH_WAIT_SECONDS)
        while prompt not in self._completions:
            self._sample_next_batch()
        completion = self._completions.pop(prompt)
        return replica.TokenOutput(
            token_ids=completion.node.token_ids,
            log_probs=completion.log_probs,
            extra_fields={"global_steps": self._version},
        )


class CpuRolloutReplica(replica.RolloutReplica):
    """The trainer's handle on a server. It lists no servers, so there are none to put to sleep."""

    async def launch_servers(self) -> None:
        self._server_address = _get_server_name(self.replica_rank)
        actor = ray.remote(CpuRolloutServer).options(name=self._server_address, num_cpus=0)
        self._server_handle = actor.remote(self.model_config.path, self.config.dtype)


class CpuServerAdapter(base.BaseRollout):
    """A training rank's handle on its server, whose weights never leave memory."""

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], **kwargs: Any
    ) -> None:
        server = ray.get_actor(_get_server_name(torch.distributed.get_rank()))
        copies = {name: weight.detach().clone() for name, weight in weights}
        await server.load_weights.remote(copies, kwargs["global_steps"])

    async def resume(self, tags: list[str]) -> None:
        return None

    async def release(self) -> None:
        return None


replica.RolloutReplicaRegistry.register(CPU_ROLLOUT_NAME, lambda: CpuRolloutReplica)
base._ROLLOUT_REGISTRY[CPU_ROLLOUT_NAME, "async"] = f"{__name__}.{CpuServerAdapter.__name__}"
