"""Token counts of the longest episode, computed without reading an image or running the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from foresight_train.geometry.paths import NUM_WAYPOINTS
from foresight_train.loop.episode import Episode
from foresight_train.loop.parsing import Critique, format_critique
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.vlm import Vlm
from foresight_train.scenes.frame import Frame
from foresight_train.utils.errors import InputError


@dataclass(frozen=True)
class TokenLengths:
    """Tokens in each turn, for the longest goal and with every critique at its maximum length."""

    prompt_lengths: list[int]
    completion_lengths: list[int]

    def count_episode_tokens(self, margin: int = 0) -> int:
        """Return the episode's length, with `margin` extra tokens for each completion."""
        return sum(self.prompt_lengths) + sum(length + margin for length in self.completion_lengths)

    def count_tree_tokens(self, *branching_factors: float) -> tuple[int, int]:
        """Return a rollout tree's total tokens and its completion tokens.

        Args:
            branching_factors: For each turn, the mean number of completions of one prompt.
        """
        widths = pairwise(np.cumprod([1, *branching_factors]))
        turns = list(zip(widths, self.prompt_lengths, self.completion_lengths, strict=False))
        prompt_tokens = sum(count * length for (count, _), length, _ in turns)
        completion_tokens = sum(count * length for (_, count), _, length in turns)
        return round(prompt_tokens + completion_tokens), round(completion_tokens)


def compute_token_lengths(vlm: Vlm, goals: Mapping[str, str], refinements: int = 1) -> TokenLengths:
    """Measure an episode with the longest of `goals` (by scene id) and `refinements` rejections.

    Raises:
        InputError: The episode exceeds the model's context length. The message names the scene.
    """
    scene_ids = {goal: scene_id for scene_id, goal in goals.items()}
    goal = max(scene_ids, key=vlm.chat_encoder.count_tokens)
    format, plan = vlm.format, np.full((NUM_WAYPOINTS, 2), 0.55)
    reason = ("bear left of the post " * format.longest_reason)[: format.longest_reason]
    history = (Frame.from_bytes(b""),) * format.frames
    leaf = RolloutNode(Episode(history, goal, format, refinements), vlm.chat_encoder).add_plan(plan)
    for _ in range(refinements):
        leaf = leaf.add_text(format_critique(Critique(False, reason))).add_plan(plan)
    lengths = [len(node.token_ids) for node in leaf.tokens.node.get_path_from_root()]
    if sum(lengths) > (max_positions := vlm.family.decoder.config.max_position_embeddings):
        raise InputError(
            f"An episode of {scene_ids[goal]} can reach {sum(lengths)} tokens, and the model takes "
            f"{max_positions}. Shorten the goal or the prompts, or use fewer or smaller frames."
        )
    return TokenLengths(lengths[::2], lengths[1::2])
