"""Plans and critiques as text: formatting, parsing, and the grammar for constrained decoding."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from foresight_train.geometry.paths import NUM_WAYPOINTS, PlanRecord, Points, to_plan

MAX_REASON_LENGTH = 1024
ACCEPT_REASON = "good"

_PLAN = TypeAdapter(PlanRecord)


@dataclass(frozen=True)
class Critique:
    """A verdict on a plan, and the reason for it."""

    accept: bool
    reason: str


def format_point(point: Points, decimals: int) -> str:
    """Return `[x,y]`."""
    return f"[{point[0]:.{decimals}f},{point[1]:.{decimals}f}]"


def format_points(plan: Points, decimals: int) -> str:
    """Return `[[x,y],...]`."""
    return f"[{','.join(format_point(point, decimals) for point in plan.tolist())}]"


def format_plan(plan: Points, decimals: int) -> str:
    """Return the completion that stands for the [10, 2] `plan`."""
    return f'{{"trajectory":{format_points(plan, decimals)}}}'


def format_critique(critique: Critique) -> str:
    """Return the completion that stands for `critique`."""
    fields = {"verdict": int(critique.accept), "reason": critique.reason}
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False)


def parse_completion_json(text: str) -> Any:
    """Return the JSON value in `text`, or None. Chat models often add a code fence."""
    unfenced = text.strip().removeprefix("```json").strip("`")
    try:
        return json.loads(unfenced)
    except ValueError, RecursionError:
        return None


def _validate_plan(points: Any) -> Points | None:
    try:
        return to_plan(_PLAN.validate_python(points))
    except ValidationError:
        return None


def parse_plan(text: str) -> Points | None:
    """Return a [10, 2] plan resampled from the points in `text`, or None if it is invalid.

    Any number of points in [0, 1] is accepted, under `trajectory` or `points`, or as a bare list.
    """
    value = parse_completion_json(text)
    if isinstance(value, dict):
        value = value.get("trajectory", value.get("points"))
    return _validate_plan(value)


def parse_critique(text: str) -> Critique | None:
    """Return the critique in `text`, or None if it is invalid."""
    value = parse_completion_json(text)
    if not isinstance(value, dict):
        return None
    verdict, reason = str(value.get("verdict")), value.get("reason")
    if verdict in ("0", "1") and isinstance(reason, str) and 0 < len(reason) <= MAX_REASON_LENGTH:
        return Critique(verdict == "1", reason)
    return None


def build_plan_regex(decimals: int) -> str:
    """Return the regular expression of a plan with 10 points."""
    number = rf"(0\.[0-9]{{{decimals}}}|1\.0{{{decimals}}})"
    point = rf"\[{number},{number}\]"
    return rf'\{{"trajectory":\[({point},){{{NUM_WAYPOINTS - 1}}}{point}\]\}}'


def build_critique_regex(max_reason_length: int) -> str:
    """Return the regular expression of a critique."""
    reject = rf'0,"reason":"([^"\\\x00-\x1f]|\\["\\n]){{1,{max_reason_length}}}'
    return rf'\{{"verdict":(1,"reason":"{ACCEPT_REASON}|{reject})"\}}'
