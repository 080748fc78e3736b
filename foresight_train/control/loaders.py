"""Loading of the environment, policy, expert and recordings that a command's options name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gymnasium

from foresight_train.control.flow_policy import FlowPolicy
from foresight_train.control.policy import WaypointPolicy
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.recordings import Recording, read_recordings
from foresight_train.control.rollouts import Arena, ExpertPolicy
from foresight_train.control.task_env import PurePursuitWrapper, TaskEnv, make_task_arena
from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object


def load_network(directory: str | Path) -> FlowPolicy | WaypointPolicy:
    """Load a saved policy, of the class that its manifest's filename implies."""
    is_flow_policy = Path(directory, FlowPolicy.manifest_filename).is_file()
    return (FlowPolicy if is_flow_policy else WaypointPolicy).load(directory)


def load_policy(source: str) -> ChunkPolicy:
    """Load a policy that outputs environment actions.

    Args:
        source: The directory of a saved policy with a flow head, or `MODULE:FUNCTION` for a
            function that takes no arguments and returns a `ChunkPolicy`.
    """
    if Path(source).exists() or ":" not in source:
        network = load_network(source)
        if network.config.head != "flow":
            raise InputError(f"{source} has a regression head, but this method needs a flow head.")
        if isinstance(network, WaypointPolicy) and network.config.emits == "waypoints":
            return PurePursuitWrapper(network)
        return network
    policy = import_object(source)()
    if not (callable(policy) and hasattr(policy, "noise_shape")):
        raise InputError(f"{source} must return a callable with a noise_shape attribute.")
    return policy


def make_arena(
    task: str | None,
    env: str | None,
    policy: ChunkPolicy | None,
    n_action_steps: int,
    num_envs: int,
) -> Arena:
    """Create the environment runner for exactly one of `task` and `env`.

    Args:
        task: The name of a built-in task.
        env: A Gymnasium id, or `MODULE:ID` if importing `MODULE` registers the id.
        policy: If it reads whole plans, the observations of `task` carry the expert's route.
        n_action_steps: Number of actions executed from each chunk.
        num_envs: Maximum number of environments stepped together.
    """
    if (task is None) == (env is None):
        raise InputError("Give either --task, for the built-in world, or --env.")
    if task:
        network = policy.policy if isinstance(policy, PurePursuitWrapper) else policy
        use_route = isinstance(network, WaypointPolicy) and network.config.reads == "plan"
        make_env = make_task_arena(task, use_expert_route=use_route).make_env
        return Arena(make_env, n_action_steps, num_envs)
    module, _, env_id = str(env).rpartition(":")
    arena = Arena(partial(gymnasium.make, env_id), n_action_steps, num_envs)
    try:
        if module:  # Gymnasium's import would not search the working directory.
            import_object(f"{module}:")
        arena.get_env()
    except (gymnasium.error.Error, ImportError, InputError) as error:
        raise InputError(f"Cannot make the environment '{env}': {error}") from None
    return arena


def load_expert(source: str | None, arena: Arena) -> ExpertPolicy:
    """Import the expert `MODULE:FUNCTION`. Without `source`, return the built-in tasks' expert."""
    if source:
        return import_object(source)
    if not isinstance(arena.get_env(), TaskEnv):
        raise InputError("This needs an expert for your environment: --expert MODULE:FUNCTION.")
    return TaskEnv.compute_expert_chunk


def load_recordings(paths: Sequence[str | Path]) -> list[Recording]:
    """Read the recordings at all `paths`, and check that their shapes and dtypes agree."""
    recordings = [recording for path in paths for recording in read_recordings(path)]
    for recording in recordings:
        recording.check_same_shapes(recordings[0], "The recordings are of different environments")
    return recordings
