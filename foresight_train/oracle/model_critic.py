"""A teacher model's critique: its prompt, and the checks of its response against the geometry."""

import re
from functools import partial

import numpy as np

from foresight_train.geometry.distances import compute_plan_error, compute_squared_distances
from foresight_train.geometry.overlay import OverlayStyle
from foresight_train.geometry.paths import Points
from foresight_train.loop import parsing
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import ImageRef, Message
from foresight_train.oracle.labeling import (
    InvalidResponseError,
    LabelRequest,
    compute_teacher_image_size,
)
from foresight_train.oracle.scripted_critic import find_largest_correction
from foresight_train.scenes.scene import Scene

_EXPERT_STYLE = OverlayStyle(colour=(0, 255, 255))
_MAX_REASON_LENGTH = EpisodeFormat().longest_reason
_PROMPT = """\
You are teaching a ground robot to check its own plans. Its goal: {goal}
Points are [x,y] from 0 to 1, with the origin at the image's top left.
Image 1 has the robot's plan in yellow: {plan}
Image 2 has, in cyan, the path that an expert drove: {expert}
If the plan takes the expert's route and is safe, answer {{"verdict":1,"reason":"good"}}.
If not, answer {{"verdict":0,"reason":"<fix>...</fix> [x,y]"}} with one or two fixes, in under \
{longest} characters. A fix names something visible and says which way to move, and is followed by \
the plan's point that it concerns. The robot will see only image 1, so never mention image 2, the \
expert or the expert's path. Answer with the JSON alone."""

_MENTIONS_EXPERT = re.compile(
    r"\bexpert|ground.?truth|\bdemonstrat|\b(image|picture) (2|two)\b"
    r"|\b(second|other) (image|picture)"
    r"|\b(cyan|blue|teal|reference|correct|ideal|true|driven) "
    r"(path|line|route|trajectory|dots|points)",
    re.IGNORECASE,
)
_FIX = re.compile(r"<fix>(.*?)</fix>\W*?(?:\[\s*(\d*\.?\d+)\s*,\s*(\d*\.?\d+)\s*\])?", re.DOTALL)
_MOVE = re.compile(
    r"\b(?:move|shift|steer|turn|bear|veer|go|keep|head|stay)\s+"
    r"(?:(?:it|far|further|farther|more|slightly|sharply|to|towards?|the|path|plan)\s+)*(left|right)\b",
    re.IGNORECASE,
)


def _has_wrong_direction(reason: str, plan: Points, expert: Points, tolerance: float) -> bool:
    for text, x, y in _FIX.findall(reason) or [(reason, "", "")]:
        if x:
            point = int(compute_squared_distances(plan, np.array([[float(x), float(y)]])).argmin())
            target = compute_squared_distances(plan, expert)[point].argmin()
            dx = expert[target, 0] - plan[point, 0]
        else:
            dx = find_largest_correction(plan, expert, tolerance)[1][0]
        wrong = "left" if dx > 0 else "right"
        if abs(dx) > tolerance / 2 and {m.lower() for m in _MOVE.findall(text)} == {wrong}:
            return True
    return False


def parse_and_validate_critique(
    text: str, scene: Scene, plan: Points, tolerance: float
) -> parsing.Critique:
    """Parse `text`, or raise InvalidResponseError. Near `tolerance`, either verdict is valid."""
    if not text.strip():
        raise InvalidResponseError("refused")
    if (critique := parsing.parse_critique(text)) is None:
        raise InvalidResponseError("unreadable")
    distance = compute_plan_error(plan, scene.trajectory)
    if distance > 1.5 * tolerance if critique.accept else distance < tolerance / 2:
        raise InvalidResponseError("with a verdict against the geometry")
    if critique.accept:
        return parsing.Critique(True, parsing.ACCEPT_REASON)
    if _MENTIONS_EXPERT.search(critique.reason):
        raise InvalidResponseError("mentioning the expert's path")
    if _has_wrong_direction(critique.reason, plan, scene.trajectory, tolerance):
        raise InvalidResponseError("pointing the wrong way")
    return critique


def build_critique_request(
    scene: Scene, plan: Points, tolerance: float
) -> LabelRequest[parsing.Critique]:
    """Return the request that shows the teacher the [10, 2] `plan` beside the expert's."""
    frame = scene.history[-1]
    image = ImageRef(frame, compute_teacher_image_size(frame))
    text = _PROMPT.format(
        goal=scene.goal,
        plan=parsing.format_points(plan, 2),
        expert=parsing.format_points(scene.trajectory, 2),
        longest=_MAX_REASON_LENGTH,
    )
    images = (
        image.with_plan(plan, OverlayStyle()),
        image.with_plan(scene.trajectory, _EXPERT_STYLE),
    )
    return LabelRequest(
        Message("user", text, images),
        parsing.build_critique_regex(_MAX_REASON_LENGTH),
        partial(parse_and_validate_critique, scene=scene, plan=plan, tolerance=tolerance),
    )
