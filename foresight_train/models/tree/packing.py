"""Packing prefix trees for a forward pass: whole for training, or incrementally for sampling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foresight_train.loop.messages import ImageRef
from foresight_train.models.tree.tokens import TokenNode

Indices = NDArray[np.int64]

_MAX_BLOCK_LENGTH = 192
_CACHE_LENGTH_MULTIPLE = 64


@dataclass(frozen=True)
class PackedBatch:
    """The tokens of one forward pass, concatenated without padding.

    Each tree has one row of the KV cache, with a position for each of its tokens from all passes.
    Attention splits a row's new tokens into blocks, and a block reads only the keys of its nodes
    and their ancestors, so the cost is linear in the number of branches.
    """

    input_ids: Indices
    """[tokens]."""
    position_ids: Indices
    """[3, tokens]: time, height and width positions. The three are equal outside images."""
    batch_indices: Indices
    """[tokens]: each token's cache row, which is the index of its tree."""
    cache_positions: Indices
    """[tokens]: each token's index within its cache row."""
    cache_shape: tuple[int, int]
    """The number of cache rows, and the length of each."""
    block_token_indices: Indices
    """[blocks, queries]: indices into `input_ids` for each block, padded with repeats."""
    query_indices: Indices
    """[tokens]: each token's index in the flattened `block_token_indices`."""
    key_indices: Indices | None
    """[blocks, keys]: the cache positions that each block reads. None if block i reads row i."""
    attention_mask: NDArray[np.bool_]
    """[blocks, queries, keys]: True where the query attends to the key."""
    images: list[ImageRef]
    image_token_indices: Indices
    """Indices into `input_ids` of the placeholder tokens of `images`, in order."""
    node_spans: dict[TokenNode, range]
    """Indices into `input_ids` of each node's new tokens."""

    def compute_key_token_indices(self) -> Indices:
        """Return `key_indices` as indices into `input_ids`. The batch must hold whole trees."""
        token_indices = np.zeros(self.cache_shape, np.int64)
        token_indices[self.batch_indices, self.cache_positions] = np.arange(len(self.input_ids))
        if self.key_indices is None:
            return token_indices
        return token_indices[self.batch_indices[self.block_token_indices[:, :1]], self.key_indices]


@dataclass(slots=True)
class _NodeState:
    row: int
    path: list[int]
    """The node ids from the root to this node. Nodes are numbered in the order of packing."""
    next_position: int = 0
    packed_count: int = 0


def _pad_to_shape(array: NDArray[np.int32], *shape: int) -> NDArray[np.int32]:
    padding = [(0, max(0, target - size)) for target, size in zip(shape, array.shape, strict=True)]
    return np.pad(array, padding, constant_values=-1) if np.any(padding) else array


def _stack_blocks(blocks: list[Indices], fill: int | None = None) -> Indices:
    """Pad each block with `fill`, or by default with its first entry, and stack them."""
    stacked = np.empty((len(blocks), max(map(len, blocks))), np.int64)
    for row, block in zip(stacked, blocks, strict=True):
        row[: len(block)], row[len(block) :] = block, block[0] if fill is None else fill
    return stacked


