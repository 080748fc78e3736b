"""Loading models, and saving checkpoints together with their episode format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.devices import get_default_device
from foresight_train.models.families import get_family
from foresight_train.models.finetuning import FinetuningConfig, configure_trainable_parameters
from foresight_train.models.manifest import (
    FORMAT_VERSION,
    MODEL_MANIFEST_FILENAME,
    ModelManifest,
    TrainingDataFingerprint,
    is_hub_name,
    read_model_manifest,
)
from foresight_train.models.memory import configure_allocator
from foresight_train.models.options import Precision
from foresight_train.models.vlm import Vlm
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty


@dataclass(frozen=True)
class LoadedModel:
    """A model, and the metadata that its checkpoint stores."""

    vlm: Vlm
    adapter: Any
    """The `PeftModel` that wraps the modules of `vlm`, or None without LoRA."""
    base: str
    """The directory or Hub name of the full weights."""
    training_data_fingerprint: TrainingDataFingerprint = field(
        default_factory=TrainingDataFingerprint
    )


def resolve_dtype(precision: Precision) -> torch.dtype:
    """Return the compute dtype. `auto` is bfloat16 if the hardware supports it natively."""
    if precision == "auto":
        if torch.cuda.is_available():
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        precision = "bf16" if has_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _resolve_source(source: str | Path) -> tuple[str, str]:
    """Return the absolute names of `source` and of its full weights, which differ with LoRA."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path = Path(source)
    if not path.is_dir() and not is_hub_name(source):
        raise InputError(f"There is no model directory {source}.")
    manifest = read_model_manifest(source)
    name = str(path.resolve()) if path.is_dir() else str(source)
    return name, manifest.base if manifest and manifest.base else name


@contextmanager
def _open_base_model(base: str) -> Iterator[Any]:
    """Yield the transformers config of `base`, and convert the block's errors to `InputError`."""
    try:
        config = transformers.AutoConfig.from_pretrained(base)
        get_family(config.model_type)
        yield config
    except (InputError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load the model '{base}': {error}") from None


def load_transformers_config(source: str | Path) -> Any:
    """Return the transformers config of `source`, or of its base model for a LoRA checkpoint."""
    with _open_base_model(_resolve_source(source)[1]) as config:
        return config


def resolve_format(source: str | Path, format: EpisodeFormat | None = None) -> EpisodeFormat:
    """Return the episode format that `load` uses for `source`, without reading any weights.

    The checkpoint's format takes precedence over `format`. With neither, the result is the default
    format with the model family's image size.
    """
    if manifest := read_model_manifest(source):
        return manifest.format
    if format:
        return format
    config = load_transformers_config(source)
    return EpisodeFormat(image_size=get_family(config.model_type).get_default_image_size(config))


def download_model(source: str | Path) -> None:
    """Download the base model of `source` to the Hub cache, so that `load` needs no network."""
    if not Path(base := _resolve_source(source)[1]).is_dir():
        with _open_base_model(base):
            snapshot_download(base, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])


def _get_weight_dtype(config: FinetuningConfig | None, compute_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if config and not config.lora_rank else compute_dtype


def load(
    source: str | Path,
    format: EpisodeFormat | None = None,
    finetuning_config: FinetuningConfig | None = None,
    precision: Precision = "auto",
) -> LoadedModel:
    """Load a model onto the default device.

    Args:
        source: A checkpoint, a transformers model directory or a Hub name.
        format: The episode format, used only if `source` stores none.
        finetuning_config: Selects the trainable parameters. With None, the model is frozen.
        precision: The compute precision. Trainable parameters are always float32.

    Raises:
        InputError: `source` is missing or damaged, or no model family supports it.
    """
    configure_allocator()
    name, base = _resolve_source(source)
    dtype = resolve_dtype(precision)
    with _open_base_model(base):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            base, dtype=_get_weight_dtype(finetuning_config, dtype)
        )
        processor = transformers.AutoProcessor.from_pretrained(base)
    model.requires_grad_(False)

    adapter = None
    if base != name:
        try:
            is_trainable = finetuning_config is not None
            adapter = peft.PeftModel.from_pretrained(model, name, is_trainable=is_trainable)
        except (ValueError, SafetensorError) as error:
            raise InputError(f"The adapter in {name} is missing or damaged: {error}") from None
        if finetuning_config and not finetuning_config.lora_rank:
            model, adapter = adapter.merge_and_unload(), None
    if finetuning_config and adapter is None:
        adapter = configure_trainable_parameters(model, finetuning_config)
    vlm = Vlm(model.to(get_default_device()), processor, resolve_format(source, format), dtype)
    if finetuning_config and finetuning_config.activation_checkpointing:
        vlm.enable_gradient_checkpointing()
    return LoadedModel(vlm, adapter, base, TrainingDataFingerprint.read_from_checkpoint(source))


def load_on_meta_device(
    source: str | Path,
    format: EpisodeFormat | None,
    finetuning_config: FinetuningConfig,
    precision: Precision,
) -> Vlm:
    """Build the model of `load` with its shapes and tokenizer but no weights. It cannot run."""
    _, base = _resolve_source(source)
    dtype = resolve_dtype(precision)
    with _open_base_model(base) as config:
        processor = transformers.AutoProcessor.from_pretrained(base)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=_get_weight_dtype(finetuning_config, dtype)
        )
        configure_trainable_parameters(model, finetuning_config)
    return Vlm(model, processor, resolve_format(source, format), dtype)


@contextmanager
def open_checkpoint_writer(loaded: LoadedModel, output_directory: str | Path) -> Iterator[Path]:
    """Write a checkpoint atomically. Yield its temporary directory, so that files can be added."""
    check_output_path_is_empty(Path(output_directory))
    with atomic_write(Path(output_directory)) as directory:
        if loaded.adapter is None:
            loaded.vlm.model.save_pretrained(directory)
            loaded.vlm.processor.save_pretrained(directory)
        else:
            # By default, peft queries the Hub to find out whether the embeddings were resized.
            loaded.adapter.save_pretrained(directory, save_embedding_layers=False)
        base = None if loaded.adapter is None else loaded.base
        manifest = ModelManifest(version=FORMAT_VERSION, format=loaded.vlm.format, base=base)
        manifest_json = manifest.model_dump_json(indent=2)
        (directory / MODEL_MANIFEST_FILENAME).write_text(manifest_json, "utf-8")
        loaded.training_data_fingerprint.write_to_checkpoint(directory)
        yield directory


def save_checkpoint(loaded: LoadedModel, output_directory: str | Path) -> None:
    """Write the adapter, or the full weights if there is none, atomically with the manifest."""
    with open_checkpoint_writer(loaded, output_directory):
        pass
