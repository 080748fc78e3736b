"""The model family extension point."""

import sys

import pytest
import transformers

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models import checkpoint
from foresight_train.models.families import FAMILIES_VARIABLE, get_family
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import play
from foresight_train.utils.errors import InputError

USER_MODULE = r"""
from foresight_train.models.families.qwen3_vl import Qwen3VL

class QueryOnly(Qwen3VL):
    lora_target_regex = r".*\.q_proj"

class Other(Qwen3VL):
    model_type = "other"
"""


def test_user_family_overrides_lora_targets(
    tiny_model_directory, world_dataset, tmp_path, monkeypatch
):
    def load_lora_targets():
        config = FinetuningConfig(lora_rank=2)
        vlm = checkpoint.load(tiny_model_directory, finetuning_config=config, precision="fp32").vlm
        return vlm, {name.split(".")[-4] for name, p in vlm.named_parameters() if p.requires_grad}

    assert load_lora_targets()[1] == {
        f"{n}_proj" for n in ("q", "k", "v", "o", "gate", "up", "down")
    }
    (path := tmp_path / "user_families.py").write_text(USER_MODULE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv(FAMILIES_VARIABLE, f"{path}:QueryOnly, {path}:Other,")
    vlm, targets = load_lora_targets()
    assert targets == {"q_proj"}
    assert next(play(vlm, world_dataset.scenes[:1], Sampling()))[0].turns[0].is_valid
    assert [get_family(name).__name__ for name in ("other", "smolvlm")] == ["Other", "SmolVLM"]


def test_unknown_model_type_error_names_the_variable(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{tmp_path}.*'gpt2'.*qwen3_vl.*{FAMILIES_VARIABLE}"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("path", ["json:dumps", "foresight_train.models.families:ModelFamily"])
def test_import_path_that_is_not_a_family_is_rejected(path, monkeypatch):
    monkeypatch.setenv(FAMILIES_VARIABLE, path)
    with pytest.raises(InputError, match=f"'{path}' in {FAMILIES_VARIABLE}"):
        get_family("qwen3_vl")


def test_format_precedence_is_checkpoint_then_argument_then_family(tiny_model_directory, tmp_path):
    format = EpisodeFormat(frames=3)
    assert checkpoint.resolve_format(tiny_model_directory, format).image_size == (96, 64)
    transformers.SmolVLMConfig(vision_config={"image_size": 384}).save_pretrained(tmp_path)
    assert checkpoint.resolve_format(tmp_path, format) == format
    assert checkpoint.resolve_format(tmp_path) == EpisodeFormat(image_size=(384, 384))
    transformers.Qwen3VLConfig().save_pretrained(tmp_path)
    assert checkpoint.resolve_format(tmp_path) == EpisodeFormat()
