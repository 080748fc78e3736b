"""The prefix-tree forward pass, on the model that verl has built and sharded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from foresight_train.grpo.verl.prefix_tree import merge_sequences
from foresight_train.models.families.qwen3_vl import Qwen3VL
from foresight_train.models.tree.tokens import TokenNode
from foresight_train.models.vlm import Vlm


@dataclass(frozen=True)
class ImagePatches:
    """One image as the processor outputs it. Instances compare by the digest of their pixels."""

    digest: bytes
    pixel_values: Tensor = field(compare=False)


def _split_images(inputs: dict[str, Tensor] | None) -> list[ImagePatches]:
    if not inputs or "pixel_values" not in inputs:
        return []
    chunks = inputs["pixel_values"].cpu().contiguous().chunk(len(inputs["image_grid_thw"]))
    return [ImagePatches(xxh3_128_digest(c.view(torch.uint8).numpy().data), c) for c in chunks]


class ShardedVlm(Vlm):
    """A `Vlm` under FSDP, whose images arrive already processed."""

    family: Qwen3VL

    @property
    def is_vision_encoder_trainable(self) -> bool:
        """Disables the feature cache: all ranks must call each sharded layer equally often."""
        return True

    def _encode_images(self, images: Sequence[Any]) -> Tensor:
        patches = torch.cat([image.pixel_values for image in images]).to(self.device)
        return self.family.encode_patches(patches, len(images))

    def build_prefix_trees(self, batch: Any) -> list[TokenNode]:
        """Return the node in which each row of verl's `batch` ends."""
        sequences = [ids.cpu().numpy() for ids in batch["input_ids"].unbind()]
        inputs = batch.get("multi_modal_inputs", [None] * len(sequences))
        images = [_split_images(getattr(row, "data", row)) for row in inputs]
        image_length = self.family.image_position_ids.shape[1]
        return merge_sequences(sequences, images, self.model.config.image_token_id, image_length)

    def compute_logits_at_indices(
        self, last_nodes: Sequence[TokenNode], indices: Sequence[Sequence[int]]
    ) -> Tensor:
        """Return [indices, vocabulary] logits, after the tokens at each row's `indices`."""
        packed, sources = self.create_packer().pack_nodes(last_nodes), []
        for last_node, row_indices in zip(last_nodes, indices, strict=True):
            row = [i for node in last_node.get_path_from_root() for i in packed.node_spans[node]]
            sources += [row[index] for index in row_indices]
        hidden = self(packed)
        if not packed.images:  # verl's padding rows must still run the sharded vision encoder.
            blank = torch.zeros(*self.format.image_size[::-1], 3, dtype=torch.uint8).numpy()
            hidden = hidden + 0 * self.family.encode_images([blank]).sum()
        return self.model.lm_head(hidden[torch.tensor(sources, dtype=torch.long)])
