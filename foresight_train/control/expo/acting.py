"""The EXPO actor: asynchronous base policy inference, then editing and selection on demand."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from foresight_train.control.expo.agent import Agent
from foresight_train.control.rollouts import Run, stack_observations


class _CandidateRequest(NamedTuple):
    future: Future[Tensor]
    batch_index: int
    step: int


class AgentActor:
    """An actor for `Arena.play` that requests each chunk `config.delay` steps before it is due.

    Args:
        seed: Seeds the edits and the choice of target critics.
        base_only: Execute one sample of the base policy, without the edit policy or the critic.
    """

    def __init__(self, agent: Agent, seed: int = 0, base_only: bool = False) -> None:
        self._agent, self._base_only = agent, base_only
        self._generator = torch.Generator().manual_seed(seed)
        self._requests: WeakKeyDictionary[Run, _CandidateRequest] = WeakKeyDictionary()
        # The base policy runs in a worker thread while the robot executes the committed actions.
        self._executor = ThreadPoolExecutor(1)

    def _request_candidates(self, runs: Sequence[Run]) -> None:
        if not (runs := [run for run in runs if run not in self._requests]):
            return
        agent = self._agent
        shape = 1 if self._base_only else agent.config.candidates, *agent.base.noise_shape
        noise = np.array([run.rng.standard_normal(shape) for run in runs], np.float32)
        prefixes = np.full((len(runs), agent.horizon, agent.action_dim), np.nan, np.float32)
        for prefix, run in zip(prefixes, runs, strict=True):
            for step, action in enumerate(run.action_queue):
                prefix[step] = action
        observations = stack_observations([run.observations[-1] for run in runs])
        inputs = observations, torch.from_numpy(noise), torch.from_numpy(prefixes)
        future = self._executor.submit(agent.generate_candidates, *inputs)
        for index, run in enumerate(runs):
            self._requests[run] = _CandidateRequest(future, index, len(run.actions))

    @torch.no_grad()
    def _enqueue_actions(self, runs: Sequence[Run]) -> None:
        agent, requests = self._agent, [self._requests.pop(run) for run in runs]
        candidates = torch.stack([r.future.result()[r.batch_index] for r in requests])
        if not self._base_only:
            steps = [-1 if agent.config.real_time else request.step for request in requests]
            observations = [run.observations[step] for run, step in zip(runs, steps, strict=True)]
            features = agent.critic.senses(stack_observations(observations))
            candidates = agent.select_best_candidate(features, candidates, self._generator)
        for run, actions in zip(runs, agent.unnormalize_actions(candidates[:, 0]), strict=True):
            run.action_queue.extend(actions.numpy())

    def __call__(self, runs: Sequence[Run]) -> None:
        """Refill each empty action queue. An intervention discards that run's pending request."""
        for run in runs:
            if run.intervened and run.intervened[-1]:
                self._requests.pop(run, None)
        if idle_runs := [run for run in runs if not run.action_queue]:
            self._request_candidates(idle_runs)
            self._enqueue_actions(idle_runs)
        delay = self._agent.config.delay
        self._request_candidates([run for run in runs if len(run.action_queue) == delay])
