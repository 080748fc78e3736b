"""The scripted critic, which sees the expert's plan."""

from foresight_train.geometry.distances import compute_plan_error, compute_squared_distances
from foresight_train.geometry.paths import Points
from foresight_train.loop.parsing import ACCEPT_REASON, Critique, format_point
from foresight_train.scenes.scene import Scene


def find_largest_correction(plan: Points, expert: Points, tolerance: float) -> tuple[int, Points]:
    """Return the index of the waypoint that is most wrong, and the (x, y) offset that fixes it."""
    distances = compute_squared_distances(plan, expert)
    if distances.min(1).max() <= tolerance**2:
        # Every point is near the expert's path, but part of that path is not covered.
        target = int(distances.min(0).argmax())
        index = int(distances[:, target].argmin())
    else:
        index = int(distances.min(1).argmax())
        target = int(distances[index].argmin())
    return index, expert[target] - plan[index]


def generate_scripted_critique(scene: Scene, plan: Points, tolerance: float) -> Critique:
    """Accept a plan within `tolerance` of the expert's, or say where its worst point belongs."""
    if compute_plan_error(plan, scene.trajectory) <= tolerance:
        return Critique(True, ACCEPT_REASON)
    index, offset = find_largest_correction(plan, scene.trajectory, tolerance)
    dx, dy = offset
    if abs(dx) >= abs(dy):
        far = "far " if abs(dx) > 2.5 * tolerance else ""
        advice = f"Move {far}{'right' if dx > 0 else 'left'}"
    else:
        advice = "Go further" if dy < 0 else "Keep nearer"
    towards = f", towards {cue}" if (cue := scene.metadata.get("cue")) else ""
    current, corrected = (
        format_point(abs(point), 2) for point in (plan[index], plan[index] + offset)
    )
    return Critique(False, f"<fix>{advice} to {corrected}{towards}</fix> {current}")