class TreePacker:
    """Packs token nodes into batches. Across calls, it packs each token exactly once.

    Args:
        image_position_ids: [3, tokens]: the positions of an image's tokens, from its first token.
        incremental: Round the cache length up, so that a growing KV cache is seldom reallocated.
    """

    def __init__(self, image_position_ids: Indices, incremental: bool = False) -> None:
        self._length_multiple = _CACHE_LENGTH_MULTIPLE if incremental else 1
        self._image_position_ids = image_position_ids
        self._states: dict[TokenNode, _NodeState] = {}
        self._row_lengths: list[int] = []
        self._cache_node_ids = np.zeros((0, 0), np.int32)
        """[rows, cache length]: the node id of the token at each cache position, or -1."""
        self._paths = np.zeros((0, 0), np.int32)
        """[nodes, max depth + 1]: each node's `path`, padded with -1."""
        self._depths = np.zeros(0, np.int64)

    def _iter_pending(self, nodes: Iterable[TokenNode]) -> Iterator[tuple[TokenNode, _NodeState]]:
        """Yield nodes with unpacked tokens, parents first. Pack each before taking the next."""
        states = self._states
        for node in nodes:
            if (state := states.get(node)) is None:
                if node.parent is None:
                    state = _NodeState(len(self._row_lengths), [len(states)])
                    self._row_lengths.append(0)
                else:
                    yield from self._iter_pending([node.parent])
                    parent = states[node.parent]
                    path = [*parent.path, len(states)]
                    state = _NodeState(parent.row, path, parent.next_position)
                states[node] = state
            if state.packed_count < len(node.token_ids):
                yield node, state

    def _compute_position_offsets(self, node: TokenNode) -> Indices:
        """Return [3, tokens] positions relative to the first token, for a node with images."""
        offsets = np.arange(len(node.token_ids))[None].repeat(3, axis=0)
        image_positions = self._image_position_ids
        for start in node.image_start_indices:
            end = start + image_positions.shape[1]
            offsets[:, start:end] = offsets[0, start] + image_positions
            offsets[:, end:] -= image_positions.shape[1] - image_positions.max() - 1
        return offsets

    def pack_nodes(self, nodes: Iterable[TokenNode]) -> PackedBatch:
        """Pack the tokens of `nodes` and their ancestors that no earlier call has packed."""
        input_ids: list[int] = []
        images: list[ImageRef] = []
        image_token_indices: list[int] = []
        segments, node_spans, image_segments = [], {}, []
        for node, state in self._iter_pending(nodes):
            start, count = len(input_ids), len(node.token_ids) - state.packed_count
            node_spans[node] = range(start, start + count)
            length = self._row_lengths[state.row]
            segments.append((count, start, state.row, length, state.next_position, state.path[-1]))
            input_ids += node.token_ids[state.packed_count :]
            state.packed_count += count
            self._row_lengths[state.row] += count
            if node.images:
                images += node.images
                for index in (start + offset for offset in node.image_start_indices):
                    image_token_indices += range(index, index + self._image_position_ids.shape[1])
                positions = state.next_position + self._compute_position_offsets(node)
                image_segments.append((start, positions))
                state.next_position = int(positions[0, -1]) + 1
            else:
                state.next_position += count

        table = np.array(segments)
        token_table = table[:, 1:].repeat(table[:, 0], axis=0).T.copy()
        starts, rows, cache_positions, start_positions, node_ids = token_table
        offsets = np.arange(len(input_ids)) - starts
        cache_positions += offsets
        position_ids = (start_positions + offsets)[None].repeat(3, axis=0)
        for start, positions in image_segments:
            position_ids[:, start : start + positions.shape[1]] = positions
        max_length = max(self._row_lengths)
        cache_shape = len(self._row_lengths), max_length + -max_length % self._length_multiple
        self._cache_node_ids = _pad_to_shape(self._cache_node_ids, *cache_shape)
        self._cache_node_ids[rows, cache_positions] = node_ids
        self._record_new_paths()
        blocks, query_indices, key_indices = self._build_blocks(rows, cache_positions, node_ids)
        return PackedBatch(
            input_ids=np.array(input_ids),
            position_ids=position_ids,
            batch_indices=rows,
            cache_positions=cache_positions,
            cache_shape=cache_shape,
            block_token_indices=blocks,
            query_indices=query_indices,
            key_indices=None if key_indices is None else np.maximum(key_indices, 0),
            attention_mask=self._build_attention_mask(
                rows[blocks[:, :1]], cache_positions[blocks], node_ids[blocks], key_indices
            ),
            images=images,
            image_token_indices=np.array(image_token_indices, dtype=np.int64),
            node_spans=node_spans,
        )

    def _record_new_paths(self) -> None:
        if (old_count := len(self._paths)) < len(self._states):
            paths = [state.path for state in list(self._states.values())[old_count:]]
            self._paths = _pad_to_shape(self._paths, len(self._states), max(map(len, paths)))
            for node_id, path in enumerate(paths, old_count):
                self._paths[node_id, : len(path)] = path
            self._depths = (self._paths >= 0).sum(1) - 1

    def _build_blocks(
        self, rows: Indices, cache_positions: Indices, node_ids: Indices
    ) -> tuple[Indices, Indices, Indices | None]:
        """Return `block_token_indices`, `query_indices`, and `key_indices` padded with -1."""
        counts = np.bincount(rows, minlength=len(self._row_lengths))
        if counts.max() <= _MAX_BLOCK_LENGTH:
            old_lengths = np.array(self._row_lengths) - counts
            query_indices = rows * counts.max() + cache_positions - old_lengths[rows]
            # A row without new tokens repeats token 0, and its output is ignored.
            padded_blocks = np.zeros((len(counts), counts.max()), np.int64)
            padded_blocks.ravel()[query_indices] = np.arange(len(rows))
            return padded_blocks, query_indices, None
        blocks = [
            block
            for row_tokens in np.split(np.argsort(rows, kind="stable"), counts.cumsum()[:-1])
            if len(row_tokens)
            for block in np.array_split(row_tokens, -(-len(row_tokens) // _MAX_BLOCK_LENGTH))
        ]
        padded_blocks, query_indices, key_indices = _stack_blocks(blocks), np.empty_like(rows), []
        for index, block in enumerate(blocks):
            query_indices[block] = index * padded_blocks.shape[1] + np.arange(len(block))
            key_node_ids = self._cache_node_ids[rows[block[0]], : cache_positions[block[-1]] + 1]
            ancestors = self._paths[np.unique(node_ids[block])]
            key_indices.append(np.flatnonzero(np.isin(key_node_ids, ancestors)))
        return padded_blocks, query_indices, _stack_blocks(key_indices, -1)

    def _build_attention_mask(
        self, rows: Indices, cache_positions: Indices, node_ids: Indices, keys: Indices | None
    ) -> NDArray[np.bool_]:
        """A token attends to itself and the earlier tokens of its node and of its ancestors."""
        if keys is None:
            key_node_ids = self._cache_node_ids
            keys = np.arange(key_node_ids.shape[1])[None]
        else:
            key_node_ids = np.where(keys < 0, -1, self._cache_node_ids[rows, keys])
        paths = self._paths[node_ids].transpose(0, 2, 1)
        # [blocks, keys, queries]: the query's ancestor at the depth of the key's node.
        ancestors = paths[np.arange(len(node_ids))[:, None], self._depths[key_node_ids]]
        is_ancestor = (ancestors == key_node_ids[:, :, None]) & (key_node_ids >= 0)[:, :, None]
        mask = is_ancestor.transpose(0, 2, 1) & (keys[:, None] <= cache_positions[:, :, None])
        # Padding attends to the root's first token, like every real query, so softmax has no NaN.
        mask[:, :, 0] = True
        return np.ascontiguousarray(mask)
