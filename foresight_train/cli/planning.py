"""`foresight plan`, `serve` and `export`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclopts import Parameter

from foresight_train.cli.parameters import (
    Count,
    Format,
    Model,
    ModelSource,
    Output,
    Policy,
    Port,
    Seed,
    Ticket,
)
from foresight_train.cli.shared import parse_config, print_listening_url
from foresight_train.utils.errors import InputError

if TYPE_CHECKING:
    from foresight_train.serving.planner import Planner


@Parameter(name="*")
@dataclass(kw_only=True)
class PlannerOptions:
    """The model, decoding and waypoint projection of a planner.

    Parameters
    ----------
    refinements
        Maximum refinement rounds for a rejected plan.
    temperature
        Sampling temperature; 0 is greedy decoding.
    unconstrained
        Disable constrained decoding.
    judge_last
        Also generate the critique of the last plan, which can no longer be refined.
    rig
        A rig's name or file, whose camera projects the plan onto flat ground, in meters.
    """

    model: ModelSource
    refinements: int = 1
    temperature: float = 0.0
    unconstrained: bool = False
    judge_last: bool = False
    rig: str | None = None
    policy: Policy = None
    ticket: Ticket = None
    format: Format = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    def load_planner(self) -> Planner:
        """Load the model, and return the planner that the options describe."""
        from foresight_train.control.waypoint_projectors import make_waypoint_projector
        from foresight_train.models.backends.sources import read_episode_format
        from foresight_train.models.options import Sampling
        from foresight_train.scenes.rig import load_rig
        from foresight_train.serving.planner import Planner

        constrained = not self.unconstrained
        camera = load_rig(self.rig).require_camera(Path(self.rig)) if self.rig else None
        return Planner(
            self.model,
            self.refinements,
            parse_config(Sampling, temperature=self.temperature, constrained=constrained),
            make_waypoint_projector(self.policy, camera, self.ticket),
            read_episode_format(self.format) if self.format else None,
            self.precision,
            self.judge_last,
        )


def run_plan_command(
    *images: Path,
    goal: str,
    options: PlannerOptions,
    overlay: Path | None = None,
    deadline: float | None = None,
    seed: Seed = 0,
) -> None:
    """Print the plan for one scene as JSON.

    Parameters
    ----------
    images
        1 to 4 JPEG or PNG files, oldest first.
    goal
        The navigation goal, in natural language.
    overlay
        A new .png or .jpg file for the last image with the plan drawn on it.
    deadline
        Seconds after which the latest plan is returned. Model loading is not counted.
    """
    from PIL import Image

    from foresight_train.serving.images import load_frame_history
    from foresight_train.utils.files import atomic_write

    load_frame_history(images)  # Invalid images fail before the model loads.
    if overlay and (overlay.exists() or overlay.suffix.lower() not in (".png", ".jpg", ".jpeg")):
        raise InputError(f"--overlay must be a new .png or .jpg file, which {overlay} is not.")
    result = options.load_planner().plan(images, goal, deadline, seed)
    if overlay:
        with atomic_write(overlay) as temporary_path:
            Image.fromarray(result.overlay()).save(temporary_path)
    print(json.dumps(result.to_json_dict()))


def run_serve_command(
    *, options: PlannerOptions, host: str = "127.0.0.1", port: Port = 8000, batch_size: Count = 32
) -> None:
    """Serve plans over HTTP, at POST /plan.

    Parameters
    ----------
    host
        A non-loopback address needs a key in FORESIGHT_SERVE_KEY.
    port
        0 selects a free port.
    batch_size
        Maximum number of queued requests that are processed in one batch.
    """
    from foresight_train.serving.server import serve_planner

    serve_planner(options.load_planner, host, port, batch_size, on_listen=print_listening_url)


def run_export_command(*, model: Model, output_directory: Output) -> None:
    """Write a merged checkpoint that plain transformers loads, with its prompts and a model card.

    Parameters
    ----------
    output_directory
        A new directory.
    """
    from foresight_train.serving.export import export_model

    export_model(model, output_directory)
    print(f"Exported to {output_directory}. Its README.md shows how to load it.")
