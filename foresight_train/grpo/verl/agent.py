"""The episode driver as a verl agent loop, which samples one scene's whole tree."""

import asyncio
import json
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from numpy.random import SeedSequence
from PIL import Image
from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopMetrics,
    AgentLoopOutput,
    register,
)

from foresight_train.grpo.verl.rows import build_completion, iter_training_sequences, serialize_tree
from foresight_train.grpo.verl.worker_config import (
    AGENT_LOOP_NAME,
    CPU_ROLLOUT_NAME,
    WorkerConfig,
    build_sampling_params,
)
from foresight_train.loop.episode import Episode
from foresight_train.models.backends.base import Completion, GenerationRequest
from foresight_train.models.chat import ChatEncoder
from foresight_train.models.rollout import RolloutNode, RolloutState
from foresight_train.models.tree.tokens import TokenNode
from foresight_train.scenes.dataset import SceneSet


class _WorkerContext:
    def __init__(self, config_path: str) -> None:
        self.config = WorkerConfig.model_validate_json(Path(config_path).read_bytes())
        self.scenes = {scene.id: scene for scene in SceneSet(self.config.data).scenes}
        processor = transformers.AutoProcessor.from_pretrained(self.config.model_directory)
        self.chat_encoder = ChatEncoder(processor, self.config.image_placeholder_text)
        kinds = "image", "video", "vision_start", "vision_end"
        self.placeholder_ids = {getattr(processor, f"{kind}_token_id") for kind in kinds}


_get_context = cache(_WorkerContext)


def _render_images(node: TokenNode) -> list[Image.Image]:
    images = (image for ancestor in node.get_path_from_root() for image in ancestor.images)
    return [Image.fromarray(image.render_pixels()) for image in images]


@register(AGENT_LOOP_NAME)
class EpisodeAgentLoop(AgentLoopBase):
    """Returns one output for each episode in the tree. The first also carries the whole tree."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        context = _get_context(self.config.foresight_job)
        config, encoder = context.config.grpo, context.chat_encoder
        extra_fields: dict[str, Any] = {"reward_extra_info": {}}
        on_cpu, get_images = self.rollout_config.name == CPU_ROLLOUT_NAME, cache(_render_images)

        async def generate(request: GenerationRequest) -> Completion:
            assert request.prompt
            eos_id = encoder.eos_token_id
            # One id for the scene keeps its requests on the server that has its prefix cached.
            output = await self.server_manager.generate(
                row["uid"],
                prompt_ids=request.prompt.get_full_token_ids(),
                sampling_params=build_sampling_params(
                    config.sampling, eos_id, request.seed, on_cpu
                ),
                image_data=get_images(request.prompt),
            )
            extra_fields.update({k: v for k, v in output.extra_fields.items() if "steps" in k})
            ids, log_probs = list(output.token_ids), list(output.log_probs)
            # A sampled image placeholder has no image, so the completion ends before it.
            if ends := [i for i, token in enumerate(ids) if token in context.placeholder_ids]:
                ids, log_probs = [*ids[: ends[0]], eos_id], log_probs[: ends[0]]
            return build_completion(encoder, request.prompt, ids, log_probs)

        scene_id, entropy, spawn_key = json.loads(row["scene"])
        scene, format = context.scenes[scene_id], context.config.format
        root = RolloutNode(Episode.from_scene(scene, format, config.refinements), encoder)
        seed = SeedSequence(entropy, spawn_key=spawn_key)
        state = RolloutState(root, seed, config.get_branching_factor)
        while state.is_open:
            requests = state.create_requests(format)
            state.add_completions(await asyncio.gather(*map(generate, requests)))
        tree = json.dumps(serialize_tree(root))
        return [
            AgentLoopOutput(
                prompt_ids=sequence.prompt_ids,
                response_ids=sequence.response_ids,
                response_mask=sequence.response_mask,
                response_logprobs=sequence.scatter_values(lambda tokens: tokens.log_probs),
                multi_modal_data={"images": _render_images(sequence.leaf.tokens.node)},
                num_turns=2 * len(sequence.leaf.episode.turns),
                metrics=AgentLoopMetrics(),
                # The trainer scores whole batches. A score here keeps verl from asking for one.
                reward_score=0.0,
                extra_fields=extra_fields | {"tree": "" if index else tree},
            )
            for index, sequence in enumerate(iter_training_sequences(root))
        ]
