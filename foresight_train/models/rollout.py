"""The episode driver, which training, validation, evaluation, missions and serving all use."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched, chain, islice
from typing import TYPE_CHECKING, Self
from zlib import crc32

from numpy.random import SeedSequence

from foresight_train.geometry.paths import Points
from foresight_train.loop.episode import Episode, Turn
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.parsing import format_plan
from foresight_train.models.backends.base import Completion, GenerationBackend, GenerationRequest
from foresight_train.models.options import Sampling
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode
from foresight_train.scenes.scene import Scene
from foresight_train.utils.logging import track_progress

if TYPE_CHECKING:  # Endpoints run without torch.
    from foresight_train.models.chat import ChatEncoder
    from foresight_train.models.vlm import Vlm

Branching = Callable[[Episode], int]
"""Returns how many completions to sample for an episode's next turn. 0 ends the episode."""


@dataclass(eq=False)
class RolloutNode:
    """A node in a tree of episodes: the state after one completion, and its continuations."""

    episode: Episode
    chat_encoder: ChatEncoder | None = None
    """Set in training, where the tree holds token ids as well as text."""
    completions: tuple[Completion, ...] = ()
    """One for each turn from the root to this node."""
    children: list[RolloutNode] = field(default_factory=list)

    @classmethod
    def from_scene(cls, vlm: Vlm, scene: Scene, refinements: int = 1) -> Self:
        """Return the root of a tree that `vlm` tokenizes."""
        return cls(Episode.from_scene(scene, vlm.format, refinements), vlm.chat_encoder)

    @property
    def turn(self) -> Turn:
        """The parsed completion that led to this node."""
        return self.episode.turns[-1]

    @property
    def tokens(self) -> TokenizedCompletion:
        """The tokens of the completion that led to this node."""
        assert self.completions[-1].tokens
        return self.completions[-1].tokens

    @cached_property
    def prompt(self) -> TokenNode:
        """The tokens between this node's completion and the next, which all children share."""
        assert self.chat_encoder
        parent = self.tokens.node if self.completions else None
        return self.chat_encoder.encode_prompt(self.episode.build_next_messages(), parent)

    def add_completion(self, completion: Completion) -> RolloutNode:
        """Append and return the child that `completion` leads to."""
        episode = self.episode.with_completion(completion.text)
        child = RolloutNode(episode, self.chat_encoder, (*self.completions, completion))
        self.children.append(child)
        return child

    def add_text(self, text: str) -> RolloutNode:
        """Append and return a child whose completion is given instead of sampled."""
        assert self.chat_encoder
        tokens = self.chat_encoder.encode_completion(text, self.prompt)
        return self.add_completion(Completion(text, tokens=tokens))

    def add_plan(self, plan: Points) -> RolloutNode:
        """Append and return a child whose completion is the [10, 2] `plan`."""
        return self.add_text(format_plan(plan, self.episode.format.decimals))

    def iter_descendants(self) -> Iterator[RolloutNode]:
        """Yield every node below this one, depth first."""
        for child in self.children:
            yield child
            yield from child.iter_descendants()

    def get_leaves(self) -> list[RolloutNode]:
        """Return the last node of each episode below this node."""
        return [node for node in self.iter_descendants() if not node.children]


def make_branching(num_samples: int = 1, max_turns: float = math.inf) -> Branching:
    """Return a branching that starts `num_samples` episodes, and ends each after `max_turns`."""
    return lambda episode: int(len(episode.turns) < max_turns) if episode.turns else num_samples


def _make_scene_seed(seed: int, name: str) -> SeedSequence:
    return SeedSequence([seed, crc32(name.encode())])


