"""RLHF for navigation vision-language models that plan, critique and refine.

Each public name is imported on first use, so that importing this package does not load torch.
"""

import os
from importlib import import_module
from typing import Any

# These libraries read their variables once, when they are first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
# Huge pages for torch's large tensors, which otherwise cause a page fault every 4 KiB.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_MODULES = {
    "import_logs": "scenes.importing",
    "load_rig": "scenes.rig",
    "SceneSet": "scenes.dataset",
    "Scene": "scenes.scene",
    "load_recipe": "pipeline.recipe",
    "run_recipe": "pipeline.run",
    "RankingStore": "preferences.store",
    "RewardModel": "reward.model",
    "evaluate": "benchmark.evaluate",
    "EvalConfig": "benchmark.config",
    "export_model": "serving.export",
    "Planner": "serving.planner",
    "Sampling": "models.options",
    "flat_ground": "control.chunks",
    "InputError": "utils.errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("foresight-train")
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__, "__version__"]
