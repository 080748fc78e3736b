"""A vision-language model that runs on prefix trees of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import ImageRef
from foresight_train.models.chat import ChatEncoder
from foresight_train.models.families import get_family
from foresight_train.models.families.base import DeepstackFeatures
from foresight_train.models.features import FeatureCache
from foresight_train.models.linear import fuse_linear_layers, prepack_weights
from foresight_train.models.tree.attention import (
    TREE_ATTENTION,
    TreeKvCache,
    TreeLayout,
    build_additive_mask,
)
from foresight_train.models.tree.packing import PackedBatch, TreePacker
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode, unpack_token_bitmasks
from foresight_train.utils.errors import InputError


class Vlm(nn.Module):
    """Wraps a transformers model so that each shared prefix and each image is computed once.

    Args:
        model: The transformers model. Its attention and linear layers are switched in place.
        processor: Its processor.
        format: The prompts and image settings of its episodes.
        dtype: The compute dtype. Trainable parameters stay in float32.
    """

    def __init__(
        self, model: Any, processor: Any, format: EpisodeFormat, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.model = model
        self.processor = processor
        self.format = format
        self.dtype = dtype
        self.family = get_family(model.config.model_type)(model, processor, format.image_size)
        self.chat_encoder = ChatEncoder(processor, self.family.image_placeholder_text)
        self.family.decoder.set_attn_implementation(TREE_ATTENTION)
        self.feature_cache = FeatureCache(self._encode_images)
        fuse_linear_layers(model)
        self.eval()  # Dropout would give the sampler and the trainer different distributions.

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def vocab_size(self) -> int:
        return self.model.lm_head.out_features

    @property
    def is_vision_encoder_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.family.vision_encoder.parameters())

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that require gradients."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load a full state dict and clear the feature cache. A tied weight needs only one key."""
        if missing := dict(self.model.named_parameters()).keys() - weights.keys():
            raise RuntimeError(f"{len(missing)} weights are missing, such as {min(missing)}.")
        self.model.load_state_dict(weights, strict=False)
        self.feature_cache.clear()

    def enable_gradient_checkpointing(self) -> None:
        """Recompute the decoder's layers in the backward pass, with dropout still disabled."""
        decoder = self.family.decoder
        # ZeRO-3 frees frozen weights after the forward pass, which fails the determinism check.
        decoder.gradient_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        for layer in decoder.layers:
            # A layer checkpoints only in training mode. Dropout is in its children, left in eval.
            layer.training = True

    def prepare_decoding(self) -> None:
        """Pack the weights for decoding, so that the first request does not pay for it."""
        with self.autocast():
            prepack_weights(self.family.decoder, self.model.lm_head)

    def create_packer(self, incremental: bool = False) -> TreePacker:
        """Return a `TreePacker` for this model's images. Use `incremental` with a KV cache."""
        return TreePacker(self.family.image_position_ids, incremental)

    def autocast(self, cache_enabled: bool = True) -> torch.autocast:
        """Return the autocast context for the compute dtype."""
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled)

    def _to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def _encode_images(self, images: Sequence[ImageRef]) -> Tensor:
        return self.family.encode_images([image.render_pixels() for image in images])

    def _compute_image_features(self, images: Sequence[ImageRef]) -> Tensor:
        """Return [image tokens, depth, hidden], encoding each distinct image once."""
        unique_images = {image: index for index, image in enumerate(dict.fromkeys(images))}
        if self.is_vision_encoder_trainable:
            self.feature_cache.clear()
            features = self._encode_images(list(unique_images))
        else:
            features = torch.stack(self.feature_cache.get_features(list(unique_images)))
        indices = self._to_tensor([unique_images[image] for image in images])
        return self.family.project_image_features(features).index_select(0, indices).flatten(0, 1)

    def forward(self, packed: PackedBatch, cache: TreeKvCache | None = None) -> Tensor:
        """Return the final hidden state of each packed token, [tokens, hidden].

        Args:
            packed: Without `cache`, it must hold whole trees.
            cache: The keys and values of the same packer's earlier batches. It is updated in place.
        """
        self.check_length(packed)
        key_indices = packed.key_indices if cache else packed.compute_key_token_indices()
        layout = TreeLayout(
            batch_indices=self._to_tensor(packed.batch_indices),
            cache_positions=self._to_tensor(packed.cache_positions),
            block_token_indices=self._to_tensor(packed.block_token_indices),
            query_indices=self._to_tensor(packed.query_indices),
            key_indices=None if key_indices is None else self._to_tensor(key_indices),
            cache_shape=packed.cache_shape,
            cache=cache,
        )
        with self.autocast():
            embeddings = self.family.decoder.embed_tokens(self._to_tensor(packed.input_ids))
            deepstack = None
            if packed.images:
                features = self._compute_image_features(packed.images).to(embeddings.dtype)
                image_indices = self._to_tensor(packed.image_token_indices)
                embeddings = embeddings.index_copy(0, image_indices, features[:, 0])
                image_mask = torch.zeros(len(embeddings), dtype=torch.bool, device=self.device)
                deepstack = image_mask.index_fill_(0, image_indices, True), features[:, 1:]
            position_ids, mask = map(self._to_tensor, (packed.position_ids, packed.attention_mask))
            return self.run_decoder(embeddings, position_ids, mask, layout, deepstack)

    def check_length(self, packed: PackedBatch) -> None:
        """Raise `InputError` if a position in `packed` is beyond the model's context length."""
        max_positions = self.family.decoder.config.max_position_embeddings
        if packed.position_ids.max() >= max_positions:
            raise InputError(
                f"A chat is longer than the model's {max_positions} positions. "
                "Shorten the goal or the prompts, or use fewer or smaller frames."
            )

    def run_decoder(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        layout: TreeLayout,
        deepstack: DeepstackFeatures | None = None,
    ) -> Tensor:
        """Run the language model on `embeddings`, [tokens, hidden], and return the same shape.

        `position_ids` and `attention_mask` are as in `PackedBatch`. Without `deepstack` there is no
        device synchronization, so a CUDA graph can capture the call.
        """
        decoder = self.family.decoder
        group_size = decoder.config.num_attention_heads // decoder.config.num_key_value_heads
        return decoder(
            inputs_embeds=embeddings[None],
            attention_mask=build_additive_mask(attention_mask, group_size, self.dtype),
            use_cache=False,
            tree=layout,
            **self.family.build_decoder_inputs(position_ids, deepstack),
        ).last_hidden_state[0]

    def compute_next_token_log_probs(
        self, hidden: Tensor, token_bitmasks: Sequence[Any] = (), temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Compute the next-token distribution. Sampling and training both use it.

        Args:
            hidden: [states, hidden] final hidden states.
            token_bitmasks: The tokens that the grammar allows after each state. Empty allows all.
            temperature: Divides the logits.

        Returns:
            Float32 log-probabilities, [states, candidates], and the candidates' sorted token ids.
            The candidates include every token that is allowed after any state.
        """
        head, token_ids = self.model.lm_head, torch.arange(self.vocab_size, device=self.device)
        hidden = hidden / temperature  # Cheaper than scaling logits, and the head has no bias.
        if not token_bitmasks:
            with self.autocast():
                return head(hidden).log_softmax(-1, torch.float32), token_ids
        bits = np.stack(token_bitmasks)
        union = np.flatnonzero(unpack_token_bitmasks([np.bitwise_or.reduce(bits)], self.vocab_size))
        with self.autocast():
            if len(union) > self.vocab_size // 4:
                logits, mask = head(hidden), unpack_token_bitmasks(token_bitmasks, self.vocab_size)
            else:
                token_ids, mask = self._to_tensor(union), bits[:, union >> 3] >> (union & 7) & 1 > 0
                # ZeRO-3 gathers the head's weight only inside the head's forward call.
                if torch.is_grad_enabled():
                    logits = head(hidden)[:, token_ids]
                else:
                    logits = hidden @ head.weight[token_ids].T
        logits = logits.float().masked_fill(self._to_tensor(~mask), -torch.inf)
        return logits.log_softmax(-1), token_ids

    def compute_log_probs(
        self, completions: Sequence[TokenizedCompletion], temperature: float = 1.0
    ) -> Tensor:
        """Return the concatenated log-probabilities of all loss tokens, from one forward pass."""
        packed = self.create_packer().pack_nodes(completion.node for completion in completions)
        state_indices, labels, bitmasks = [], [], []
        for completion in completions:
            node = completion.node
            assert node.parent is not None
            previous_indices = [packed.node_spans[node.parent][-1], *packed.node_spans[node]]
            state_indices += [previous_indices[index] for index in completion.loss_token_indices]
            labels += [node.token_ids[index] for index in completion.loss_token_indices]
            bitmasks += completion.token_bitmasks
        hidden = self(packed).index_select(0, self._to_tensor(state_indices))
        log_probs, token_ids = self.compute_next_token_log_probs(hidden, bitmasks, temperature)
        columns = torch.searchsorted(token_ids, self._to_tensor(labels))
        return log_probs.gather(1, columns[:, None])[:, 0]

    def compute_last_hidden_states(self, nodes: Sequence[TokenNode]) -> Tensor:
        """Return the final hidden state at each node's last token, [nodes, hidden]."""
        packed = self.create_packer().pack_nodes(nodes)
        return self(packed)[self._to_tensor([packed.node_spans[node][-1] for node in nodes])]
