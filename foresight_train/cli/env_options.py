"""Options that select the environment and policy of a `foresight policy` command."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from foresight_train.cli.parameters import Count

if TYPE_CHECKING:
    from foresight_train.control.protocol import ChunkPolicy
    from foresight_train.control.rollouts import Arena

PolicySource = Annotated[
    str, Parameter(help="A flow policy's directory, or MODULE:FUNCTION that returns a policy.")
]


@Parameter(name="*")
@dataclass(kw_only=True)
class EnvOptions:
    """The environments in which a policy acts.

    Parameters
    ----------
    task
        A task of the built-in world: gap, narrow-gap, slippery-gap, detour, slalom, crowd or
        crossing.
    env
        Instead of --task: a Gymnasium id, or MODULE:ID for one that your module registers.
    num_envs
        Number of parallel environments. A real robot needs 1.
    """

    task: str | None = None
    env: str | None = None
    num_envs: Annotated[Count, Parameter(name="--at-once")] = 64

    def load_arena_and_policy(
        self, source: str | None, n_action_steps: int = 4
    ) -> tuple[Arena, ChunkPolicy | None]:
        """Load the policy that `source` names, if any, and create environments that suit it."""
        from foresight_train.control.loaders import load_policy, make_arena

        policy = load_policy(source) if source else None
        return make_arena(self.task, self.env, policy, n_action_steps, self.num_envs), policy


DEFAULT_ENV_OPTIONS = EnvOptions()
