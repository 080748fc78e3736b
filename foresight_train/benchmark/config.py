"""The configuration of an evaluation, and suites: YAML files that hold one."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from foresight_train.models.options import Sampling
from foresight_train.utils.config import Config, read_yaml
from foresight_train.utils.files import find_bundled_file

SplitChoice = Literal["train", "validation", "test", "all"]
Ablation = Literal["resample", "best-of-n", "shuffled", "empty", "oracle"]


class EvalConfig(Config):
    """Which scenes an evaluation scores, and how it samples from the models."""

    split: SplitChoice | None = None
    """The split to score. Defaults to a dataset's test split, or to every line of a file."""
    max_scenes: PositiveInt | None = None
    """Score at most this many scenes, evenly spaced over the split. Defaults to all."""
    refinements: int = Field(1, ge=0, le=8)
    """The maximum number of refinement rounds. Each number of rounds up to it gets a row."""
    sampling: Sampling = Sampling(temperature=0)
    """How completions are sampled. Defaults to greedy decoding."""
    batch_size: PositiveInt = 16
    """The number of scenes in each generation batch."""
    controls: tuple[Ablation, ...] = ()
    """Ablations of the critiques. Each adds a row for each model."""
    tolerance: float = Field(0.08, gt=0, lt=1)
    """The Hausdorff distance above which a plan has failed, and the critic should reject it."""
    allow_trained: bool = False
    """Allow scoring a model on episodes that are in its training data."""

    @model_validator(mode="after")
    def _check_ablations(self) -> Self:
        if {"resample", "best-of-n"} & set(self.controls) and not self.sampling.temperature:
            raise ValueError("resample and best-of-n need sampling.temperature > 0")
        if self.controls and not self.refinements:
            raise ValueError("controls are compared with refinement, so refinements cannot be 0")
        return self


def read_suite(name_or_file: str | Path) -> dict[str, Any]:
    """Return the `EvalConfig` values of a bundled suite or a YAML file."""
    return read_yaml(find_bundled_file(name_or_file, "eval/suites", "suite"))
