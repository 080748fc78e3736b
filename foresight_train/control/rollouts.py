"""Rollouts in any Gymnasium environment, stepped together so that policy calls are batched."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, Literal, NamedTuple, get_args

import gymnasium
import numpy as np
import torch
from torch import Tensor

from foresight_train.control.protocol import DEFAULT_OBSERVATION_KEY, ChunkPolicy, predict_chunks
from foresight_train.control.recordings import Recording
from foresight_train.utils.errors import InputError

Env = gymnasium.Env[Any, Any]
SeedStream = Literal["demos", "fit", "collect", "search", "confirm", "test"]
"""The use of a set of episodes. Reordering these values changes the episode seeds."""

MAX_ROLLOUT_STEPS = 100_000
MAX_EPISODES = 1 << 20


def get_episode_seeds(seed: int, stream: SeedStream, count: int) -> range:
    """Return the first `count` episode seeds of `stream`. The streams are disjoint."""
    if count > MAX_EPISODES:
        raise InputError(f"{count} episodes exceed the limit of {MAX_EPISODES}.")
    start = (8 * seed + get_args(SeedStream).index(stream)) * MAX_EPISODES % 2**32
    return range(start, start + count)


def convert_observation_to_arrays(observation: Any) -> dict[str, np.ndarray]:
    """Convert `observation` to uint8 or float32 arrays by key, dropping strings such as a goal.

    The arrays are copies, because an environment may reuse its buffers.
    """
    if not isinstance(observation, Mapping):
        observation = {DEFAULT_OBSERVATION_KEY: observation}
    arrays = {k: np.array(v) for k, v in sorted(observation.items()) if not isinstance(v, str)}
    return {k: v if v.dtype == np.uint8 else v.astype(np.float32) for k, v in arrays.items()}


def stack_observations(observations: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    """Stack single observations into a batch of tensors."""
    return {k: torch.from_numpy(np.stack([o[k] for o in observations])) for k in observations[0]}


class EpisodeOutcome(NamedTuple):
    """The summary of a finished episode."""

    success: bool | None
    """None if the environment does not report success."""
    reward: float
    """The undiscounted return."""
    step_count: int


class Run:
    """One episode in progress. Creating it resets `env` with `seed`."""

    def __init__(self, env: Env, seed: int, episode_index: int = 0) -> None:
        space = env.action_space
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1:
            raise InputError(f"The environment's action space must be a flat Box, got {space}.")
        self.env, self.episode_index, self._space = env, episode_index, space
        self.rng = np.random.default_rng([seed, 1])
        """The policy's noise source. One per episode makes results independent of batching."""
        self.observations = [convert_observation_to_arrays(env.reset(seed=seed)[0])]
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.intervened: list[bool] = []
        self.labels: list[np.ndarray] = []
        self.pushes: list[np.ndarray] = []
        self.action_queue: deque[np.ndarray] = deque()
        """Actions that are predicted but not yet executed."""
        self.terminated = self.is_over = False
        self.success: bool | None = None

    def step(self, action: np.ndarray) -> None:
        """Clip `action` to the action space, execute it and record the transition.

        If `info` has `intervene_action`, that action is recorded and the queue is cleared.
        """
        if action.shape != self._space.shape:
            raise InputError(
                f"The action has {action.size} values, but the environment takes "
                f"{self._space.shape[0]}."
            )
        action = action.clip(self._space.low, self._space.high).astype(self._space.dtype)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if intervened := "intervene_action" in info:
            action = np.array(info["intervene_action"])
            self.action_queue.clear()
        if "push" in info:
            self.pushes.append(info["push"])
        self.observations.append(convert_observation_to_arrays(observation))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.intervened.append(intervened)
        if (success := info.get("success", info.get("is_success"))) is not None:
            self.success = bool(self.success or success)
        self.terminated, self.is_over = bool(terminated), bool(terminated or truncated)
        if len(self.actions) > MAX_ROLLOUT_STEPS:
            raise InputError(f"An episode exceeded {MAX_ROLLOUT_STEPS} steps. Add a TimeLimit.")

    def get_outcome(self) -> EpisodeOutcome:
        """Return the success, return and length of the episode so far."""
        return EpisodeOutcome(self.success, sum(self.rewards), len(self.actions))

    def recording(self) -> Recording:
        """Return the episode so far as tensors."""
        actions, rewards, *optional = (
            torch.tensor(np.array(values), dtype=torch.float32)
            for values in (self.actions, self.rewards, self.labels, self.pushes)
        )
        labels, pushes = (tensor if len(tensor) else None for tensor in optional)
        observations = stack_observations(self.observations)
        per_step = observations, actions, rewards, torch.tensor(self.intervened)
        return Recording(*per_step, self.terminated, bool(self.success), labels, pushes)


