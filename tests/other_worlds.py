"""Third-party environments, policies and experts, as a user would define them."""

import time

import gymnasium
import numpy as np


class MountainCarPolicy:
    """Accelerates along the velocity. It reaches the goal only if its noise is large enough."""

    noise_shape = (4, 1)

    def __call__(self, observations, noise):
        velocity = observations["observation"].numpy()[:, 1]
        direction = np.where(velocity >= 0, 1.0, -1.0)[:, None, None]
        return direction * (0.1 + 0.5 * noise.numpy())


def compute_mountain_car_chunk(env):
    return np.full((4, 1), 1.0 if env.state[1] >= 0 else -1.0)


class ReachEnv(gymnasium.Env):
    """A point that must reach the origin within 12 steps. It reuses its observation buffer."""

    action_space = gymnasium.spaces.Box(-2, 2, (2,), np.float32)
    observation_space = gymnasium.spaces.Box(-9, 9, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position = np.array([np.cos(angle), np.sin(angle)], np.float32)
        self.executed_actions = []
        return self.position, {}

    def step(self, action):
        self.executed_actions.append(action.copy())
        self.position += 0.1 * action
        success = bool(np.linalg.norm(self.position) < 0.15)
        truncated = len(self.executed_actions) >= 12
        return self.position, float(success), success, truncated, {"success": success}


class SlowReachEnv(ReachEnv):
    """A `ReachEnv` whose steps take 2 ms."""

    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


gymnasium.register("Reach-v0", ReachEnv)
gymnasium.register("SlowReach-v0", SlowReachEnv)


def compute_chunk_toward_origin(positions):
    distances = np.linalg.norm(positions, axis=-1, keepdims=True)
    return np.repeat((-1.2 * positions / np.maximum(distances, 0.1))[..., None, :], 4, -2)


def compute_reach_chunk(env):
    return compute_chunk_toward_origin(env.position)


class NoisyReachPolicy:
    """The expert of `ReachEnv`, plus an error of `mixing_matrix @ noise`."""

    noise_shape = (4, 2)

    def __init__(self, mixing_matrix=None):
        self.mixing_matrix = 1.5 * np.eye(8) if mixing_matrix is None else mixing_matrix

    def __call__(self, observations, noise):
        errors = (noise.numpy().reshape(-1, 8) @ self.mixing_matrix.T).reshape(-1, 4, 2)
        return compute_chunk_toward_origin(observations["observation"].numpy()) + errors
