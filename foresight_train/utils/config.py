"""Frozen, typed records, read from YAML and JSON with errors that name the key or line."""

import difflib
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from foresight_train.utils.errors import InputError

LabelSource = Literal["person", "model", "script"]

LABEL_SOURCE_DESCRIPTIONS = {"person": "by people", "model": "model-labelled", "script": "scripted"}
MAX_YAML_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 20


def describe_label_sources(sources: Iterable[str]) -> str:
    """Return a phrase such as "by people and scripted"."""
    return " and ".join(sorted({LABEL_SOURCE_DESCRIPTIONS[source] for source in sources}))


class Config(BaseModel):
    """A frozen record that rejects an unknown key, and suggests the nearest valid one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, 1, 0)
                raise ValueError(f"unknown key '{key}'; did you mean '{nearest[0]}'?")
        return values


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format the first five of pydantic's errors, each with its key."""
    causes = (
        f"{'.'.join(map(str, details['loc']))}: {details['msg'].removeprefix('Value error, ')}"
        for details in errors[:5]
    )
    return "; ".join(cause.lstrip(": ") for cause in causes)


def validate_record[Record: BaseModel](
    record: type[Record], values: Any, source: str | Path
) -> Record:
    """Return `values` as a `record`, or raise an InputError that names `source`."""
    try:
        return record.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_errors(error.errors())}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats '{key.value}'")
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str | Path) -> Any:
    """Parse YAML, and reject repeated keys. `source` names the text in errors."""
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def merge_dicts(values: Any, changes: Any) -> Any:
    """Return `values` with `changes` applied recursively."""
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {key: merge_dicts(values.get(key), value) for key, value in changes.items()}


def _parse_override(assignment: str) -> dict[str, Any]:
    keys, equals, text = assignment.partition("=")
    if not equals or not keys:
        raise InputError(f"'{assignment}' is not a setting. Write key=value, as in sft.steps=100.")
    # Other values stay text, for the setting's own type to read.
    is_yaml = text == "null" or (text[:1] in ("[", "{") and not keys.startswith("format.prompts."))
    value: Any = parse_yaml(text, assignment) if is_yaml else text
    for key in reversed(keys.split(".")):
        value = {key: value}
    return value


def apply_overrides(values: dict[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return `values` changed by `section.key=value` assignments."""
    return reduce(merge_dicts, map(_parse_override, assignments), values)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping of at most 1 MiB."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a YAML file.")
    values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold 'key: value' lines.")
    return values


def parse_json[Record: BaseModel](record: type[Record], text: bytes, source: str | Path) -> Record:
    """Parse `text` as a `record`, or raise an InputError that names `source`."""
    try:
        return record.model_validate_json(text)
    except ValidationError as error:
        errors = error.errors()
    cause = " is not one JSON object in UTF-8" if errors[0]["type"] == "json_invalid" else ""
    raise InputError(f"{source}{cause}: {format_validation_errors(errors)}")


def read_json_lines[Record: BaseModel](
    path: Path, record: type[Record]
) -> Iterator[tuple[str, Record]]:
    """Yield each record with its location ('FILE, line N'), for later messages."""
    is_empty = True
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            location = f"{path}, line {number}"
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"{location} is over 1 MiB, the limit for a line.")
            if text := line.removeprefix(BOM_UTF8).strip():
                is_empty = False
                yield location, parse_json(record, text, location)
    if is_empty:
        raise InputError(f"{path} is empty: line 1 should be a JSON object.")


def read_manifest[Record: BaseModel](
    path: Path,
    record: type[Record],
    version: int,
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
) -> Record:
    """Read a versioned JSON file, and migrate it in memory. The file is left unchanged.

    Args:
        version: The format version that `record` describes.
        migrations: For each older version, a function from its values to the next version's.
    """
    try:
        values = json.loads(path.read_bytes())
        while migrations and (old_version := values["version"]) in migrations:
            values = migrations[old_version](values) | {"version": old_version + 1}
        file_version = values["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if file_version != version:
        raise InputError(
            f"{path} has format version {file_version}, and this release reads version {version}. "
            "Upgrade foresight-train."
        )
    return validate_record(record, values, path)
