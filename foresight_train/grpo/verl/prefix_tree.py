"""Merging verl's sequences back into prefix trees, so that shared tokens are computed once."""

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from foresight_train.models.tree.packing import Indices
from foresight_train.models.tree.tokens import TokenNode, collect_nodes_with_ancestors


def merge_sequences(
    sequences: Sequence[Indices],
    images: Sequence[Sequence[Hashable]],
    image_token_id: int,
    tokens_per_image: int,
) -> list[TokenNode]:
    """Return the node in which each of `sequences` ends. `images` lists each sequence's images."""
    image_indices: dict[Any, int] = {}
    rows = [sequence.copy() for sequence in sequences]
    for tokens, row_images in zip(rows, images, strict=True):
        # Placeholders match only if their images do, so each image gets a negative id.
        ids = [-1 - image_indices.setdefault(image, len(image_indices)) for image in row_images]
        tokens[tokens == image_token_id] = np.repeat(ids, tokens_per_image)
    distinct_images, last_nodes = list(image_indices), {}

    def add_branches(row_indices: list[int], start: int, parent: TokenNode | None) -> None:
        first_tokens = {index: int(rows[index][start]) for index in row_indices}
        get_token = first_tokens.__getitem__
        for _, matching in groupby(sorted(row_indices, key=get_token), get_token):
            group = list(matching)
            min_length = min(len(rows[index]) for index in group)
            block = np.array([rows[index][start:min_length] for index in group])
            prefix = block[0, : np.append((block == block[0]).all(0), False).argmin()]
            starts = np.flatnonzero(prefix < 0)[::tokens_per_image].tolist()
            node_images = tuple(distinct_images[-1 - prefix[index]] for index in starts)
            token_ids = np.where(prefix < 0, image_token_id, prefix).tolist()
            node, end = (
                TokenNode(token_ids, parent, node_images, tuple(starts)),
                start + len(prefix),
            )
            last_nodes.update({index: node for index in group if len(rows[index]) == end})
            add_branches([index for index in group if index not in last_nodes], end, node)

    add_branches(list(range(len(rows))), 0, None)
    return [last_nodes[index] for index in range(len(rows))]


def partition_micro_batches(last_nodes: Sequence[TokenNode], max_tokens: int) -> list[list[int]]:
    """Group row indices so that rows with a shared prefix stay together. A long row goes alone."""
    order = {node: index for index, node in enumerate(collect_nodes_with_ancestors(last_nodes))}
    paths = [node.get_path_from_root() for node in last_nodes]
    micro_batches: list[list[int]] = []
    nodes: set[TokenNode] = set()
    for row in sorted(range(len(paths)), key=lambda row: [order[node] for node in paths[row]]):
        nodes |= set(paths[row])
        if not micro_batches or sum(len(node.token_ids) for node in nodes) > max_tokens:
            micro_batches.append([])
            nodes = set(paths[row])
        micro_batches[-1].append(row)
    return micro_batches
