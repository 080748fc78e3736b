"""The rows plan and eval.

An untuned model's verdicts are arbitrary, so our side's grammar forces rejections, and it records
its completions. The peer then generates the same number of tokens for each turn of the same chats.
"""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch

from foresight_train.benchmark.config import EvalConfig
from foresight_train.benchmark.evaluation_run import EvaluationRun
from foresight_train.loop import parsing
from foresight_train.loop.episode import Episode
from foresight_train.models.backends.local import LocalBackend
from foresight_train.models.rollout import RolloutState
from foresight_train.scenes.frame import Frame
from foresight_train.scenes.scene import pad_history
from foresight_train.serving.planner import Planner
from speed import stock
from speed.job import Job, Side

_EVAL_BATCH_SIZE = 32
_GOAL = "Go straight ahead"
_COMPLETIONS_FILENAME = "completions.json"


def _force_rejections() -> AbstractContextManager[Any]:
    def build_rejection_regex(reason_length: int) -> str:
        return rf'\{{"verdict":0,"reason":"[a-z ]{{{reason_length}}}"\}}'

    return patch.object(parsing, "build_critique_regex", build_rejection_regex)


def _write_completions(job: Job, states: Sequence[RolloutState]) -> None:
    turns = [[(c.text, c.token_count) for c in state.leaves[0].completions] for state in states]
    (job.scratch_directory / _COMPLETIONS_FILENAME).write_text(json.dumps(turns))


def _build_histories(job: Job) -> list[tuple[Frame, ...]]:
    """Return a sliding window over the longest log, so that each history has one new frame."""
    logs = (list(scenes) for _, scenes in groupby(job.all_scenes, lambda scene: scene.episode))
    frames = [scene.history[-1] for scene in max(logs, key=len)]
    if len(frames) < job.scene_count + 3:
        raise SystemExit(f"--scenes must be <= {len(frames) - 3}, which the longest log gives.")
    return [pad_history(frames[start : start + 4]) for start in range(job.scene_count)]


def prepare_plan_ours(job: Job) -> Side:
    """Plan for one history at a time, from encoded images, with one refinement."""
    sampling = job.build_sampling(temperature=0)
    planner = Planner(job.model, 1, sampling, format=job.format, precision=job.precision)
    histories = [[frame.read_bytes() for frame in history] for history in _build_histories(job)]

    def run_planner() -> None:
        states = [planner.create_rollout_state(images, _GOAL) for images in histories]
        with _force_rejections():
            for state in states:
                planner.plan_batch([state])
        _write_completions(job, states)

    return Side(run_planner, {"refinements": 1})


def prepare_eval_ours(job: Job) -> Side:
    """Roll out batches of scenes with two refinements."""
    sampling, scenes = job.build_sampling(temperature=0), job.select_scenes()
    config = EvalConfig(refinements=2, batch_size=_EVAL_BATCH_SIZE, sampling=sampling)
    backend = LocalBackend(job.model, config.sampling, job.format, job.precision)
    _ = backend.vlm  # Load the weights outside the timed function.

    def run_evaluation() -> None:
        with _force_rejections():
            states = EvaluationRun(backend, backend, scenes, config, 0).rollout_states
        _write_completions(job, states)

    return Side(run_evaluation, config.model_dump(exclude_defaults=True))


def _prepare_replay(job: Job, episodes: list[Episode], batch_size: int) -> Side:
    model, processor = stock.load_model(job)
    completions = json.loads((job.scratch_directory / _COMPLETIONS_FILENAME).read_bytes())

    @torch.inference_mode()
    def replay_episodes() -> None:
        for start in range(0, len(episodes), batch_size):
            batch = episodes[start : start + batch_size]
            for turn in zip(*completions[start : start + batch_size], strict=True):
                texts, token_counts = zip(*turn, strict=True)
                chats = [episode.build_chat_messages() for episode in batch]
                inputs = stock.encode_chats(processor, chats).to(model.device)
                length = dict.fromkeys(["min_new_tokens", "max_new_tokens"], max(token_counts))
                processor.batch_decode(model.generate(**inputs, do_sample=False, **length))
                batch = list(map(Episode.with_completion, batch, texts, strict=True))

    return Side(replay_episodes, {"batch_size": batch_size, "attention": "sdpa", "use_cache": True})


def prepare_plan_peer(job: Job) -> Side:
    """Replay the chats of `prepare_plan_ours` with `generate`."""
    episodes = [Episode(history, _GOAL, job.format) for history in _build_histories(job)]
    return _prepare_replay(job, episodes, 1)


def prepare_eval_peer(job: Job) -> Side:
    """Replay the chats of `prepare_eval_ours` with batched `generate`."""
    episodes = [Episode.from_scene(scene, job.format, 2) for scene in job.select_scenes()]
    return _prepare_replay(job, episodes, _EVAL_BATCH_SIZE)
