"""The process that drives verl. Its argument is a directory with the job, and for the result."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from foresight_train.grpo.job import GrpoJob, GrpoResult, train_and_save
from foresight_train.grpo.verl.cluster import open_ray_session
from foresight_train.grpo.verl.launcher import JOB_FILENAME, RESULT_FILENAME
from foresight_train.grpo.verl.network_namespace import send_sigterm_on_stdin_eof
from foresight_train.grpo.verl.worker_config import WorkerConfig
from foresight_train.models import checkpoint
from foresight_train.models.devices import get_default_device
from foresight_train.models.lengths import compute_token_lengths
from foresight_train.scenes.dataset import SceneSet
from foresight_train.training.checkpointing import get_resume_directory
from foresight_train.utils.errors import InputError
from foresight_train.utils.logging import redirect_library_stderr, run_command


def _run_job(job: GrpoJob) -> GrpoResult:
    # Imported after stderr is redirected, because verl warns as it loads.
    from foresight_train.grpo.verl import trainer_config
    from foresight_train.grpo.verl.runner import VerlGrpoRunner

    assert job.verl
    # SFT's adapter is merged, so that verl's reference model, with its adapter off, is SFT's.
    merged = job.tuning.model_copy(update={"lora_rank": 0})
    dataset, loaded = (
        SceneSet(job.data),
        checkpoint.load(job.model, job.format, merged, job.precision),
    )
    vlm, scratch = loaded.vlm.cpu(), get_resume_directory(job.output_directory) / "verl"
    shutil.rmtree(scratch, ignore_errors=True)
    worker = WorkerConfig(
        data=job.data.resolve(),
        model_directory=scratch / trainer_config.MODEL_DIRECTORY_NAME,
        format=vlm.format,
        image_placeholder_text=vlm.family.image_placeholder_text,
        grpo=job.grpo,
    )
    checkpoint.save_checkpoint(loaded, worker.model_directory)
    (scratch / trainer_config.WORKER_CONFIG_FILENAME).write_bytes(worker.model_dump_json().encode())
    lengths = compute_token_lengths(vlm, dataset.goals_by_scene_id, job.grpo.refinements)
    length = lengths.count_episode_tokens(job.grpo.sampling.max_tokens)
    config = trainer_config.build_verl_config(vlm, job.grpo, job.verl, job.tuning, scratch, length)
    create_runner = partial(VerlGrpoRunner, vlm, job.load_reward_model(), job.grpo, config, scratch)

    @contextmanager
    def move_to_device() -> Iterator[None]:
        vlm.to(get_default_device())
        yield
        vlm.cpu()
        torch.cuda.empty_cache()

    with open_ray_session(job.verl, config):
        return train_and_save(job, dataset, loaded, create_runner, move_to_device)


def _main(arguments: list[str]) -> None:
    redirect_library_stderr()
    send_sigterm_on_stdin_eof()
    job = GrpoJob.model_validate_json(Path(*arguments, JOB_FILENAME).read_bytes())
    try:
        result = _run_job(job)._asdict()
    except InputError as error:
        result = {"error": str(error)}
    Path(*arguments, RESULT_FILENAME).write_text(json.dumps(result))


if __name__ == "__main__":
    run_command(_main, sys.argv[1:])
