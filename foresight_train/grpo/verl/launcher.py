"""Starting a GRPO job on verl from the user's process. `driver` is the child process."""

import json
import logging
import sys
import tempfile
from pathlib import Path

from foresight_train.grpo.job import GrpoJob, GrpoResult
from foresight_train.grpo.verl.cluster import build_environment_variables
from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.grpo.verl.network_namespace import run_child_process
from foresight_train.models import checkpoint
from foresight_train.models.devices import get_default_device
from foresight_train.models.families import get_family
from foresight_train.training import distributed
from foresight_train.utils.errors import InputError, require_extra

logger = logging.getLogger(__name__)

JOB_FILENAME, RESULT_FILENAME = "job.json", "result.json"


def _resolve_device(config: VerlConfig) -> VerlConfig:
    device = get_default_device() if config.device == "auto" else config.device
    return config.model_copy(update={"device": device})


def check_verl_requirements(config: VerlConfig, model: str | Path | None) -> None:
    """Raise InputError if verl cannot train `model` here. None stands for the tiny model."""
    require_extra("verl")
    if _resolve_device(config).device == "cuda":
        require_extra("vllm")
    if distributed.get_world_size() > 1:
        raise InputError("verl starts its own ranks. Set verl.ranks_per_node, without torchrun.")
    model_type = model and checkpoint.load_transformers_config(model).model_type
    if model_type and not get_family(model_type).supports_verl:
        raise InputError(f"verl cannot train {model}, which is a {model_type}. Use runner=local.")


def launch_verl_job(job: GrpoJob) -> GrpoResult:
    """Run `job` in a driver process, and wait for its result."""
    assert job.verl
    check_verl_requirements(job.verl, job.model)
    checkpoint.download_model(job.model)  # The driver has no network.
    if job.reward_model:
        checkpoint.download_model(job.reward_model)
    config, log_path = _resolve_device(job.verl), job.metrics_path.with_suffix(".verl.log")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    logger.info("Starting verl, whose own output goes to %s.", log_path)
    with tempfile.TemporaryDirectory() as directory:
        job_json = job.model_copy(update={"verl": config}).model_dump_json()
        Path(directory, JOB_FILENAME).write_bytes(job_json.encode())
        command = [sys.executable, "-m", f"{__package__}.driver", directory]
        variables, isolate = (
            build_environment_variables(config),
            config.isolate and not config.cluster,
        )
        status = run_child_process(command, variables, log_path, Path(directory), isolate)
        if not (result_path := Path(directory, RESULT_FILENAME)).exists():
            raise InputError(f"verl exited with status {status}. See the end of {log_path}.")
        result = json.loads(result_path.read_bytes())
    if "error" in result:
        raise InputError(result["error"])
    return GrpoResult(**result)
