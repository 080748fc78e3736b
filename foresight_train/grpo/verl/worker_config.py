"""The names and settings that the driver shares with verl's workers."""

from pathlib import Path
from typing import Any

from numpy.random import SeedSequence

from foresight_train.grpo.config import GrpoConfig
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.options import Sampling
from foresight_train.utils.config import Config

AGENT_LOOP_NAME = "foresight_episode"
CPU_ROLLOUT_NAME = "foresight_cpu"
CPU_RESOURCE_NAME = "foresight_cpu_rank"
ENGINE_VENDOR = "foresight"


class WorkerConfig(Config):
    """What an agent loop worker needs to build prompts. It is passed as a JSON file."""

    data: Path
    model_directory: Path
    """The starting model, as full weights."""
    format: EpisodeFormat
    image_placeholder_text: str
    grpo: GrpoConfig


def build_sampling_params(
    sampling: Sampling, eos_token_id: int, seed: SeedSequence, on_cpu: bool
) -> dict[str, Any]:
    """Return vLLM's SamplingParams fields. The CPU server gets `seed` as it is."""
    return {
        "temperature": sampling.temperature,
        "top_p": 1.0,
        "top_k": -1,
        "max_tokens": sampling.max_tokens,
        "stop_token_ids": [eos_token_id],
        "logprobs": True,
        "seed": seed if on_cpu else int(seed.generate_state(1)[0]),
    }
