"""SFT's critique examples: noisy plans with their critiques, stored as JSON Lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import PlanRecord, Points
from foresight_train.loop.parsing import MAX_REASON_LENGTH, Critique
from foresight_train.oracle.labeling import LabelingResult, Teacher, generate_labels
from foresight_train.oracle.model_critic import build_critique_request
from foresight_train.oracle.noise import NoisyPlanSampler
from foresight_train.oracle.scripted_critic import generate_scripted_critique
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import Config, LabelSource, read_json_lines
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import check_output_path_is_empty, write_text
from foresight_train.utils.logging import track_progress

_MAX_DRAWS = 1000

PolicySamples = Mapping[str, Sequence[Points]]
"""Plans sampled from a policy, by scene id."""


class OracleConfig(Config):
    """How critique examples are made."""

    per_scene: PositiveInt = 4
    """The number of plans to critique for each training scene."""
    tolerance: float = Field(0.08, ge=0.01, le=0.3)
    """The Hausdorff distance to the expert's plan up to which a plan is accepted."""


class CritiqueExample(Config):
    """One line of a critiques file."""

    id: str
    """The scene id."""
    trajectory: PlanRecord
    verdict: int = Field(ge=0, le=1)
    """1 accepts the plan, and 0 rejects it."""
    reason: str = Field(min_length=1, max_length=MAX_REASON_LENGTH)
    author: LabelSource
    kind: str = ""
    """Where the plan came from: a kind of noise, `policy` or `written`."""
    refinement: PlanRecord | None = None
    """The plan that should follow a rejection, if it is not the expert's."""

    @property
    def critique(self) -> Critique:
        return Critique(bool(self.verdict), self.reason)


class CritiquesResult(NamedTuple):
    """How many critiques were written. `labeling` is None for scripted ones."""

    accept_count: int
    reject_count: int
    labeling: LabelingResult | None = None


class _NoisyPlan(NamedTuple):
    scene: Scene
    kind: str
    plan: Points

    def to_example(self, critique: Critique, label_source: LabelSource) -> CritiqueExample:
        return CritiqueExample(
            id=self.scene.id,
            trajectory=self.plan.tolist(),
            verdict=int(critique.accept),
            reason=critique.reason,
            author=label_source,
            kind=self.kind,
        )


def _iter_noisy_plans(
    scenes: Sequence[Scene], config: OracleConfig, seed: int, samples: PolicySamples | None
) -> Iterator[_NoisyPlan]:
    """Alternate between plans to reject and plans to accept. A policy's samples are used first."""
    sampler, accept = NoisyPlanSampler(scenes, seed), True
    for scene in track_progress(scenes, "Drawing plans"):
        policy_plans = [("policy", plan) for plan in (samples or {}).get(scene.id, ())]
        draws = sampler.iter_noisy_plans(scene)
        for _ in range(config.per_scene):
            accept = not accept
            for index in range(_MAX_DRAWS):
                kind, plan = policy_plans[index] if index < len(policy_plans) else next(draws)
                if (compute_plan_error(plan, scene.trajectory) <= config.tolerance) == accept:
                    del policy_plans[index : index + 1]
                    break
            yield _NoisyPlan(scene, kind, plan)


def generate_scripted_critique_examples(
    scenes: Sequence[Scene],
    config: OracleConfig,
    seed: int = 0,
    samples: PolicySamples | None = None,
) -> Iterator[CritiqueExample]:
    """Yield `config.per_scene` noisy plans for each scene, with scripted critiques."""
    for noisy in _iter_noisy_plans(scenes, config, seed, samples):
        critique = generate_scripted_critique(noisy.scene, noisy.plan, config.tolerance)
        yield noisy.to_example(critique, "script")


def _write_examples(examples: Iterable[CritiqueExample], path: Path) -> CritiquesResult:
    examples = list(examples)
    write_text(path, "".join(e.model_dump_json(exclude_none=True) + "\n" for e in examples))
    accept_count = sum(example.verdict for example in examples)
    return CritiquesResult(accept_count, len(examples) - accept_count)


def write_scripted_critique_examples(
    dataset: SceneSet,
    config: OracleConfig,
    output_path: str | Path,
    seed: int = 0,
    samples: PolicySamples | None = None,
) -> CritiquesResult:
    """Write a critiques file for the training scenes, with critiques from the script."""
    check_output_path_is_empty(output_path := Path(output_path))
    examples = generate_scripted_critique_examples(dataset.split("train"), config, seed, samples)
    return _write_examples(examples, output_path)


def write_teacher_critique_examples(
    dataset: SceneSet,
    config: OracleConfig,
    teacher: Teacher,
    cache_path: str | Path,
    output_path: str | Path,
    seed: int = 0,
    samples: PolicySamples | None = None,
) -> CritiquesResult:
    """Write a critiques file from `teacher`, subsampled to as many accepts as rejects."""
    check_output_path_is_empty(output_path := Path(output_path))
    plans = list(_iter_noisy_plans(dataset.split("train"), config, seed, samples))
    requests = [build_critique_request(p.scene, p.plan, config.tolerance) for p in plans]
    labels = (result := generate_labels(teacher, requests, cache_path)).labels
    by_verdict = [[i for i in labels if labels[i].accept == accept] for accept in (False, True)]
    if not (count := min(map(len, by_verdict))):
        raise InputError(
            f"The teacher gave {len(by_verdict[1])} usable accepts and {len(by_verdict[0])} usable "
            f"rejects; SFT needs both. Discarded: {result.describe_discards()}."
        )
    rng = np.random.default_rng(seed)
    indices = sorted(i for group in by_verdict for i in rng.permutation(group)[:count].tolist())
    if surplus := len(labels) - len(indices):
        result.discard_counts["to balance the verdicts"] = surplus
    examples = (plans[index].to_example(labels[index], "model") for index in indices)
    return _write_examples(examples, output_path)._replace(labeling=result)


def read_critique_examples(path: str | Path, dataset: SceneSet) -> dict[str, list[CritiqueExample]]:
    """Return a critiques file's examples by scene id. Every id must be in `dataset`."""
    scene_ids, examples = {scene.id for scene in dataset.scenes}, defaultdict(list)
    for location, example in read_json_lines(Path(path), CritiqueExample):
        if example.id not in scene_ids:
            raise InputError(f"{location}: {dataset.directory} has no scene '{example.id}'.")
        examples[example.id].append(example)
    return dict(examples)
