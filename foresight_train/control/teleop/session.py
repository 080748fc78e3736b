"""`foresight policy teleop`: recording of teleoperated episodes, with optional perturbations."""

from pathlib import Path
from typing import Any
from uuid import uuid7

import numpy as np

from foresight_train.control.dart.wrappers import Pushes
from foresight_train.control.recordings import list_recording_files
from foresight_train.control.rollouts import Env, Run, get_episode_seeds
from foresight_train.control.teleop.console import TeleopConsole


def record_episodes(
    env: Env, console: TeleopConsole, output_directory: str | Path, count: int, seed: int = 0
) -> None:
    """Add `count` episodes to `output_directory`. `env` steps only while a key is pressed."""
    pushes = env if isinstance(env, Pushes) else None
    existing_count, previous_result = len(list_recording_files(Path(output_directory))), ""

    def show_status(status: str, **fields: Any) -> None:
        status = f"{previous_result} {status}".strip()
        console.show_frame(np.asarray(env.render()), status=status, can_push=bool(pushes), **fields)

    seeds = get_episode_seeds(seed, "demos", existing_count + count)[existing_count:]
    for number, episode_seed in enumerate(seeds, 1):
        run, keys_released = Run(env, episode_seed), number == 1
        while not run.is_over:
            hint = "" if keys_released else " Let go of the keys to start it."
            show_status(f"Episode {number} of {count}.{hint}", pushed=bool(np.any(run.pushes[-1:])))
            keys = console.wait_for_keys()
            if pushes:
                pushes.enabled = keys.pushes
            # Keys still pressed from the previous episode are not valid labels for this one.
            keys_released |= keys.command is None
            if keys_released and keys.command is not None:
                run.step(keys.command)
        run.recording().save(output_directory, uuid7().hex)
        outcome = "arrived" if run.success else "collided" if run.terminated else "ran out of time"
        previous_result = f"Episode {number} {outcome}, and is saved."
    show_status("All done.", finished=True)
