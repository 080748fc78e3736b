"""Exporting a checkpoint that stock transformers can load."""

from pathlib import Path
from string import Template

from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.utils.files import check_output_path_is_empty


def export_model(source: str | Path, output_directory: str | Path) -> None:
    """Write merged weights in the base model's dtype, the processor, the format and a card."""
    check_output_path_is_empty(output_directory := Path(output_directory))
    dtype = checkpoint.load_transformers_config(source).dtype
    loaded = checkpoint.load(source, None, FinetuningConfig(lora_rank=0), "fp32")
    vlm = loaded.vlm
    vlm.model.to(dtype)
    generation = vlm.model.generation_config
    eos_ids = generation.eos_token_id or []
    other_ids = set(eos_ids if isinstance(eos_ids, list) else [eos_ids]) - {
        vlm.chat_encoder.eos_token_id
    }
    generation.eos_token_id = [vlm.chat_encoder.eos_token_id, *sorted(other_ids)]
    card = Template(Path(__file__).with_name("model_card.md").read_text(encoding="utf-8"))
    text = card.substitute(
        model_type=vlm.model.config.model_type,
        episodes=len(loaded.training_data_fingerprint.episodes) or "unrecorded",
        frames=vlm.format.frames,
    )
    with checkpoint.open_checkpoint_writer(loaded, output_directory) as directory:
        (directory / "README.md").write_text(text, encoding="utf-8")
