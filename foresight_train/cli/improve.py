"""`foresight policy clone`, `teleop`, `ticket` and `dart`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from foresight_train.cli.env_options import DEFAULT_ENV_OPTIONS, EnvOptions, PolicySource
from foresight_train.cli.parameters import Count, ExpertSource, Output, Port, Recordings, Seed
from foresight_train.cli.shared import parse_config, print_report
from foresight_train.utils.errors import InputError

_ActionSteps = Annotated[Count, Parameter(name="--execute", help="Actions executed per chunk.")]


def run_clone_command(
    *overrides: Annotated[str, Parameter(help="Such as demos=50 or steps=3000.")],
    output_directory: Output,
    env_options: EnvOptions = DEFAULT_ENV_OPTIONS,
    recordings: Recordings = (),
    expert: ExpertSource = None,
    seed: Seed = 0,
) -> None:
    """Train a flow policy by behavior cloning, on recorded episodes or on an expert's.

    Parameters
    ----------
    output_directory
        A new directory for the policy.
    """
    from foresight_train.control import cloning
    from foresight_train.control.demonstrations import collect_demonstrations
    from foresight_train.control.loaders import load_expert, load_recordings
    from foresight_train.training.metrics import MetricsLogger
    from foresight_train.utils.files import atomic_write, check_output_path_is_empty

    check_output_path_is_empty(output_directory)
    config = parse_config(cloning.CloneConfig, overrides)
    if bool(recordings) == bool(env_options.task or env_options.env):
        raise InputError("Give either --recordings, or a --task or --env for the expert.")
    if recordings:
        episodes = load_recordings(recordings)
    else:
        arena, _ = env_options.load_arena_and_policy(None)
        episodes = collect_demonstrations(
            arena, load_expert(expert, arena), config.demos, seed, "demos", config.successes_only
        ).recordings
    episodes = cloning.filter_recordings(episodes, config.successes_only)
    with atomic_write(output_directory) as temporary_path:
        metrics_path = temporary_path.with_name(f"{temporary_path.name}.jsonl")
        metrics = MetricsLogger(metrics_path, "clone")
        cloning.train_policy_from_recordings(episodes, config, metrics, seed).save(temporary_path)
        metrics_path.rename(temporary_path / "metrics.jsonl")
    print(f"Wrote the policy {output_directory}.")


def run_teleop_command(
    *overrides: Annotated[str, Parameter(help="For --noise, such as bound=0.2 or steps=1.")],
    task: str,
    output_directory: Output,
    noise: Path | None = None,
    episodes: Count = 20,
    port: Port = 0,
    seed: Seed = 0,
) -> None:
    """Teleoperate the built-in world by keyboard in a browser, and record the episodes.

    Parameters
    ----------
    task
        Such as gap, detour or crowd.
    output_directory
        A directory, to which each episode is added when it ends.
    noise
        A noise.json from `foresight policy dart`, from which perturbations are sampled.
    port
        Loopback port. 0 selects a free one.
    """
    from foresight_train.control.dart.noise import ActionNoise
    from foresight_train.control.dart.wrappers import PerturbationConfig, Pushes
    from foresight_train.control.task_env import TaskEnv
    from foresight_train.control.teleop.console import open_console
    from foresight_train.control.teleop.session import record_episodes

    task_env, config = TaskEnv(task), parse_config(PerturbationConfig, overrides)
    if overrides and not noise:
        raise InputError("Those settings configure perturbations, which need --noise.")
    env = Pushes(task_env, ActionNoise.load(noise, size=2), config) if noise else task_env
    output_directory.mkdir(parents=True, exist_ok=True)
    with open_console(port) as (console, url):
        print(f"Drive at {url}", flush=True)
        record_episodes(env, console, output_directory, episodes, seed)
    print(f"Recorded {episodes} episode(s) in {output_directory}.")


def run_ticket_command(
    *overrides: Annotated[str, Parameter(help="Such as episodes=500 or method=random-search.")],
    policy: PolicySource,
    output_directory: Output,
    env_options: EnvOptions = DEFAULT_ENV_OPTIONS,
    n_action_steps: _ActionSteps = 4,
    seed: Seed = 0,
) -> None:
    """Search for a constant initial noise that improves a frozen policy.

    Parameters
    ----------
    output_directory
        A new directory for ticket.json and the results table.
    """
    from foresight_train.control.ticket.report import find_ticket
    from foresight_train.control.ticket.search import TicketSettings

    config = parse_config(TicketSettings, overrides)
    arena, base_policy = env_options.load_arena_and_policy(policy, n_action_steps)
    assert base_policy is not None
    print_report(find_ticket(base_policy, arena, config, output_directory, seed), output_directory)


def run_dart_command(
    *overrides: Annotated[str, Parameter(help="Such as noisy_demos=200 or scale=1.")],
    output_directory: Output,
    env_options: EnvOptions = DEFAULT_ENV_OPTIONS,
    policy: PolicySource | None = None,
    expert: ExpertSource = None,
    noise: Path | None = None,
    n_action_steps: _ActionSteps = 4,
    seed: Seed = 0,
) -> None:
    """Collect expert episodes under action noise fitted to a policy's errors, and train on them.

    Parameters
    ----------
    output_directory
        A new directory for noise.json, the episodes, the new policy and the results table.
    policy
        The policy whose errors are fitted: a directory or MODULE:FUNCTION. By default, one is
        first trained by behavior cloning.
    noise
        An existing noise.json to use instead of fitting one.
    """
    from foresight_train.control.dart.training import DartConfig, run_dart
    from foresight_train.control.loaders import load_expert

    config = parse_config(DartConfig, overrides)
    arena, base_policy = env_options.load_arena_and_policy(policy, n_action_steps)
    expert_policy = load_expert(expert, arena)
    results = run_dart(arena, expert_policy, config, output_directory, base_policy, noise, seed)
    print_report(results, output_directory)
