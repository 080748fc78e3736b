"""Prefix trees of tokens. Sequences with a common prefix share the nodes of that prefix."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foresight_train.loop.messages import ImageRef


@dataclass(eq=False)
class TokenNode:
    """The tokens of one prompt or completion, which follow those of `parent`."""

    token_ids: list[int]
    parent: TokenNode | None = None
    images: tuple[ImageRef, ...] = ()
    image_start_indices: tuple[int, ...] = ()
    """For each image, the index in `token_ids` of its first placeholder token."""

    def get_path_from_root(self) -> list[TokenNode]:
        """Return the ancestors, root first, followed by this node."""
        return [self] if self.parent is None else [*self.parent.get_path_from_root(), self]

    def get_full_token_ids(self) -> list[int]:
        """Return the whole sequence, from the root to the end of this node."""
        return [token for node in self.get_path_from_root() for token in node.token_ids]


def collect_nodes_with_ancestors(nodes: Iterable[TokenNode]) -> list[TokenNode]:
    """Return `nodes` and their ancestors without duplicates, parents before children."""
    return list(dict.fromkeys(ancestor for node in nodes for ancestor in node.get_path_from_root()))


def iter_micro_batches(
    trees: Sequence[Sequence[TokenNode]], token_budget: int
) -> Iterator[list[int]]:
    """Yield groups of indices into `trees` within `token_budget`. A larger tree is alone."""
    batch: list[int] = []
    token_count = 0
    for index, tree in enumerate(trees):
        size = sum(len(node.token_ids) for node in collect_nodes_with_ancestors(tree))
        if batch and token_count + size > token_budget:
            yield batch
            batch, token_count = [], 0
        batch.append(index)
        token_count += size
    if batch:
        yield batch


@dataclass(eq=False)
class TokenizedCompletion:
    """A sampled or target completion, with the tokens on which the loss is computed."""

    node: TokenNode
    loss_token_indices: list[int]
    """Indices into `node.token_ids`. Tokens that the grammar forced are excluded."""
    token_bitmasks: list[NDArray[np.uint8]] = field(default_factory=list)
    """For each loss token, a bitmask of the ids that the grammar allowed. Empty without one."""
    log_probs: list[float] = field(default_factory=list)
    """For each loss token, its log-probability at sampling time."""


def unpack_token_bitmasks(
    bitmasks: Sequence[NDArray[np.uint8]], vocab_size: int
) -> NDArray[np.bool_]:
    """Unpack little-endian `bitmasks` to a [len(bitmasks), vocab_size] boolean array."""
    return np.unpackbits(np.stack(bitmasks), axis=1, count=vocab_size, bitorder="little").view(bool)