Actor = Callable[[Sequence[Run]], None]
"""Called before each step. It must leave at least one action in every run's `action_queue`."""

ExpertPolicy = Callable[[Any], np.ndarray]
"""Maps an unwrapped environment, with its privileged state, to a chunk [steps, action]."""


class Arena:
    """Runs batches of episodes on environments that it creates lazily and reuses.

    Args:
        make_env: Creates one environment.
        n_action_steps: Number of actions executed from a chunk before the next is predicted.
        batch_size: Maximum number of environments. Use 1 for a real robot.
    """

    def __init__(
        self, make_env: Callable[[], Env], n_action_steps: int = 4, batch_size: int = 64
    ) -> None:
        self.make_env, self.n_action_steps, self.batch_size = make_env, n_action_steps, batch_size
        self._envs: list[Env] = []

    def wrap_envs(self, wrapper: Callable[[Env], Env]) -> Arena:
        """Return an arena that applies `wrapper` to this arena's environment instances."""
        envs = map(self.get_env, range(self.batch_size))
        return Arena(lambda: wrapper(next(envs)), self.n_action_steps, self.batch_size)

    def get_env(self, index: int = 0) -> Env:
        """Return environment `index`, creating it if necessary."""
        while len(self._envs) <= index:
            self._envs.append(self.make_env())
        return self._envs[index]

    def play(self, actor: Actor, seeds: Iterable[int]) -> Iterator[Run]:
        """Run one episode per seed, and yield the finished runs in the order of `seeds`."""
        for batch in batched(enumerate(seeds), self.batch_size, strict=False):
            runs = [Run(self.get_env(i), seed, index) for i, (index, seed) in enumerate(batch)]
            while active_runs := [run for run in runs if not run.is_over]:
                actor(active_runs)
                for run in active_runs:
                    run.step(run.action_queue.popleft())
            yield from runs

    def make_actor(self, policy: ChunkPolicy, noise: Callable[[Run], Any] | None = None) -> Actor:
        """Return an actor that refills empty action queues from `policy`.

        `noise` returns the initial noise of a run's next chunk. By default, it is Gaussian.
        """
        sample_noise = noise or (lambda run: run.rng.standard_normal(policy.noise_shape))

        def fill_queues(runs: Sequence[Run]) -> None:
            if idle_runs := [run for run in runs if not run.action_queue]:
                noises = torch.tensor(np.array([sample_noise(run) for run in idle_runs])).float()
                observations = stack_observations([run.observations[-1] for run in idle_runs])
                chunks = predict_chunks(policy, observations, noises)
                for run, chunk in zip(idle_runs, chunks, strict=True):
                    run.action_queue.extend(chunk[: self.n_action_steps].numpy())

        return fill_queues

    def collect_outcomes(self, actor: Actor, seeds: Iterable[int]) -> list[EpisodeOutcome]:
        """Run one episode per seed and return the outcomes."""
        return [run.get_outcome() for run in self.play(actor, seeds)]

    def collect_recordings(self, actor: Actor, seeds: Iterable[int]) -> list[Recording]:
        """Run one episode per seed and return the recordings."""
        return [run.recording() for run in self.play(actor, seeds)]


def make_expert_actor(expert: ExpertPolicy) -> Actor:
    """Return an actor that labels each step with `expert` and executes the label's first action."""
    return make_labeling_actor(_queue_label_actions, expert)


def _queue_label_actions(runs: Sequence[Run]) -> None:
    for run in runs:
        run.action_queue.append(run.labels[-1][0])


def make_labeling_actor(actor: Actor, expert: ExpertPolicy) -> Actor:
    """Return an actor that follows `actor` and records `expert`'s chunk as each step's label."""

    def label_step(runs: Sequence[Run]) -> None:
        for run in runs:
            run.labels.append(label := np.array(expert(run.env.unwrapped)))
            if label.ndim != 2:
                raise InputError(f"The expert returned {list(label.shape)}, not [steps, action].")
        actor(runs)

    return label_step
