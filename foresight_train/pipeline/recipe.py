"""The recipe, which configures every training stage, and its YAML loader."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from foresight_train.benchmark.config import EvalConfig
from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Precision
from foresight_train.models.tiny import TinyModelConfig
from foresight_train.oracle.candidates import CandidateGenerationConfig
from foresight_train.oracle.critique_examples import OracleConfig
from foresight_train.reward.trainer import RewardTrainingConfig
from foresight_train.sft.trainer import OnPolicySftConfig, SftConfig
from foresight_train.training.config import TrainingConfig
from foresight_train.utils.config import (
    Config,
    apply_overrides,
    merge_dicts,
    read_yaml,
    validate_record,
)
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import find_bundled_file
from foresight_train.world.simulate import WorldConfig

logger = logging.getLogger(__name__)

TINY_MODEL_NAME = "tiny"
EXPERIMENT_KEYS = "reward_study", "world_study", "drive", "ticket", "dart", "pdp", "expo", "trained"
"""Keys of a recipe file that configure experiments. The training stages do not read them."""


class Recipe(Config):
    """The configuration of every stage, from the dataset to the evaluation."""

    data: Path | None = None
    """Dataset directory."""
    world: WorldConfig | None = None
    """Scenes to simulate in the built-in world if `data` is not set."""
    model: str = "Qwen/Qwen3-VL-2B-Instruct"
    """Hub name, model directory, or `tiny` for a small randomly initialized Qwen3-VL."""
    tiny: TinyModelConfig = TinyModelConfig()
    """Architecture of the model if `model` is `tiny`."""
    format: EpisodeFormat = EpisodeFormat()
    """Prompts and image settings, which are saved with each checkpoint."""
    precision: Precision = "auto"
    """Floating-point precision of training and generation."""
    tuning: FinetuningConfig = FinetuningConfig()
    """Trainable parameters and gradient checkpointing, for every training stage."""
    save_seconds: NonNegativeFloat = 300
    """Interval between the training checkpoints from which an interrupted stage resumes."""
    wandb: str | None = None
    """Weights & Biases project that also receives the metrics of each step."""
    critiques: Path | None = None
    """File of oracle critiques. By default, the run generates scripted critiques."""
    oracle: OracleConfig = OracleConfig()
    """Generation of scripted critiques."""
    warmup: TrainingConfig | None = None
    """Auxiliary question-answering pretraining before SFT."""
    sft: SftConfig = SftConfig()
    """Supervised fine-tuning on the plan, critique and refine turns."""
    practice: OnPolicySftConfig | None = None
    """On-policy SFT after `sft`, with scripted critiques of the model's sampled plans."""
    rankings: str | None = None
    """SQLite file or database URL. Defaults to rankings.db in the output directory."""
    proposals: CandidateGenerationConfig = CandidateGenerationConfig()
    """Generation of candidate plans for ranking."""
    reward: RewardTrainingConfig = RewardTrainingConfig()
    """Reward model training."""
    grpo: GrpoConfig = GrpoConfig()
    """GRPO training."""
    runner: Literal["local", "verl"] = "local"
    """GRPO implementation: the built-in trainer, or verl on Ray."""
    verl: VerlConfig = VerlConfig()
    """Devices and cluster if `runner` is `verl`."""
    eval: EvalConfig = EvalConfig()
    """Final evaluation. GRPO validation uses its `sampling`, `refinements` and `batch_size`."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_unconstrained_on_verl(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("runner") == "verl":
            return merge_dicts({"grpo": {"sampling": {"constrained": False}}}, values)
        return values

    @model_validator(mode="after")
    def _check_verl_support(self) -> Self:
        if self.runner == "local":
            return self
        if self.grpo.sampling.constrained:
            raise ValueError(
                "verl needs unconstrained decoding: set grpo.sampling.constrained=false"
            )
        if self.grpo.optimiser != "adamw":
            raise ValueError("verl shards weight matrices, so it needs grpo.optimiser=adamw")
        if self.verl.nodes > 1 and not self.verl.cluster:
            raise ValueError("multiple nodes need verl.cluster, the address of a Ray cluster")
        if self.wandb and self.verl.isolate and not self.verl.cluster:
            raise ValueError("wandb needs the network: set verl.isolate=false")
        return self


def _read_recipe_file(name_or_path: str | Path, descendants: Sequence[Path] = ()) -> dict[str, Any]:
    """Read a recipe file and merge it over the recipe that its `extends` key names."""
    path = find_bundled_file(name_or_path, "recipes", "recipe").resolve()
    if path in descendants:
        raise InputError(f"The recipe {path} extends itself.")
    values = read_yaml(path)
    if (base := values.pop("extends", None)) is None:
        return values
    sibling_path = path.parent / str(base)
    base_source = sibling_path if sibling_path.is_file() else str(base)
    return merge_dicts(_read_recipe_file(base_source, [*descendants, path]), values)


def read_recipe_values(name_or_path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return a recipe's unvalidated values after `overrides`, without null experiment keys."""
    values = apply_overrides(_read_recipe_file(name_or_path), overrides)
    return {k: v for k, v in values.items() if v is not None or k not in EXPERIMENT_KEYS}


def validate_recipe[R: Recipe](
    recipe_class: type[R], values: dict[str, Any], source: str | Path
) -> R:
    """Validate `values` as a `recipe_class`. Error messages name the recipe `source`."""
    recipe = validate_record(recipe_class, values, f"Recipe {source}")
    has_frozen_weights = recipe.tuning.lora_rank or not recipe.tuning.train_vision
    if recipe.model == TINY_MODEL_NAME and has_frozen_weights:
        raise InputError(
            "The tiny model starts from random weights, so all of them must train: "
            "set tuning.lora_rank=0 and tuning.train_vision=true."
        )
    return recipe


def load_recipe(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load the training configuration of a recipe, ignoring its `EXPERIMENT_KEYS`.

    Args:
        name_or_path: The name of a bundled recipe, or a YAML file.
        overrides: Assignments of the form `section.key=value`.

    Raises:
        InputError: The recipe does not exist, or has an unknown key or an invalid value.
    """
    values = read_recipe_values(name_or_path, overrides)
    if ignored_keys := [key for key in EXPERIMENT_KEYS if values.pop(key, None) is not None]:
        logger.warning("Ignoring the recipe's experiment settings: %s.", ", ".join(ignored_keys))
    return validate_recipe(Recipe, values, name_or_path)