class RolloutState:
    """One scene's tree of episodes while it is being sampled, level by level.

    Args:
        seed: The root's seed. Each branch derives its own from its path in the tree.
        name: The scene id.
        deadline: The `time.monotonic()` value after which completions are discarded. The first
            plan is exempt.
    """

    def __init__(
        self,
        root: RolloutNode,
        seed: SeedSequence,
        branching: Branching,
        name: str = "",
        deadline: float = math.inf,
    ) -> None:
        self.root, self.name, self.deadline, self._branching = root, name, deadline, branching
        self._pending = self._create_branches(root, seed)

    @classmethod
    def from_episode(
        cls,
        episode: Episode,
        name: str = "",
        seed: int = 0,
        num_samples: int = 1,
        max_turns: float = math.inf,
        deadline: float = math.inf,
    ) -> Self:
        """Return the state of `num_samples` independent continuations of a new `episode`."""
        branching = make_branching(num_samples, max_turns)
        return cls(RolloutNode(episode), _make_scene_seed(seed, name), branching, name, deadline)

    @property
    def leaves(self) -> list[RolloutNode]:
        """The last node so far of each episode."""
        return self.root.get_leaves() or [self.root]

    @property
    def episode(self) -> Episode:
        """The first episode, as far as it has been sampled."""
        return self.leaves[0].episode

    @property
    def _turn_deadline(self) -> float:
        return self.deadline if self.root.children else math.inf

    @property
    def is_open(self) -> bool:
        """Whether a turn remains and the deadline has not passed."""
        return bool(self._pending) and time.monotonic() < self._turn_deadline

    @property
    def needs_critique(self) -> bool:
        """Whether the next level of an open state consists of critiques."""
        return self._pending[0][0].episode.next_role == "critique"

    def _create_branches(
        self, node: RolloutNode, seed: SeedSequence
    ) -> list[tuple[RolloutNode, SeedSequence]]:
        count = self._branching(node.episode) if node.episode.next_role else 0
        return [(node, branch_seed) for branch_seed in seed.spawn(count)]

    def create_requests(self, format: EpisodeFormat) -> list[GenerationRequest]:
        """Return the requests for the next level of the tree, with their chats in `format`."""
        chats, requests = {}, []
        for node, seed in self._pending:
            if node not in chats:
                episode = replace(node.episode, format=format)
                chats[node] = episode.build_chat_messages(), episode.build_completion_regex()
            prompt = node.prompt if node.chat_encoder else None
            (messages, pattern), deadline = chats[node], self._turn_deadline
            requests.append(
                GenerationRequest(
                    messages, pattern, seed, deadline, node.episode, self.name, prompt
                )
            )
        return requests

    def add_completions(self, completions: Sequence[Completion]) -> None:
        """Extend the tree with the completions of `create_requests`, unless they are late."""
        if time.monotonic() <= self._turn_deadline:
            self._pending = [
                branch
                for (node, seed), completion in zip(self._pending, completions, strict=True)
                for branch in self._create_branches(node.add_completion(completion), seed)
            ]


def iter_turns(
    states: Sequence[RolloutState],
    planner: GenerationBackend,
    critic: GenerationBackend | None = None,
) -> Iterator[Sequence[RolloutState]]:
    """Sample `states` as one batch. After each turn, yield the states that took part in it.

    `planner` writes plans and refinements, and also critiques unless there is a `critic`.
    """
    critic = critic or planner
    with ExitStack() as stack:
        sessions = {b: stack.enter_context(b.open_session()) for b in {planner, critic}}
        while open_states := [state for state in states if state.is_open]:
            backend = critic if open_states[0].needs_critique else planner
            requests = [state.create_requests(backend.format) for state in open_states]
            completions = iter(sessions[backend](list(chain(*requests))))
            for state, state_requests in zip(open_states, requests, strict=True):
                state.add_completions(list(islice(completions, len(state_requests))))
            yield open_states


def run_rollouts(
    states: Sequence[RolloutState],
    planner: GenerationBackend,
    critic: GenerationBackend | None = None,
) -> None:
    """Sample `states` to their ends. The arguments are those of `iter_turns`."""
    for _ in iter_turns(states, planner, critic):
        pass


def sample_rollout_trees(
    vlm: Vlm,
    roots: Sequence[RolloutNode],
    sampling: Sampling,
    branching: Branching,
    seeds: Sequence[SeedSequence],
) -> None:
    """Sample a tree below each of `roots` from a loaded model, with one of `seeds` each."""
    from foresight_train.models.backends.local import LocalBackend

    states = [RolloutState(root, seed, branching) for root, seed in zip(roots, seeds, strict=True)]
    run_rollouts(states, LocalBackend(vlm, sampling))


def play(
    vlm: Vlm,
    scenes: Sequence[Scene],
    sampling: Sampling,
    refinements: int = 1,
    batch_size: int = 16,
    seed: int = 0,
    branching: Branching | None = None,
) -> Iterator[list[Episode]]:
    """Run the plan-critique-refine loop, and yield the finished episodes of each scene.

    Args:
        refinements: The maximum number of times that a rejected plan is refined.
        batch_size: The number of scenes that are sampled together.
        branching: The shape of each scene's tree. The default is a single episode.
    """
    for batch in track_progress(list(batched(scenes, batch_size, strict=False)), "Sampling"):
        roots = [RolloutNode.from_scene(vlm, scene, refinements) for scene in batch]
        seeds = [_make_scene_seed(seed, scene.id) for scene in batch]
        sample_rollout_trees(vlm, roots, sampling, branching or make_branching(), seeds)
        yield from ([leaf.episode for leaf in root.get_leaves()] for root in roots)
