"""The registry of model families. A family holds everything that is specific to an architecture."""

import os

from foresight_train.models.families.base import ModelFamily
from foresight_train.models.families.qwen3_vl import Qwen3VL
from foresight_train.models.families.smolvlm import SmolVLM
from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object

FAMILIES_VARIABLE = "FORESIGHT_MODEL_FAMILIES"
"""The environment variable with comma-separated import paths of `ModelFamily` subclasses."""

_BUILT_IN_FAMILIES: tuple[type[ModelFamily], ...] = Qwen3VL, SmolVLM


def get_family(model_type: str) -> type[ModelFamily]:
    """Return the family for the `model_type` of a transformers config.

    A family in `$FORESIGHT_MODEL_FAMILIES` overrides a built-in one with the same `model_type`.

    Raises:
        InputError: No family has `model_type`, or an import path does not name a family.
    """
    families = {family.model_type: family for family in _BUILT_IN_FAMILIES}
    for path in filter(None, map(str.strip, os.environ.get(FAMILIES_VARIABLE, "").split(","))):
        family = import_object(path)
        if ModelFamily not in getattr(family, "__mro__", ()) or not hasattr(family, "model_type"):
            raise InputError(
                f"'{path}' in {FAMILIES_VARIABLE} must be a ModelFamily subclass with a model_type."
            )
        families[family.model_type] = family
    if model_type not in families:
        raise InputError(
            f"model_type '{model_type}' is not one of {', '.join(families)}. To add it, set "
            f"{FAMILIES_VARIABLE} to the MODULE:NAME of a ModelFamily subclass."
        )
    return families[model_type]
