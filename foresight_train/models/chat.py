"""Tokenizing a chat turn by turn, with the same result as the model's chat template."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from tokenizers import Tokenizer

from foresight_train.loop.messages import ImageRef, Message
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode

# The template is rendered with these markers, so that user text cannot become a special token.
_TEXT_MARKER, _COMPLETION_MARKER = "\ue000", "\ue001"


def _build_message(role: str, image_count: int = 0, text: str = _TEXT_MARKER) -> dict[str, Any]:
    content = [{"type": "image"}] * image_count + [{"type": "text", "text": text}]
    return {"role": role, "content": content}


_FIRST_TURN = [_build_message("user"), _build_message("assistant", text=_COMPLETION_MARKER)]


class ChatEncoder:
    """Converts messages and completions to token nodes, and completions back to text.

    Args:
        processor: The transformers processor, with its chat template.
        image_placeholder_text: The text that the processor substitutes for one image token.
    """

    def __init__(self, processor: Any, image_placeholder_text: str) -> None:
        self._processor = processor
        self._image_placeholder_text = image_placeholder_text
        self._tokenizer = Tokenizer.from_str(processor.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True  # Tokenize their spelling as ordinary text.
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: id for id, token in added.items() if token.special}
        self._special_regex = re.compile(f"({'|'.join(map(re.escape, self._special_ids))})")
        self._image_token_id = self._special_ids[processor.image_token]
        self._tokens_per_image = image_placeholder_text.count(processor.image_token)
        self._get_segments = cache(self._render_segments)
        self._encode_cached = lru_cache(maxsize=4096)(self._encode_text)

        prompt = processor.apply_chat_template(_FIRST_TURN[:1], add_generation_prompt=True)
        prefix, suffix = processor.apply_chat_template(_FIRST_TURN).split(_COMPLETION_MARKER)
        self.completion_prefix: str = prefix.removeprefix(prompt)
        """The template's text between the generation prompt and a completion, such as a space."""
        self.eos_token_id: int = self._special_ids[self._special_regex.findall(suffix)[0]]

    def _render_segments(self, layout: tuple[tuple[str, int], ...], is_first: bool) -> list[str]:
        """Render messages of (role, image count), and split the text at its special tokens."""
        messages = [_build_message(role, image_count) for role, image_count in layout]
        chat = messages if is_first else _FIRST_TURN + messages
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        text = text.split(_COMPLETION_MARKER)[-1]
        text = text.replace(self._processor.image_token, self._image_placeholder_text)
        return [segment for segment in self._special_regex.split(text) if segment]

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def get_token_text(self, token_id: int) -> str:
        """Return the vocabulary entry of `token_id`, or "" if the tokenizer has none."""
        return self._tokenizer.id_to_token(token_id) or ""

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text`."""
        return len(self._encode_cached(text))

    def encode_prompt(
        self, messages: Sequence[Message], parent: TokenNode | None = None
    ) -> TokenNode:
        """Encode `messages` and the generation prompt. `parent` is the previous completion."""
        layout = tuple((message.role, len(message.images)) for message in messages)
        texts = (message.text for message in messages)
        token_ids: list[int] = []
        for segment in self._get_segments(layout, parent is None):
            if segment in self._special_ids:
                token_ids.append(self._special_ids[segment])
            else:
                text = re.sub(_TEXT_MARKER, lambda _: next(texts), segment)
                token_ids += self._encode_cached(text)
        if parent is not None and parent.token_ids[-1] == self.eos_token_id:
            token_ids.pop(0)  # Only a truncated completion needs the template's EOS token.
        images = [image for message in messages for image in message.images]
        return self.create_node(token_ids, images, parent)

    def create_node(
        self, token_ids: list[int], images: Sequence[ImageRef], parent: TokenNode | None = None
    ) -> TokenNode:
        """Create a node from `token_ids`, which contain the placeholder tokens of `images`."""
        indices = [index for index, token in enumerate(token_ids) if token == self._image_token_id]
        start_indices = tuple(indices[:: self._tokens_per_image])
        return TokenNode(token_ids, parent, tuple(images), start_indices)

    def encode_completion(self, text: str, prompt: TokenNode) -> TokenizedCompletion:
        """Encode `text` and the EOS token as a child of `prompt`. All of them are loss tokens."""
        token_ids = [*self._encode_cached(self.completion_prefix + text), self.eos_token_id]
        return TokenizedCompletion(TokenNode(token_ids, prompt), list(range(len(token_ids))))

    def decode_completion(self, completion: TokenizedCompletion) -> str:
        """Return the text of `completion`, without `completion_prefix` and the EOS token."""
        token_ids = [token for token in completion.node.token_ids if token != self.eos_token_id]
        text = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text.removeprefix(self.completion_prefix)
