"""`foresight policy expo`."""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from foresight_train.cli.env_options import DEFAULT_ENV_OPTIONS, EnvOptions, PolicySource
from foresight_train.cli.parameters import ExpertSource, Output, Port, Recordings, Seed
from foresight_train.cli.shared import print_listening_url, print_report
from foresight_train.utils.errors import InputError


def run_expo_command(
    *overrides: Annotated[str, Parameter(help="Such as episodes=500 or edit_scale=0.1.")],
    policy: PolicySource,
    output_directory: Output,
    env_options: EnvOptions = DEFAULT_ENV_OPTIONS,
    variant: Literal["expo", "expo-ft", "real-time"] = "expo-ft",
    recordings: Recordings = (),
    interventions: Literal["expert", "person"] | None = None,
    expert: ExpertSource = None,
    listen: Port | None = None,
    host: str = "127.0.0.1",
    learner: str | None = None,
    test: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 300,
    seed: Seed = 0,
) -> None:
    """Fine-tune a policy by reinforcement learning. Repeat the command to resume.

    Parameters
    ----------
    output_directory
        The learner's directory, or for an actor, the directory of its unsent episodes.
    recordings
        Demonstrations that initialize the replay buffer.
    interventions
        Who may intervene: the expert, or a person on the teleoperation page.
    listen
        Run only the learner, on this port.
    host
        Address for --listen. A non-loopback address needs a key in FORESIGHT_SERVE_KEY.
    learner
        Run only an actor, for the learner at this URL, whose config applies.
    test
        Held-out episodes for each row of the results table. 0 skips the evaluation.
    """
    from foresight_train.control.expo import finetuning, remote
    from foresight_train.control.expo.agent import Agent
    from foresight_train.control.expo.config import make_expo_config
    from foresight_train.control.expo.folder import LearnerStorage
    from foresight_train.control.expo.interventions import (
        ExpertInterventionWrapper,
        HumanInterventionWrapper,
    )
    from foresight_train.control.loaders import load_expert, load_recordings
    from foresight_train.control.rollouts import Arena
    from foresight_train.control.teleop.console import open_console

    if learner and (overrides or recordings or listen is not None):
        raise InputError("Settings, --recordings and --listen are the learner's, not an actor's.")
    if listen is not None and interventions:
        raise InputError("Give --interventions to the actor, and not to the learner.")
    if interventions == "person" and not env_options.task:
        raise InputError("The teleoperation page drives the built-in world: give --task.")
    config = make_expo_config(variant, overrides)
    arena, base_policy = env_options.load_arena_and_policy(policy)
    assert base_policy is not None
    with ExitStack() as stack:
        actor_arena = arena
        if interventions == "expert":
            wrapper = partial(ExpertInterventionWrapper, expert=load_expert(expert, arena))
            actor_arena = arena.wrap_envs(wrapper)
        elif interventions:
            console, url = stack.enter_context(open_console())
            print(f"Watch, and take over, at {url}", flush=True)
            actor_arena = Arena(
                lambda: HumanInterventionWrapper(arena.get_env(), console), batch_size=1
            )
        if learner:
            count = remote.run_remote_actor(
                learner, base_policy, actor_arena, output_directory, seed
            )
            print(f"Played {count} episodes.")
            return
        initial_agent = Agent(base_policy, arena.get_env(), config, seed)
        demonstrations = load_recordings(recordings)
        storage = LearnerStorage(deepcopy(initial_agent), output_directory, demonstrations, seed)
        if listen is not None:
            finetuning.train_with_remote_actors(storage, host, listen, print_listening_url)
            print(f"The agent is in {output_directory}. To evaluate it, rerun without --listen.")
            return
        finetuning.train_with_local_actor(storage, actor_arena, seed)
    if test:
        results = finetuning.write_report(storage, initial_agent, arena, test, seed)
        print_report(results, output_directory)
