"""A Gymnasium environment whose episodes and networks are small."""

import gymnasium
import numpy as np
from gymnasium import spaces


class TargetEnv(gymnasium.Env):
    """Move a point from the unit circle to the origin within 8 steps."""

    def __init__(self, with_image=False):
        self.action_space = spaces.Box(-2, 2, (2,), np.float32)
        self.observation_space = spaces.Dict(position=spaces.Box(-9, 9, (2,), np.float32))
        if with_image:
            self.observation_space["camera"] = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def _get_observation(self):
        image = np.zeros((8, 8, 3), np.uint8)
        image[tuple((2 * self.position + 4).clip(0, 7).astype(int))] = 255
        observation = {"camera": image, "position": self.position.astype(np.float32)}
        return {key: observation[key] for key in sorted(self.observation_space.keys())}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position, self.step_count = np.array([np.cos(angle), np.sin(angle)]), 0
        return self._get_observation(), {}

    def step(self, action):
        self.position = self.position + 0.15 * action
        self.step_count += 1
        distance = float(np.linalg.norm(self.position))
        success, truncated = distance < 0.3, self.step_count >= 8
        return self._get_observation(), -distance, success, truncated, {"success": success}


def compute_expert_chunk(env):
    return np.tile(-env.position / max(np.linalg.norm(env.position), 0.1), (6, 1))


gymnasium.register("Target-v0", TargetEnv)
gymnasium.register("TargetWithImage-v0", TargetEnv, kwargs={"with_image": True})
