"""Profile our side of the benchmark's grpo-step by phase, beside each phase's arithmetic cost.

That cost is the time that its matrix products would take at this machine's peak FLOP/s.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from speed.job import SMOLVLM_MODEL_ID, Job, LongFormat
from speed.training import prepare_grpo_ours
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from foresight_train.models import linear
from foresight_train.models.checkpoint import resolve_dtype
from foresight_train.models.features import FeatureCache
from foresight_train.models.tree.sampler import TreeSampler
from foresight_train.models.vlm import Vlm
from foresight_train.reporting.tables import print_cells
from foresight_train.training.optimizer import Optimizer

_PHASE_METHODS = {
    "vision tower": (FeatureCache, "get_features"),
    "sampling": (TreeSampler, "sample_completions"),
    "reference": (Vlm, "compute_log_probs"),
    "forward and backward": (Optimizer, "accumulate_gradients"),
    "optimiser": (Optimizer, "step"),
}


def measure_phases(run: Callable[[], object], clock: Callable[[], float]) -> dict[str, float]:
    """Return how far `clock` advances in each phase of `run`, excluding nested phases."""
    totals: dict[str, float] = defaultdict(float)
    phase_stack = ["all else"]

    def instrument_method(method: Any, phase: str) -> Any:
        def call_method(*arguments: Any) -> Any:
            is_update = phase == "reference" and torch.is_grad_enabled()
            phase_stack.append(phase_stack[-1] if is_update else phase)
            start = clock()
            result = method(*arguments)
            elapsed = clock() - start
            totals[phase_stack.pop()] += elapsed
            totals[phase_stack[-1]] -= elapsed
            return result

        return call_method

    with ExitStack() as stack:
        for phase, (cls, name) in _PHASE_METHODS.items():
            wrapper = instrument_method(getattr(cls, name), phase)
            stack.enter_context(patch.object(cls, name, wrapper))
        start = clock()
        run()
        totals["all else"] += clock() - start
    assert totals.keys() >= _PHASE_METHODS.keys(), "a method in _PHASE_METHODS was never called"
    return totals


def measure_peak_flops() -> float:
    """Return the highest FLOP/s of a square matrix product in the compute dtype."""
    rates = []
    for size in (512, 1024, 2048) * 10:
        matrix, start = torch.ones(size, size, dtype=resolve_dtype("auto")), time.perf_counter()
        torch.mm(matrix, matrix)
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        job = Job(
            row="grpo-step",
            model=SMOLVLM_MODEL_ID,
            data=parser.parse_args().data,
            scratch_directory=Path(scratch_directory),
            format=LongFormat(image_size=(512, 512)),
            scene_count=1,
            group_size=8,
            bf16=resolve_dtype("auto") == torch.bfloat16,
            on_gpu=False,
        )
        seconds = measure_phases(prepare_grpo_ours(job).run, time.perf_counter)
        run = prepare_grpo_ours(job).run
        # FlopCounterMode counts neither the CPU's fused attention nor fbgemm's product.
        no_packing = patch.object(linear, "_get_fp16_packed_weight", lambda _: None)
        with no_packing, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            flops = measure_phases(run, counter.get_total_flops)
    rate = measure_peak_flops()
    rows = [[phase, f"{seconds[phase]:.2f}", f"{flops[phase] / rate:.2f}"] for phase in seconds]
    total = ["total", f"{sum(seconds.values()):.2f}", f"{sum(flops.values()) / rate:.2f}"]
    print_cells([["phase", "seconds", "arithmetic"], *rows, total], [f"{rate / 1e9:.0f} GFLOP/s"])


if __name__ == "__main__":
    main()
