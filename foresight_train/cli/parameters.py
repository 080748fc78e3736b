"""Parameter types that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

DEFAULT_RECIPE = "qwen3-vl"
MULTIPLE = Parameter(consume_multiple=True, show_default=False)
_SOURCE_KINDS = "vllm:DIRECTORY, an endpoint as URL#MODEL, or a backend as python:MODULE:NAME"

Seed = Annotated[
    int, Parameter(help="Seeds every random choice.", validator=validators.Number(gte=0, lt=2**32))
]
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**16))]
Output = Annotated[Path, Parameter(name="--out")]
OptionalOutput = Annotated[Path | None, Parameter(name="--out")]
Checkpoint = Annotated[Path, Parameter(name="--out", help="Directory for the new checkpoint.")]
Overrides = Annotated[str, Parameter(help="Recipe overrides, such as sft.steps=100.")]
RecipeName = Annotated[
    str, Parameter(help="A YAML file, or a name such as demo, smolvlm, qwen3-vl or expo.")
]
Dataset = Annotated[Path, Parameter(help="Dataset directory.")]
Model = Annotated[str, Parameter(help="A checkpoint, a model directory or a hub name.")]
ModelSource = Annotated[str, Parameter(help=f"A checkpoint, a hub name, {_SOURCE_KINDS}.")]
NamedModelSources = Annotated[
    tuple[str, ...],
    MULTIPLE,
    Parameter(help=f"Each a checkpoint, a hub name, {_SOURCE_KINDS}. NAME=MODEL names the row."),
]
Format = Annotated[
    Path | None,
    Parameter(help="A checkpoint whose prompts and image size apply to models that carry none."),
]
Policy = Annotated[
    Path | None, Parameter(help="A waypoint policy, instead of back-projection onto flat ground.")
]
Ticket = Annotated[
    Path | None, Parameter(help="The policy's initial noise, from `foresight policy ticket`.")
]
Store = Annotated[str, Parameter(help="The rankings store: a SQLite file or a database URL.")]
ExpertSource = Annotated[
    str | None, Parameter(help="MODULE:FUNCTION that maps your environment to an action chunk.")
]
Recordings = Annotated[
    tuple[Path, ...], Parameter(help="Directories or files of episodes.", consume_multiple=True)
]
