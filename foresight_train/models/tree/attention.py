"""Attention over prefix trees and over batches of images, registered with transformers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

TREE_ATTENTION = "foresight_tree"
IMAGE_ATTENTION = "foresight_images"

_MAX_SCORES_PER_CHUNK = 1 << 21


@dataclass
class TreeKvCache:
    """The keys and values of earlier forward passes, with one batch row for each tree."""

    layers: dict[int, Tensor] = field(default_factory=dict)
    """By layer index: [2 (keys, values), trees, heads, length, head size]."""
    reallocation_count: int = 0
    """The number of allocations so far. Each one invalidates captured CUDA graphs."""

    def reserve_layer(self, layer: int, like: Tensor, tree_count: int, length: int) -> Tensor:
        """Return a view of `layer`'s cache, [2, tree_count, heads, length, head size].

        The cache grows as needed. `like`, [tokens, heads, head size], gives its dtype and device.
        """
        cache = self.layers.get(layer)
        if cache is None or cache.shape[1] < tree_count or cache.shape[3] < length:
            _, heads, size = like.shape
            old_cache = like.new_zeros(2, 0, heads, 0, size) if cache is None else cache
            _, old_count, _, old_length, _ = old_cache.shape
            # On CPU, allocate exactly `length`, because reading a slice copies it. On CUDA,
            # allocate 1.5 x `length`, because reallocation invalidates captured graphs.
            headroom = length // 2 if like.is_cuda and length > old_length else 0
            capacity = max(old_length, length + headroom)
            cache = like.new_zeros(2, max(tree_count, old_count), heads, capacity, size)
            cache[:, :old_count, :, :old_length] = old_cache
            self.layers[layer] = cache
            self.reallocation_count += 1
        return cache[:, :tree_count, :, :length]


@dataclass(frozen=True)
class TreeLayout:
    """The fields of `PackedBatch` that attention needs, on the model's device.

    Without `cache`, `key_indices` indexes the packed tokens instead of the cache positions.
    """

    batch_indices: Tensor
    cache_positions: Tensor
    block_token_indices: Tensor
    query_indices: Tensor
    key_indices: Tensor | None
    cache_shape: tuple[int, int]
    cache: TreeKvCache | None


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Compute attention on [batch, heads, tokens, head size] inputs, with an additive `mask`."""
    if query.is_cuda or value.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    # On CPU, matrix products use the bf16 instructions and the fused kernel does not.
    def compute_chunk(query: Tensor, key: Tensor, value: Tensor, mask: Any = None) -> Tensor:
        scores = (query * scale) @ key.mT
        return (scores if mask is None else scores.add_(mask)).softmax(-1) @ value

    size = max(1, _MAX_SCORES_PER_CHUNK // (query.shape[1] * query.shape[2] * key.shape[2]))
    chunks = (tensor.split(size) for tensor in (query, key, value, mask) if tensor is not None)
    return torch.cat(list(map(compute_chunk, *chunks, strict=True)))


def _gather_blocks(tensor: Tensor, indices: Tensor) -> Tensor:
    """Gather [tokens, heads, size] by [blocks, length] into [blocks, heads, length, size]."""
    return tensor.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


def compute_tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    tree: TreeLayout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute attention over packed trees, or stock SDPA if `tree` is None.

    The inputs are [1, heads, tokens, head size] and the output is [1, tokens, heads, head size].
    Blocks are padded to a common length only here, so the other layers compute no padding.
    """
    if tree is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    _, heads, token_count, size = query.shape
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if tree.cache is None:
        assert tree.key_indices is not None
        keys, values = (_gather_blocks(x, tree.key_indices) for x in (key, value))
    else:
        keys, values = tree.cache.reserve_layer(module.layer_idx, value, *tree.cache_shape)
        keys[tree.batch_indices, :, tree.cache_positions] = key
        values[tree.batch_indices, :, tree.cache_positions] = value
        if tree.key_indices is not None:
            rows = tree.batch_indices[tree.block_token_indices[:, :1]]
            keys, values = (x[rows, :, tree.key_indices].transpose(1, 2) for x in (keys, values))
    # Folding the heads of a key-value group into the query axis avoids repeating the keys.
    queries = _gather_blocks(query, tree.block_token_indices)
    queries = queries.reshape(len(queries), key.shape[1], -1, size)
    output = compute_attention(queries, keys, values, attention_mask, kwargs["scaling"])
    output = output.reshape(len(queries), heads, -1, size).transpose(1, 2).reshape(-1, heads, size)
    return output.index_select(0, tree.query_indices).view(1, token_count, heads, size), None


def compute_image_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    image_count: int = 1,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute attention within each image. A batch row concatenates `image_count` of equal size."""
    batch_size, heads, token_count, size = query.shape
    query, key, value = (
        x.transpose(1, 2).reshape(batch_size * image_count, -1, heads, size).transpose(1, 2)
        for x in (query, key, value)
    )
    output = compute_attention(query, key, value, attention_mask, kwargs["scaling"])
    return output.transpose(1, 2).reshape(batch_size, token_count, heads, size), None


def build_additive_mask(attention_mask: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Convert a boolean [blocks, queries, keys] mask to [blocks, 1, group_size x queries, keys].

    `group_size` is the number of query heads for each key-value head.
    """
    mask = torch.zeros_like(attention_mask, dtype=dtype).masked_fill_(~attention_mask, -torch.inf)
    return mask.repeat(1, group_size, 1)[:, None]


AttentionInterface.register(TREE_ATTENTION, compute_tree_attention)
AttentionInterface.register(IMAGE_ATTENTION, compute_image_attention)
AttentionMaskInterface.register(TREE_ATTENTION, AttentionMaskInterface()["sdpa"])
AttentionMaskInterface.register(IMAGE_ATTENTION, AttentionMaskInterface()["sdpa"])
