"""Logging each step's metrics to a JSON Lines file, TensorBoard and optionally Weights & Biases."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from foresight_train.geometry.overlay import Pixels
from foresight_train.training import distributed
from foresight_train.utils.errors import require_extra
from foresight_train.utils.files import write_text


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the records in `path`, if it exists, without a last line that a crash truncated."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.splitlines() if line.endswith("}")]


class MetricsLogger:
    """Logs the metrics of one stage, on the main process and inside `open_at_step`.

    Args:
        path: The JSON Lines file, which stages may share. TensorBoard logs are written beside it.
        stage: The "stage" field of each record, and the name of the TensorBoard and W&B runs.
        wandb_project: The Weights & Biases project, or None to disable it.
    """

    def __init__(self, path: Path, stage: str, wandb_project: str | None = None) -> None:
        self.stage = stage
        self._wandb_project = wandb_project
        self._wandb_run: Any = None
        self._path = path
        self._start_time = time.monotonic()
        self._writer: SummaryWriter | None = None

    @contextmanager
    def open_at_step(self, step: int) -> Iterator[None]:
        """Open the logs, and discard the records that an interrupted run wrote after `step`."""
        if not distributed.is_main_process():
            yield
            return
        purge_step = step + 1 if step else 0
        records = read_metrics(self._path)
        records = [r for r in records if r["stage"] != self.stage or r["step"] < purge_step]
        write_text(self._path, "".join(json.dumps(record) + "\n" for record in records))
        elapsed_seconds = (record["seconds"] for record in records if record["stage"] == self.stage)
        self._start_time = time.monotonic() - max(elapsed_seconds, default=0)
        directory = self._path.with_suffix(".tensorboard") / self.stage
        with (
            SummaryWriter(directory, purge_step=purge_step, max_queue=1000) as self._writer,
            self._open_wandb() as self._wandb_run,
        ):
            yield

    def _open_wandb(self) -> AbstractContextManager[Any]:
        if not self._wandb_project:
            return nullcontext()
        require_extra("wandb")
        import wandb

        # Upload only the metrics: no source code, console output or system metadata.
        config = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        project, directory = self._wandb_project, self._path.resolve().parent
        return wandb.init(
            project=project, group=directory.name, name=self.stage, dir=directory, settings=config
        )

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Log `metrics`. The JSON record also has the stage's elapsed seconds, across resumes."""
        if self._writer is None:
            return
        seconds = round(time.monotonic() - self._start_time, 2)
        record = {"stage": self.stage, "step": step, "seconds": seconds} | metrics
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if self._wandb_run:
            self._wandb_run.log(metrics, step, commit=True)

    def log_image(self, step: int, name: str, image: Pixels, caption: str) -> None:
        """Log an RGB `image`, [height, width, 3], and its `caption` to TensorBoard."""
        if self._writer is not None:
            self._writer.add_image(name, image, step, dataformats="HWC")
            # TensorBoard renders Markdown, in which indented text is shown verbatim.
            text = "".join(f"    {line}\n" for line in caption.splitlines())
            self._writer.add_text(name, text, step)
