"""The record, in stages.json, of which stages of a run are complete and from which inputs."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from foresight_train.utils.errors import InputError
from foresight_train.utils.files import write_text

logger = logging.getLogger(__name__)

type ResultFormatters = Mapping[type, Callable[[Any], str]]
"""For each type of stage result, the function that summarizes it."""


class StageCache:
    """Runs stages in order, and skips those whose output exists and whose inputs are unchanged.

    Stages write their outputs atomically, so an existing output implies a complete stage.

    Args:
        output_directory: The run's directory, which holds stages.json and config.yaml.
        config_yaml: The text of config.yaml. It is written only when a stage starts, so a run
            that fails on a stale output does not overwrite the previous configuration.
        formatters: A result of one of these types is summarized in the log and in stages.json.
    """

    def __init__(
        self, output_directory: Path, config_yaml: str, formatters: ResultFormatters | None = None
    ) -> None:
        self._config_yaml, self._formatters = config_yaml, formatters or {}
        self._path = output_directory / "stages.json"
        self._entries: dict[str, dict[str, Any]] = (
            json.loads(self._path.read_bytes()) if self._path.exists() else {}
        )
        self._input_hash = ""

    def get_summary(self, name: str) -> str:
        """Return the stored summary of the stage `name`, or "" if it has none."""
        return self._entries[name].get("note", "")

    def add_dependency(self, inputs: Any) -> None:
        """Add the JSON-serializable `inputs` to the input hash of every later stage."""
        self._input_hash = hashlib.sha256(to_json([self._input_hash, inputs])).hexdigest()[:32]

    def run_stage(
        self,
        name: str,
        output: Path,
        inputs: Any,
        work: Callable[[], object],
        overwrite_stale: bool = False,
    ) -> None:
        """Call `work` unless `output` was built from `inputs` and those of all earlier stages.

        Raises:
            InputError: `output` was built from other inputs, and `overwrite_stale` is false.
        """
        self.add_dependency(inputs)
        entry = self._entries.get(name, {})
        has_same_inputs = entry.get("inputs") == self._input_hash
        if output.exists() and has_same_inputs and ("seconds" in entry or not overwrite_stale):
            logger.info(f"[{name}] already done")
            return
        if output.exists() and not overwrite_stale:
            raise InputError(
                f"{output} was made from other settings, data, rankings or seed. "
                f"Choose another --out, or delete it to run the {name} stage again."
            )
        logger.info(f"[{name}] started")
        write_text(self._path.with_name("config.yaml"), self._config_yaml)
        self._write_entry(name, {})
        start_time = time.monotonic()
        result = work()
        seconds = round(time.monotonic() - start_time, 1)
        formatter = self._formatters.get(type(result))
        summary = formatter(result) if formatter else ""
        self._write_entry(name, {"note": summary, "seconds": seconds})
        logger.info(f"[{name}] done in {seconds:.0f} s. {summary}".rstrip())

    def _write_entry(self, name: str, entry: dict[str, Any]) -> None:
        self._entries[name] = {"inputs": self._input_hash} | entry
        write_text(self._path, json.dumps(self._entries, indent=2) + "\n")
