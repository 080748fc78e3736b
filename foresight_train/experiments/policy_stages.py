"""The stages of a policy experiment, cached on disk so that an interrupted run resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from foresight_train.control.network import ChunkNetwork
from foresight_train.control.policy import WaypointPolicy
from foresight_train.pipeline.stage_cache import StageCache
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.files import write_text


@dataclass
class ExperimentStages:
    """Runs named stages through `stage_cache`, with their outputs under `output_directory`."""

    stage_cache: StageCache
    output_directory: Path
    seed: int

    def create_metrics_log(self, name: str) -> MetricsLogger:
        """Return a logger that writes to `metrics/<name>.jsonl`."""
        return MetricsLogger(self.output_directory / "metrics" / f"{name}.jsonl", name)

    def load_or_train_policy(
        self, name: str, train: Callable[[MetricsLogger], ChunkNetwork[Any]]
    ) -> WaypointPolicy:
        """Load `policies/<name>`, first calling `train` to create it unless it is cached."""
        path = self.output_directory / "policies" / name
        self.stage_cache.run_stage(
            f"train {name}", path, None, lambda: train(self.create_metrics_log(name)).save(path)
        )
        return WaypointPolicy.load(path)

    def load_or_compute_result[T](
        self, name: str, result_type: type[T], compute: Callable[[], T]
    ) -> T:
        """Load `measured/<name>.json`, first calling `compute` to create it unless it is cached."""
        path = self.output_directory / "measured" / f"{name}.json"
        adapter = TypeAdapter(result_type)
        self.stage_cache.run_stage(
            name, path, None, lambda: write_text(path, adapter.dump_json(compute()).decode())
        )
        return adapter.validate_json(path.read_bytes())
