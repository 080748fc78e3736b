"""A sampled tree as verl trains on it, with one sequence for each episode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foresight_train.models.backends.base import Completion
from foresight_train.models.chat import ChatEncoder
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode


@dataclass(frozen=True)
class TrainingSequence:
    """One episode, split into verl's prompt (the first request) and response (all the rest)."""

    leaf: RolloutNode
    prompt_ids: list[int]
    response_ids: list[int]
    loss_indices: dict[TokenizedCompletion, list[int]]
    """For each completion that carries loss here, its loss tokens' indices in the response."""

    def scatter_values(self, get_values: Callable[[TokenizedCompletion], Sequence[Any]]) -> list:
        """Return a value for each response token: from `get_values` at loss tokens, else 0."""
        values = [0] * len(self.response_ids)
        for tokens, indices in self.loss_indices.items():
            for index, value in zip(indices, get_values(tokens), strict=True):
                values[index] = value
        return values

    @property
    def response_mask(self) -> list[int]:
        return self.scatter_values(lambda tokens: [1] * len(tokens.loss_token_indices))


def iter_training_sequences(root: RolloutNode) -> Iterator[TrainingSequence]:
    """Yield each episode. A shared completion carries loss only in the first that contains it."""
    prompt_ids, loss_indices = root.prompt.token_ids, {}
    for node in root.iter_descendants():
        response_ids = node.tokens.node.get_full_token_ids()[len(prompt_ids) :]
        start = len(response_ids) - len(node.tokens.node.token_ids)
        loss_indices[node.tokens] = [start + index for index in node.tokens.loss_token_indices]
        if not node.children:
            yield TrainingSequence(node, prompt_ids, response_ids, loss_indices)
            loss_indices = {}


def build_completion(
    encoder: ChatEncoder, prompt: TokenNode, token_ids: list[int], log_probs: list[float]
) -> Completion:
    """Wrap sampled ids. The first `len(log_probs)` of them are the loss tokens."""
    node, indices = TokenNode(token_ids, prompt), list(range(len(log_probs)))
    tokens = TokenizedCompletion(node, indices, log_probs=log_probs)
    return Completion(encoder.decode_completion(tokens), len(token_ids), tokens=tokens)


def serialize_tree(node: RolloutNode) -> list[Any]:
    """Return the descendants of `node` as nested lists, which JSON can carry to another process."""
    return [[c.tokens.node.token_ids, c.tokens.log_probs, serialize_tree(c)] for c in node.children]


def deserialize_tree(node: RolloutNode, serialized: list[Any]) -> None:
    """Add the output of `serialize_tree` below `node`."""
    assert node.chat_encoder
    for token_ids, log_probs, children in serialized:
        completion = build_completion(node.chat_encoder, node.prompt, token_ids, log_probs)
        deserialize_tree(node.add_completion(completion), children)
