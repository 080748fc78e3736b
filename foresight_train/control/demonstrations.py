"""Collection of expert demonstrations."""

from itertools import islice
from typing import NamedTuple

from foresight_train.control import rollouts
from foresight_train.control.recordings import Recording
from foresight_train.utils.errors import InputError
from foresight_train.utils.logging import track_progress

_MAX_ATTEMPTS_PER_DEMONSTRATION = 10


class Demonstrations(NamedTuple):
    """The collected episodes, and the success flag of every attempt, discarded ones included."""

    recordings: list[Recording]
    attempt_successes: list[bool]


def collect_demonstrations(
    arena: rollouts.Arena,
    expert: rollouts.ExpertPolicy,
    count: int,
    seed: int = 0,
    stream: rollouts.SeedStream = "demos",
    successes_only: bool = True,
) -> Demonstrations:
    """Roll out `expert` until `count` episodes are recorded.

    Raises:
        InputError: `successes_only` is set, and fewer than `count` of `10 * count` attempts
            succeeded.
    """
    recordings: list[Recording] = []
    successes: list[bool] = []
    seeds = iter(rollouts.get_episode_seeds(seed, stream, _MAX_ATTEMPTS_PER_DEMONSTRATION * count))
    while missing_count := count - len(recordings):
        if not (batch_seeds := list(islice(seeds, missing_count))):
            raise InputError(
                f"The expert succeeded in {len(recordings)} of {len(successes)} episodes. "
                "Lower any noise, or set successes_only=false if success is not reported."
            )
        runs = arena.play(rollouts.make_expert_actor(expert), batch_seeds)
        for run in track_progress(runs, "Demonstrating", missing_count):
            successes.append(bool(run.success))
            if run.success or not successes_only:
                recordings.append(run.recording())
    return Demonstrations(recordings, successes)
