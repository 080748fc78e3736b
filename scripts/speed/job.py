"""The inputs that both sides of a row share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.options import Precision, Sampling
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import NUM_HISTORY_FRAMES, Scene
from foresight_train.utils.config import Config

SMOLVLM_MODEL_ID = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
LORA_RANK = 16
NUM_EPOCHS = 3


class Side(NamedTuple):
    """One side of a row: the function to time, and the configuration to report with it."""

    run: Callable[[], object]
    config: dict[str, Any]


class LongFormat(EpisodeFormat):
    """A format that allows twice as many frames as a dataset stores."""

    frames: int = Field(NUM_HISTORY_FRAMES, ge=1, le=2 * NUM_HISTORY_FRAMES)
    """The number of history frames in the first prompt."""


class Job(Config):
    """One row's inputs. They are passed to each side's process as a JSON file."""

    row: str
    """The row's name."""
    model: str
    """A model directory or hub name."""
    data: Path
    """The dataset's directory."""
    scratch_directory: Path
    """A temporary directory that both sides share."""
    format: LongFormat
    """The prompts, the frame count and the image size."""
    scene_count: int
    """The number of scenes to process."""
    group_size: int
    """The number of completions for each scene in GRPO."""
    bf16: bool
    """Compute in bfloat16 instead of float32."""
    on_gpu: bool
    """Run on CUDA."""

    @cached_property
    def all_scenes(self) -> list[Scene]:
        return SceneSet(self.data).scenes

    @property
    def precision(self) -> Precision:
        return "bf16" if self.bf16 else "fp32"

    def select_scenes(self) -> list[Scene]:
        """Return `scene_count` scenes, preferring four distinct frames and then distinct logs."""
        last = {scene.episode: scene for scene in self.all_scenes}
        ranked = sorted((*last.values(), *self.all_scenes), key=lambda s: -len(set(s.history)))
        stream = cycle(dict.fromkeys(ranked))
        scenes = list(islice(stream, self.scene_count))
        if self.format.frames <= NUM_HISTORY_FRAMES:
            return scenes
        # A scene stores only NUM_HISTORY_FRAMES frames, so the older ones come from other scenes.
        return [replace(scene, history=next(stream).history + scene.history) for scene in scenes]

    def build_sampling(self, **options: Any) -> Sampling:
        """Return `Sampling(**options)`, with CUDA graphs on a GPU."""
        return Sampling(cuda_graphs=self.on_gpu, **options)
