"""The reward model: the VLM with a scalar head."""

import json
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from foresight_train.geometry.paths import Points
from foresight_train.models import checkpoint
from foresight_train.models.options import Precision
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import TokenNode, iter_micro_batches
from foresight_train.reward.prediction import RewardPrediction
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError

REWARD_HEAD_FILENAME = "reward_head.safetensors"
ANNOTATOR_RELIABILITY_FILENAME = "rankers.json"

_SCENE_BATCH_SIZE = 256
_HEAD_INIT_STD = 0.02


class RewardHead(nn.Linear):
    """A linear head whose weights have a Gaussian posterior with covariance `spread @ spread.T`."""

    spread: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1, bias=False)
        nn.init.normal_(self.weight, std=_HEAD_INIT_STD)
        self.register_buffer("spread", _HEAD_INIT_STD * torch.eye(hidden_size))

    def fit_posterior(self, hessian: Tensor) -> None:
        """Set `spread` by the Laplace approximation, from the loss's Hessian in the weights.

        The prior's variance is the mean square of the learned weights.
        """
        eigenvalues, eigenvectors = torch.linalg.eigh(hessian)
        precision = eigenvalues.clamp(min=0) + 1 / self.weight.detach().square().mean()
        self.spread = (eigenvectors * precision.rsqrt()).float().contiguous()


class RewardModel(nn.Module):
    """Scores a plan from the last hidden state of the prompt that requests its critique.

    The constructor initializes a random head; `load` reads a trained one. Plans are [10, 2] in
    normalized image coordinates. Only score differences within one scene are meaningful.
    """

    def __init__(self, loaded_model: checkpoint.LoadedModel) -> None:
        super().__init__()
        self._loaded_model = loaded_model
        self.vlm = loaded_model.vlm
        self.head = RewardHead(self.vlm.model.lm_head.in_features).to(self.vlm.device)
        self.annotator_reliability: dict[str, float] = {}
        """The reliability of each annotator in the training data: 1 is average, 0 is random."""

    @classmethod
    def load(cls, directory: str | Path, precision: Precision = "auto") -> Self:
        """Load a reward model with frozen weights.

        Raises:
            InputError: If `directory` holds no reward model, or a corrupt one.
        """
        directory = Path(directory)
        if not (head_path := directory / REWARD_HEAD_FILENAME).is_file():
            raise InputError(f"{directory} is not a reward model: it has no {head_path.name}.")
        model = cls(checkpoint.load(directory, precision=precision))
        try:
            model.head.load_state_dict(load_file(head_path))
            reliability_json = (directory / ANNOTATOR_RELIABILITY_FILENAME).read_bytes()
            model.annotator_reliability = json.loads(reliability_json)
        except (SafetensorError, RuntimeError, ValueError) as error:
            raise InputError(f"The reward model {directory} is damaged: {error}") from None
        return model.requires_grad_(False)

    def save(self, output_directory: Path) -> None:
        """Write the VLM checkpoint, the head and the annotator reliabilities atomically."""
        with checkpoint.open_checkpoint_writer(self._loaded_model, output_directory) as directory:
            save_file(self.head.state_dict(), directory / REWARD_HEAD_FILENAME)
            reliability_json = json.dumps(self.annotator_reliability, indent=2)
            (directory / ANNOTATOR_RELIABILITY_FILENAME).write_text(reliability_json)

    def build_prompt_tree(self, scene: Scene, plans: Sequence[Points]) -> list[TokenNode]:
        """Return one leaf per plan: the shared scene prompt, the plan and the critique request."""
        root = RolloutNode.from_scene(self.vlm, scene)
        return [root.add_plan(plan).prompt for plan in plans]

    def _encode_trees(self, trees: Sequence[Sequence[TokenNode]]) -> tuple[Tensor, ...]:
        hidden = self.vlm.compute_last_hidden_states([node for tree in trees for node in tree])
        return hidden.float().split([len(tree) for tree in trees])

    def forward(self, trees: Sequence[Sequence[TokenNode]]) -> Tensor:
        """Return the scores of all leaves of `trees` as one flat tensor.

        ZeRO-3 needs the same number of module calls and outputs on every rank.
        """
        return self.head(torch.cat(self._encode_trees(trees)))[:, 0]

    @torch.no_grad()
    def iter_scores_and_hidden_states(
        self, scenes: Sequence[Scene], plans: Sequence[Sequence[Points]], token_budget: int = 4096
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each scene's scores, [plans], and hidden states, [plans, hidden_size].

        Args:
            plans: The plans of each scene, which may be none.
            token_budget: The number of tokens per forward pass.
        """
        empty_states = self.head.weight[:0]
        for batch in batched(zip(scenes, plans, strict=True), _SCENE_BATCH_SIZE, strict=False):
            trees = [self.build_prompt_tree(*pair) for pair in batch if len(pair[1])]
            tree_states = (
                states
                for indices in iter_micro_batches(trees, token_budget)
                for states in self._encode_trees([trees[i] for i in indices])
            )
            for _, scene_plans in batch:
                states = next(tree_states) if len(scene_plans) else empty_states
                yield self.head(states)[:, 0], states

    def score_plans(
        self, scenes: Sequence[Scene], plans: Sequence[Sequence[Points]]
    ) -> list[list[float]]:
        """Return the score of each of `plans[i]` in `scenes[i]`."""
        return [scores.tolist() for scores, _ in self.iter_scores_and_hidden_states(scenes, plans)]

    def assess(
        self, scenes: Sequence[Scene], plans: Sequence[Sequence[Points]]
    ) -> Iterator[RewardPrediction]:
        """Yield the scores of `plans[i]` in `scenes[i]`, with their posterior uncertainty."""
        for scores, states in self.iter_scores_and_hidden_states(scenes, plans):
            whitened = states @ self.head.spread
            difference_std = (whitened[:, None] - whitened).norm(dim=-1)
            yield RewardPrediction(np.array(scores.tolist()), np.array(difference_std.tolist()))
