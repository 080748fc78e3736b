"""Benchmark each stage against the tool that a user would otherwise choose (the peer).

The two sides alternate, each in a separate process, with the same model, dtype, thread count and
inputs. Loading is not timed. `uv sync --group bench --extra verl` installs the peers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from speed.job import SMOLVLM_MODEL_ID, Job, LongFormat

from foresight_train.loop.format import EpisodeFormat
from foresight_train.reporting.exports import write_tables
from foresight_train.reporting.intervals import compute_t_interval
from foresight_train.reporting.results import ResultRow, Results
from foresight_train.reporting.tables import print_results
from foresight_train.utils.config import read_yaml
from foresight_train.utils.files import list_bundled_files


class Benchmark(NamedTuple):
    """One row of the table."""

    function_prefix: str
    """With `_ours` or `_peer` appended, the import path of a function in the `speed` package."""
    scene_count: int
    peer_description: str


BENCHMARKS = {
    "grpo-step": Benchmark("training:prepare_grpo", 1, "TRL's GRPOTrainer"),
    "grpo-run": Benchmark("training:prepare_grpo", 2, "TRL's GRPOTrainer"),
    "sft": Benchmark("training:prepare_sft", 2, "TRL's SFTTrainer"),
    "reward": Benchmark("training:prepare_reward", 2, "a pairwise transformers loop"),
    "plan": Benchmark("sampling:prepare_plan", 4, "generate, once a turn"),
    "eval": Benchmark("sampling:prepare_eval", 64, "batched generate, once a turn"),
    "verl-update": Benchmark("verl_update:prepare_update", 1, "verl's FSDP engine"),
    "score": Benchmark("scoring:prepare_score", 100_000, "a SciPy loop"),
}
_RIGS = "scand", "recon", "sacson", "tartan_drive"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(BENCHMARKS)}")
    add("--out", type=Path, required=True, help="the output directory for the tables")
    add("--data", type=Path, help="a dataset; by default the logs in $FORESIGHT_TEST_LOGS")
    add("--model", default=SMOLVLM_MODEL_ID, help="on a GPU, a random Qwen3-VL-2B's tokenizer")
    add("--repeats", type=int, default=1)
    add("--scenes", type=int, help="overrides each row's scene count")
    add("--group", type=int, default=8, help="completions for each scene")
    add("--frames", type=int, choices=range(1, 9), help="by default 4, which is plan's maximum")
    add("--side", type=int, help="SmolVLM's image width and height in pixels, by default 512")
    add("--reason", type=int, default=60, help="characters in a critique")
    add("--alone", action="store_true", help="time only our side")
    options = parser.parse_args()
    if unknown_names := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no row {min(unknown_names)}")
    return options


def _prepare_environment(data: Path | None, directory: Path) -> tuple[Path, bool, bool, str]:
    """Return the dataset's directory, whether a GPU and bf16 are used, and the hardware's name."""
    import torch

    from foresight_train.models.checkpoint import resolve_dtype
    from foresight_train.scenes.importing import import_logs

    if data is None:
        default = Path(__file__).parents[2] / "shared" / "data"
        logs = Path(os.environ.get("FORESIGHT_TEST_LOGS", default), "gnm")
        import_logs([logs / rig for rig in _RIGS], data := directory / "data")
    on_gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    return data, on_gpu, resolve_dtype("auto") == torch.bfloat16, hardware


def _write_model(*arguments: Any) -> None:
    from speed.random_models import write_random_qwen

    write_random_qwen(*arguments)


def _run_in_subprocess(function: Any, *arguments: Any) -> Any:
    """A child's peak RSS starts at its parent's, so this process must not import torch."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _build_format(name: str, options: argparse.Namespace, is_qwen: bool) -> LongFormat:
    format = EpisodeFormat() if is_qwen else EpisodeFormat(image_size=(512, 512))
    if name == "eval" and not is_qwen:
        # At full size, the peer would take hours for 64 scenes on a CPU.
        format = EpisodeFormat(**read_yaml(list_bundled_files("recipes")["smolvlm"])["format"])
    overrides = {
        "frames": options.frames or format.frames,
        "longest_reason": options.reason or format.longest_reason,
    }
    if options.side and not is_qwen:
        overrides["image_size"] = options.side, options.side
    return LongFormat(**format.model_dump() | overrides)


def _measure_side(job: Job, side: str) -> dict[str, Any]:
    job_path, result_path = (job.scratch_directory / name for name in ("job.json", "result.json"))
    job_path.write_text(job.model_dump_json())
    function = f"speed.{BENCHMARKS[job.row].function_prefix}_{side}"
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", "speed.side", function, str(job_path), str(result_path)]
    environment = os.environ | {"PYTHONPATH": paths}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{job.row}, {side} failed:\n{process.stderr[-3000:]}")
    result = json.loads(result_path.read_bytes())
    cost = f"{result['seconds']:.2f} s, {result['gb']:.1f} GB"
    print(f"{job.row}, {side}: {cost}, {result['settings']}", flush=True)
    return result


def _measure_row(job: Job, options: argparse.Namespace) -> tuple[ResultRow, str]:
    """Return the row of `job`, and the note that describes its inputs and its peer."""
    sides = ["ours"] if options.alone else ["ours", "peer"]
    runs = [{side: _measure_side(job, side) for side in sides} for _ in range(options.repeats)]
    metrics = {
        f"{side}_{unit}": compute_t_interval([run[side][unit] for run in runs])
        for unit in ("seconds", "gb")
        for side in sides
    }
    width, height = job.format.image_size
    frames = "" if job.row == "score" else f", {job.format.frames} frames of {width}x{height}"
    note = f"{job.row}: {job.scene_count} scene(s){frames}."
    if not options.alone:
        ratios = [run["peer"]["seconds"] / run["ours"]["seconds"] for run in runs]
        metrics = {"speedup": compute_t_interval(ratios)} | metrics
        peer = BENCHMARKS[job.row].peer_description
        note += f" The peer is {peer}, with {runs[0]['peer']['settings']}."
    return ResultRow(job.row, options.repeats, metrics), note


def main() -> None:
    options = _parse_arguments()
    with tempfile.TemporaryDirectory() as directory_name:
        scratch = Path(directory_name)
        data, on_gpu, bf16, device = _run_in_subprocess(_prepare_environment, options.data, scratch)
        rows: list[ResultRow] = []
        notes = [f"On {device}, in {'bf16' if bf16 else 'fp32'}. n counts repeats."]
        for name in options.names or BENCHMARKS:
            size = "2b" if on_gpu else "100m" if name == "verl-update" else None
            model, format = options.model, _build_format(name, options, bool(size))
            if size and not Path(model := str(scratch / size)).exists():
                _run_in_subprocess(_write_model, size, options.model, format, Path(model))
            job = Job(
                row=name,
                model=model,
                data=data,
                scratch_directory=scratch,
                format=format,
                scene_count=options.scenes or BENCHMARKS[name].scene_count,
                group_size=options.group,
                bf16=bf16,
                on_gpu=on_gpu,
            )
            row, note = _measure_row(job, options)
            rows, notes = [*rows, row], [*notes, note]
            write_tables(Results(rows, notes), options.out)
    print_results(Results(rows, notes))


if __name__ == "__main__":
    main()
