"""`foresight data goals` and `foresight data critique`, which can query a teacher model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Parameter

from foresight_train.cli.format_oracle import format_critiques_result, format_goals_result
from foresight_train.cli.parameters import Dataset, Output, Seed
from foresight_train.cli.shared import parse_config
from foresight_train.utils.errors import InputError

if TYPE_CHECKING:
    from foresight_train.oracle.labeling import Teacher


@Parameter(name="*", group="Teacher model")
@dataclass(frozen=True)
class TeacherOptions:
    """The teacher model that writes labels, and the limits on requests to it."""

    model: str | None = None
    """A hub name, a directory or python:MODULE:NAME; with --endpoint, the model's name there."""
    endpoint: str | None = None
    """An OpenAI-compatible URL, without /chat/completions. The frames are sent to it."""
    key_variable: str = "FORESIGHT_API_KEY"
    """The environment variable that holds the endpoint's API key."""
    concurrency: int = 8
    """Maximum number of concurrent requests."""
    requests_per_minute: float = 300
    """Rate limit, including retries."""
    timeout: float = 120
    """Timeout of one request, in seconds."""
    retries: int = 5
    """Maximum number of retries of one request."""
    max_tokens: int = 2048
    """Token limit of one completion from an endpoint, including its reasoning."""
    cache: Path | None = None
    """The completion cache; by default oracle-cache.db in the parent directory of --out."""

    def get_cache_path(self, output_path: Path) -> Path:
        """Return --cache, or its default for `output_path`."""
        return self.cache or output_path.resolve().with_name("oracle-cache.db")

    def open_teacher(self) -> Teacher:
        """Open the local model or the endpoint that the options name."""
        from foresight_train.models.backends.endpoint_client import EndpointConfig
        from foresight_train.oracle.labeling import open_teacher

        if self.model is None:
            raise InputError("--endpoint needs --model, the model's name at that endpoint.")
        if self.endpoint is None:
            return open_teacher(self.model)
        values = {k: v for k, v in vars(self).items() if k in EndpointConfig.model_fields}
        return open_teacher(self.model, parse_config(EndpointConfig, **values, url=self.endpoint))


_NO_TEACHER = TeacherOptions()


def run_goals_command(
    dataset: Dataset,
    /,
    *,
    output_directory: Output,
    file: Path | None = None,
    options: TeacherOptions = _NO_TEACHER,
) -> None:
    """Copy a dataset with new goals, from a file or written in hindsight by a model.

    Parameters
    ----------
    output_directory
        Directory for the new dataset.
    file
        CSV or JSON Lines, with `goal` and either `id` or `episode`.
    """
    from foresight_train.oracle.goals import relabel_goals_from_file, relabel_goals_in_hindsight
    from foresight_train.scenes.dataset import SceneSet

    if bool(file) == bool(options.model or options.endpoint):
        raise InputError("Give either --file or --model.")
    scene_set = SceneSet(dataset)
    if file:
        result = relabel_goals_from_file(scene_set, file, output_directory)
    else:
        teacher, cache_path = options.open_teacher(), options.get_cache_path(output_directory)
        result = relabel_goals_in_hindsight(scene_set, teacher, cache_path, output_directory)
    print(format_goals_result(result))


def run_critique_command(
    dataset: Dataset,
    /,
    *,
    output_path: Output,
    per_scene: int = 4,
    tolerance: float = 0.08,
    policy: str | None = None,
    seed: Seed = 0,
    options: TeacherOptions = _NO_TEACHER,
) -> None:
    """Write noisy plans for the training scenes, with critiques by a script or by --model.

    Parameters
    ----------
    output_path
        The new JSON Lines file.
    per_scene
        Number of plans for each scene.
    tolerance
        The maximum Hausdorff distance to the expert's plan at which a plan is accepted.
    policy
        A checkpoint or hub name, whose sampled plans make up at most half of the plans.
    """
    from foresight_train.oracle import critique_examples
    from foresight_train.scenes.dataset import SceneSet
    from foresight_train.utils.files import check_output_path_is_empty

    check_output_path_is_empty(output_path)
    config = parse_config(critique_examples.OracleConfig, per_scene=per_scene, tolerance=tolerance)
    scene_set, samples = SceneSet(dataset), None
    if policy:
        from foresight_train.models.checkpoint import load
        from foresight_train.oracle.candidates import sample_plans

        sample_count = (per_scene + 1) // 2
        samples = sample_plans(load(policy).vlm, scene_set.split("train"), sample_count, seed=seed)
    if options.model or options.endpoint:
        teacher, cache_path = options.open_teacher(), options.get_cache_path(output_path)
        result = critique_examples.write_teacher_critique_examples(
            scene_set, config, teacher, cache_path, output_path, seed, samples
        )
    else:
        result = critique_examples.write_scripted_critique_examples(
            scene_set, config, output_path, seed, samples
        )
    print(f"Wrote {format_critiques_result(result)}")
