"""The unmodified transformers model and its inputs, for the peers."""

from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from PIL import Image

from foresight_train.loop.messages import Message
from foresight_train.models.families import get_family
from speed.job import LORA_RANK, Job


def load_model(job: Job) -> tuple[Any, Any]:
    """Return the model, and a processor that does not split images and gives our token counts."""
    dtype = torch.bfloat16 if job.bf16 else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(job.model, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(job.model, padding_side="left")
    image_processor, (width, height) = processor.image_processor, job.format.image_size
    if model.config.model_type == "smolvlm":
        image_processor.do_image_splitting, image_processor.size.longest_edge = False, width
        image_processor.max_image_size = {"longest_edge": width}
        pixels_per_token = model.config.vision_config.patch_size * model.config.scale_factor
        processor.image_seq_len = (width // pixels_per_token) ** 2
    else:
        image_processor.size.shortest_edge = image_processor.size.longest_edge = width * height
    return model.to("cuda" if job.on_gpu else "cpu"), processor


def build_lora_config(model: Any) -> Any:
    """Return a peft config with our side's rank and target modules."""
    targets = get_family(model.config.model_type).lora_target_regex
    return peft.LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules=targets)


def format_chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return `messages` as input for a chat template, with a placeholder for each image."""
    return [
        {
            "role": m.role,
            "content": [*({"type": "image"} for _ in m.images), {"type": "text", "text": m.text}],
        }
        for m in messages
    ]


def render_images(messages: Sequence[Message]) -> list[Image.Image]:
    """Return the images of `messages`, in order."""
    return [Image.fromarray(image.render_pixels()) for m in messages for image in m.images]


def encode_chats(processor: Any, chats: Sequence[Sequence[Message]]) -> Any:
    """Return the model inputs of `chats` as one left-padded batch, with generation prompts."""
    texts = [
        processor.apply_chat_template(format_chat(c), add_generation_prompt=True) for c in chats
    ]
    images = list(map(render_images, chats))
    return processor(text=texts, images=images, padding=True, return_tensors="pt")
