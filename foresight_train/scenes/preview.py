"""An HTML preview of a dataset's frames, with overlays that reveal calibration errors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foresight_train.geometry.paths import compute_arc_lengths, select_evenly_spaced_indices
from foresight_train.reporting.pages import embed_frame, render_page
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import write_text

_MAX_CRITIQUES_PER_SCENE = 3
_PREVIEW_MARKER = b"<title>Foresight scenes</title>"


def _project_guides(scene: Scene) -> list[dict[str, Any]]:
    """Project the horizon, and 1 m wide bars on flat ground at round distances."""
    if scene.camera is None or scene.path is None:
        return []
    max_distance = 1.5 * compute_arc_lengths(scene.path)[-1]
    bearings = np.radians(np.linspace(-85, 85, 171))
    lines = {"horizon": 1e4 * np.column_stack([np.cos(bearings), np.sin(bearings), 0 * bearings])}
    distances = [meters for meters in (0.5, 1, 2, 5, 10, 20, 50) if meters <= max_distance]
    for distance in distances[-3:]:
        lines[f"{distance} m"] = np.linspace((distance, 0.5, 0), (distance, -0.5, 0), 9)
    guides = []
    for label, points in lines.items():
        image_points, in_view = scene.camera.project_points(points)
        if in_view.sum() > 1:
            guides.append({"label": label, "points": image_points[in_view]})
    return guides


def _build_panel(scene: Scene, critiques: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    return {
        "scene": scene,
        "image": embed_frame(scene.history[-1].decode_pixels()),
        "guides": _project_guides(scene),
        "critiques": critiques.get(scene.id, ())[:_MAX_CRITIQUES_PER_SCENE],
    }


def write_preview(
    dataset: SceneSet,
    output_path: str | Path,
    critiques: Mapping[str, Sequence[Any]] | None = None,
    per_category: int = 24,
) -> int:
    """Write a page of evenly spaced scenes from each category, and return the scene count.

    Args:
        dataset: The dataset to preview.
        output_path: The HTML file. An existing file is replaced only if it is a preview.
        critiques: Critique examples by scene id. If not None, only those scenes are shown.
        per_category: The maximum number of scenes per category.
    """
    if (path := Path(output_path)).exists() and _PREVIEW_MARKER not in path.read_bytes():
        raise InputError(f"{path} already exists, and is not a preview. Choose another --out.")
    categories = defaultdict(list)
    for scene in dataset.scenes:
        if critiques is None or scene.id in critiques:
            categories[scene.category].append(scene)
    panels = {
        category: [
            _build_panel(scenes[index], critiques or {})
            for index in select_evenly_spaced_indices(len(scenes), per_category)
        ]
        for category, scenes in categories.items()
    }
    values = {"dataset": dataset, "panels": panels, "categories": categories}
    write_text(path, render_page("preview.html", __package__, critiques=critiques, **values))
    return sum(map(len, panels.values()))
