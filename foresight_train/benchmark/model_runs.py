"""The models to evaluate: their row names, the checks before generation, and their rollouts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foresight_train.benchmark.ablations import run_ablation
from foresight_train.benchmark.config import Ablation, EvalConfig
from foresight_train.benchmark.evaluation_run import EvaluationRun, get_predictions_after_rounds
from foresight_train.benchmark.scores import PlanScorer, Predictions
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.backends.cache import CompletionCache
from foresight_train.models.backends.cached import CachedBackend
from foresight_train.models.backends.sources import (
    check_endpoint_api_keys,
    has_weights,
    open_backend,
    strip_backend_prefix,
)
from foresight_train.models.manifest import TrainingDataFingerprint
from foresight_train.models.options import Precision
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError

logger = logging.getLogger(__name__)

ModelSource = str | Path
"""Any source that `open_backend` accepts."""


@dataclass(frozen=True)
class ModelSpec:
    """A named pair of planner and critic, with the ablations to run on it."""

    name: str
    planner: ModelSource
    critic: ModelSource
    ablations: tuple[Ablation, ...] = ()

    def get_round_row_names(self, refinements: int) -> list[str]:
        """Return the row name after 0 to `refinements` rounds: NAME-k0, NAME-k1, ..., NAME."""
        return [*(f"{self.name}-k{rounds}" for rounds in range(refinements)), self.name]

    @property
    def ablation_rows(self) -> dict[str, Ablation]:
        """The ablations, by row name."""
        return {f"{self.name}-{ablation}": ablation for ablation in self.ablations}


def build_model_specs(
    models: Sequence[tuple[str, ModelSource] | ModelSpec],
    critics: Sequence[tuple[str, ModelSource]],
    ablations: tuple[Ablation, ...],
) -> Iterator[ModelSpec]:
    """Pair each (name, source) in `models` with itself as critic, then with each of `critics`."""
    for model in models:
        if isinstance(model, ModelSpec):
            yield model
        else:
            name, planner = model
            yield ModelSpec(name, planner, planner, ablations)
            for critic_name, critic in critics:
                yield ModelSpec(f"{name}+{critic_name}", planner, critic, ablations)


def check_model_specs(
    specs: Sequence[ModelSpec],
    reward_model: str | Path | None,
    scenes: Sequence[Scene],
    config: EvalConfig,
) -> list[str]:
    """Validate `specs` before generation. Return a note for each model that trained on `scenes`.

    Raises:
        InputError: If best-of-n has no `reward_model`, one API key would reach several hosts, or a
            model trained on `scenes` and `config.allow_trained` is False.
    """
    if reward_model is None and any("best-of-n" in spec.ablations for spec in specs):
        raise InputError("best-of-n needs a reward model. Pass one with --reward.")
    sources = [source for spec in specs for source in (spec.planner, spec.critic)]
    check_endpoint_api_keys(sources)
    sources += [reward_model] if reward_model else []
    notes = []
    for source in dict.fromkeys(map(strip_backend_prefix, filter(has_weights, sources))):
        training_data = TrainingDataFingerprint.read_from_checkpoint(source)
        if overlap := training_data.find_overlapping_episodes(scenes):
            message = f"was trained on {len(overlap)} of these episodes, such as {min(overlap)}."
            if not config.allow_trained:
                raise InputError(f"{source} {message} Test on others, or pass --allow-trained.")
            notes.append(f"{Path(source).name} {message}")
    return notes


def run_models(
    specs: Sequence[ModelSpec],
    scenes: Sequence[Scene],
    config: EvalConfig,
    score_plans: PlanScorer | None,
    cache_path: Path,
    format: EpisodeFormat | None,
    precision: Precision,
    seed: int,
) -> tuple[dict[str, Predictions], dict[str, list[Episode]]]:
    """Return the predictions by row name, and each spec's episodes by its name."""
    predictions, episodes = {}, {}

    # The backends are locals of this function, so only one spec's models are in memory at a time.
    def run_spec(spec: ModelSpec, cache: CompletionCache) -> None:
        backends = {
            source: CachedBackend(open_backend(source, config.sampling, format, precision), cache)
            for source in {spec.planner, spec.critic}
        }
        run = EvaluationRun(backends[spec.planner], backends[spec.critic], scenes, config, seed)
        episodes[spec.name] = [state.episode for state in run.rollout_states]
        for rounds, name in enumerate(spec.get_round_row_names(config.refinements)):
            predictions[name] = get_predictions_after_rounds(run.rollout_states, rounds)
        for name, ablation in spec.ablation_rows.items():
            predictions[name] = run_ablation(run, ablation, score_plans)

    with closing(CompletionCache(cache_path)) as cache:
        for spec in specs:
            logger.info(f"Evaluating {spec.name} on {len(scenes)} scenes")
            run_spec(spec, cache)
    return predictions, episodes


def add_reward_metrics(
    rows: Sequence[Predictions], scenes: Sequence[Scene], score_plans: PlanScorer
) -> None:
    """Add the `reward` metric to each row: its plan's score minus the expert plan's.

    An invalid plan gets the minimum over all rows and scenes.
    """
    scene_plans = list(zip(*(row.plans for row in rows), strict=True))
    unique_plans = [
        {plan.tobytes(): plan for plan in (scene.trajectory, *plans) if plan is not None}
        for scene, plans in zip(scenes, scene_plans, strict=True)
    ]
    scores = score_plans(scenes, [list(plans.values()) for plans in unique_plans])
    rewards = np.full((len(rows), len(scenes)), np.nan)
    for index, plans in enumerate(scene_plans):
        differences = np.subtract(scores[index], scores[index][0])
        margins = dict(zip(unique_plans[index], differences, strict=True))
        rewards[:, index] = [np.nan if plan is None else margins[plan.tobytes()] for plan in plans]
    for row, values in zip(rows, np.nan_to_num(rewards, nan=np.nanmin(rewards)), strict=True):
        row.extra_metrics["reward"] = values
