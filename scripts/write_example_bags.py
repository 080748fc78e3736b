"""Record the built-in world's expert as ROS 1 bags, with a goals file, for the tutorial."""

import csv
from pathlib import Path

import cyclopts
import numpy as np
from scipy.spatial.transform import Rotation
from synthetic_drive import BASE_HEIGHT, SPEED, SyntheticLog, write_bag

from foresight_train.geometry.camera import compute_optical_pose
from foresight_train.geometry.paths import compute_arc_lengths
from foresight_train.geometry.poses import make_planar_pose
from foresight_train.scenes.frame import to_jpeg
from foresight_train.utils.logging import track_progress
from foresight_train.world.layout import CAMERA
from foresight_train.world.missions import sample_mission
from foresight_train.world.render import render_view
from foresight_train.world.scenery import build_scenery


def record_mission(path: Path, seed: int) -> str:
    """Write one mission's bag, and return its goal."""
    mission, expert = sample_mission(np.random.default_rng(seed))
    route, scenery = expert.compute_route(np.array(mission.start[:2])), build_scenery(mission)
    times, (dx, dy) = compute_arc_lengths(route) / SPEED, np.gradient(route, axis=0).T
    poses = np.vstack([route.T, np.unwrap(np.arctan2(dy, dx))])

    def get_pose(seconds: float) -> tuple[float, float, float]:
        x, y, yaw = (float(np.interp(seconds, times, axis)) for axis in poses)
        return x, y, yaw

    def encode_frame(index: int) -> tuple[str, bytes]:
        pixels = render_view(scenery, make_planar_pose(*get_pose(index / log.frame_rate)))
        return "jpeg", to_jpeg(pixels[..., ::-1])

    rotation = Rotation.from_matrix(compute_optical_pose(CAMERA.mount)[:3, :3]).as_quat()
    log = SyntheticLog(
        times[-1],
        (CAMERA.width, CAMERA.height),
        encode_frame,
        frame_rate=2,
        pose_rate=10,
        get_pose=get_pose,
        camera_transform=((0, 0, CAMERA.mount.height - BASE_HEIGHT), tuple(rotation)),
    )
    write_bag(path, log, "ros1")
    return mission.goal


def main(output_directory: Path, *, count: int = 300) -> None:
    """Write COUNT bags, goals.csv and the rig plaza.yaml to OUTPUT_DIRECTORY."""
    names = [f"mission-{index:03}" for index in range(count)]
    rows = [
        (name, record_mission(output_directory / f"{name}.bag", seed), "script")
        for seed, name in enumerate(track_progress(names, "Recording"))
    ]
    with (output_directory / "goals.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("episode", "goal", "author"), *rows])
    (output_directory / "plaza.yaml").write_text("horizon: 3.0\n")
    print(f"Wrote {count} bags, goals.csv and plaza.yaml to {output_directory}.")


if __name__ == "__main__":
    cyclopts.run(main)
