"""Write docs/api.md and docs/settings.md from the docstrings in the source."""

import json
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

import griffe
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import foresight_train

ROOT = Path(__file__).parents[1]
PACKAGE = griffe.load("foresight_train", search_paths=[ROOT], docstring_parser="google")
NOTICE = "`uv run python scripts/write_reference_docs.py` generates this page from the source."

# The public names are listed first, and these follow.
API_SECTIONS = {
    "Results": [
        "serving.planner.PlanResult",
        "reporting.results.Results",
        "reward.prediction.RewardPrediction",
        "loop.episode.Episode",
        "loop.episode.Turn",
    ],
    "Single stages": [
        "oracle.critique_examples.write_scripted_critique_examples",
        *(f"pipeline.stages.run_{name}_stage" for name in ("sft", "candidates", "reward", "grpo")),
        "models.checkpoint.load",
        "models.rollout.play",
    ],
    "Extension points": [
        "models.families.base.ModelFamily",
        "scenes.log.LogReader",
        "scenes.log.RobotLog",
        "models.backends.base.GenerationBackend",
        "models.backends.base.GenerationRequest",
        "models.backends.base.Completion",
    ],
}
SETTINGS_SECTIONS = {
    "Recipes": "experiments.recipe:ExperimentRecipe",
    "Rigs": "scenes.rig:Rig",
    "`foresight drive`": "benchmark.closed_loop.missions:DriveConfig",
    "`foresight policy train`": "control.policy_training:PolicyTrainingConfig",
    "`foresight policy clone`": "control.cloning:CloneConfig",
    "`foresight policy teleop`": "control.dart.wrappers:PerturbationConfig",
    "`foresight policy ticket`": "control.ticket.search:TicketSettings",
    "`foresight policy dart`": "control.dart.training:DartConfig",
    "`foresight policy steer`": "control.pdp.steerable:SteeringConfig",
    "`foresight policy expo`": "control.expo.config:ExpoConfig",
}


def join_lines(text: str) -> str:
    return " ".join(text.split())


def format_docstring(item: Any) -> Iterator[str]:
    for section in item.docstring.parsed if item.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        elif section.kind.value == "returns":
            yield f"Returns: {join_lines(' '.join(part.description for part in section.value))}"
        else:
            yield "\n".join(
                f"- {'Raises ' * (section.kind.value == 'raises')}"
                f"`{getattr(part, 'name', part.annotation)}`: {join_lines(part.description)}"
                for part in section.value
            )


def format_signature(name: str, function: Any) -> str:
    parameters = (
        f"{p.name}: {p.annotation}" + (f" = {p.default}" if p.default else "")
        for p in function.parameters
        if p.name not in ("self", "cls")
    )
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    return f"`{name}({', '.join(parameters)}){returns}`"


def format_object(path: str) -> Iterator[str]:
    item = PACKAGE[path]
    yield f"### {item.name}"
    function = item if item.is_function else item.members.get("__init__")
    # A dataclass's generated constructor would repeat the list of its fields.
    signature = (
        f"{format_signature(item.name, function)} in" if function and function.lineno else "In"
    )
    yield f"{signature} `{item.module.path}`"
    yield from format_docstring(item)
    members = [m for m in item.members.values() if m.docstring and not m.name.startswith("_")]
    if item.is_class and (attributes := [member for member in members if member.is_attribute]):
        yield "\n".join(f"- `.{a.name}`: {join_lines(a.docstring.value)}" for a in attributes)
    for method in members if item.is_class else ():
        if method.is_function:
            yield format_signature(f"{item.name}.{method.name}", method)
            yield from format_docstring(method)


def format_api_page() -> str:
    public = [getattr(foresight_train, name) for name in foresight_train.__all__]
    paths = [f"{value.__module__.partition('.')[2]}.{value.__name__}" for value in public]
    parts = ["# Python API", NOTICE]
    parts.append(
        "The public names are attributes of `foresight_train`, as is `__version__`. Import the "
        "others from the modules shown. Bad input raises `InputError`. Messages go to the "
        "`foresight_train` logger, so call `logging.basicConfig(level=logging.INFO)` to see them."
    )
    for title, section in ({"Public names": paths} | API_SECTIONS).items():
        parts += [f"## {title}", *(part for path in section for part in format_object(path))]
    return "\n\n".join(parts) + "\n"


def get_field_description(model: type[BaseModel], name: str) -> str:
    """Return the attribute docstring of a field, from the nearest class that has one."""
    for base in model.__mro__[: model.__mro__.index(BaseModel)]:
        member = PACKAGE[f"{base.__module__.partition('.')[2]}.{base.__name__}"].members.get(name)
        if member and member.docstring:
            return join_lines(member.docstring.value)
    raise ValueError(f"{model.__name__}.{name} has no docstring")


def format_settings_tables(
    model: type[BaseModel], defaults: Any, prefix: str, headings: dict[type, str]
) -> Iterator[str]:
    """Yield a table of `model`'s keys, then one for each nested section that has none yet."""
    rows, sections = ["| Key | Default | Meaning |", "|---|---|---|"], []
    for name, field in model.model_fields.items():
        value = (
            getattr(defaults, name) if defaults else field.get_default(call_default_factory=True)
        )
        description = get_field_description(model, name)
        types = field.annotation, *get_args(field.annotation)
        nested = next((t for t in types if isinstance(t, type) and issubclass(t, BaseModel)), None)
        if field.is_required() and not defaults:
            default = "required"
        elif nested and value and nested not in headings:
            default = "see below"
        else:
            text = json.dumps(to_jsonable_python(value), ensure_ascii=False)
            default = f"`{text}`" if len(text) <= 90 else "see `--dry-run`"
        if nested in headings:
            description += f" Its keys are those of {headings[nested]}."
        elif nested:
            headings[nested] = f"`{prefix}{name}`"
            sections.append((nested, value if isinstance(value, nested) else None, name))
        rows.append(f"| `{prefix}{name}` | {default} | {description.replace('|', '\\|')} |")
    yield "\n".join(rows)
    for nested, value, name in sections:
        yield f"### `{prefix}{name}`"
        yield from format_settings_tables(nested, value, f"{prefix}{name}.", headings)


def format_settings_page() -> str:
    parts = ["# Settings", NOTICE]
    parts.append(
        "Set a key in a YAML file, or as `key=value` on the command line. The defaults below apply "
        "where a [recipe](recipes.md) does not set the key. A section whose default is `null` is "
        "off until you set one of its keys."
    )
    headings: dict[type, str] = {}
    for title, path in SETTINGS_SECTIONS.items():
        model = resolve_name(f"foresight_train.{path}")
        parts += [f"## {title}", *format_settings_tables(model, None, "", headings)]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": format_api_page, "settings.md": format_settings_page}

if __name__ == "__main__":
    for filename, format_page in PAGES.items():
        (ROOT / "docs" / filename).write_text(format_page(), encoding="utf-8")
