"""Measure the simulator's single-core frame rate under the expert, including resets."""

import time

import cv2

from foresight_train.world.env import PlazaEnv

NUM_MISSIONS = 300


def main() -> None:
    cv2.setNumThreads(1)
    env, frame_count, success_count = PlazaEnv(), 0, 0.0
    start_time = time.perf_counter()
    for seed in range(NUM_MISSIONS):
        env.reset(seed=seed)
        frame_count, terminated, truncated = frame_count + 1, False, False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(env.expert_action())
            frame_count, success_count = frame_count + 1, success_count + reward
    rate = frame_count / (time.perf_counter() - start_time)
    print(f"{rate:.0f} frames per second; {success_count:.0f} of {NUM_MISSIONS} missions succeeded")


if __name__ == "__main__":
    main()
