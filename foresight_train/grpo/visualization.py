"""An image of a scene's sampled episodes, for TensorBoard."""

from collections.abc import Sequence

import numpy as np

from foresight_train.geometry.overlay import OverlayStyle, Pixels, draw_plan
from foresight_train.loop.episode import Episode
from foresight_train.scenes.scene import Scene

_MAX_EPISODES = 4
_EXPERT_STYLE, _EARLIER_STYLE, _FINAL_STYLE = (
    OverlayStyle(colour=color, line_width=1, dot_radius=1)
    for color in ((86, 180, 233), (255, 122, 69), (255, 255, 51))
)


def render_episodes(scene: Scene, episodes: Sequence[Episode]) -> tuple[Pixels, str]:
    """Return an image and its caption. The expert is blue, the final plan yellow, others orange."""
    frame = scene.history[-1].decode_pixels(episodes[0].format.image_size)
    panels, lines = [], [scene.goal]
    for number, episode in enumerate(episodes[:_MAX_EPISODES], 1):
        panels.append(draw_plan(frame, scene.trajectory, _EXPERT_STYLE))
        for index, plan in enumerate(episode.plans, 1):
            if plan is not None:
                style = _FINAL_STYLE if index == len(episode.plans) else _EARLIER_STYLE
                panels[-1] = draw_plan(panels[-1], plan, style)
        lines.append(f"{number}: {' '.join(turn.text for turn in episode.turns[1::2])}")
    return np.hstack(panels), "\n".join(lines)
