"""`foresight data`."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from foresight_train.cli import oracle
from foresight_train.cli.format_scenes import format_dataset_manifest, format_import_result
from foresight_train.cli.parameters import Count, Dataset, OptionalOutput, Output, Seed
from foresight_train.cli.shared import parse_config

app = App(name="data", help="Create datasets, and the critiques that SFT trains on.")
app.command(oracle.run_goals_command, name="goals")
app.command(oracle.run_critique_command, name="critique")


@app.command(name="import")
def run_import_command(
    *sources: Path,
    output_directory: Output,
    rig: str | None = None,
    image_topic: str | None = None,
    pose_topic: str | None = None,
    camera_info_topic: str | None = None,
    poses: Path | None = None,
    start_time: float | None = None,
    readers: Annotated[tuple[str, ...], Parameter(name="--reader", show_default=False)] = (),
) -> None:
    """Convert logs to scenes. Datasets among the sources are merged in unchanged.

    Parameters
    ----------
    sources
        ROS bags, GNM/ViNT drives, KITTI sequences, videos or image directories with poses, Parquet
        samples, datasets, or directories that contain any of these.
    output_directory
        Directory for the new dataset.
    rig
        A YAML file, or scand, recon, sacson, tartan_drive, go_stanford or kitti. By default, a
        directory that is named after a rig uses that rig.
    image_topic
        The image topic, if a bag has several.
    pose_topic
        The pose topic, if a bag has several. /tf uses the transform from odom.
    camera_info_topic
        The camera info topic, if the image topic's namespace has none.
    poses
        The CSV or TUM pose file of a video or an image directory.
    start_time
        Timestamp of a video's first frame, in seconds on the clock of the poses.
    readers
        MODULE:NAME of a log reader for another format. Repeat the option for several.
    """
    from foresight_train.scenes.importing import import_logs
    from foresight_train.scenes.log import ReadOptions

    options = ReadOptions(image_topic, pose_topic, camera_info_topic, poses, start_time)
    print(format_import_result(import_logs(sources, output_directory, rig, options, readers)))


@app.command(name="simulate")
def run_simulate_command(
    *,
    output_directory: Output,
    train: int = 1000,
    validation: int = 100,
    test: int = 300,
    scenes_per_mission: int = 3,
    seed: Seed = 0,
) -> None:
    """Simulate scenes in the built-in world.

    Parameters
    ----------
    output_directory
        Directory for the new dataset.
    train
        Number of training scenes.
    validation
        Number of validation scenes.
    test
        Number of test scenes.
    scenes_per_mission
        One scene at the start of a mission, then one every 1.06 m; at most 3.
    """
    from foresight_train.world.simulate import WorldConfig, simulate_dataset

    counts = {"train": train, "validation": validation, "test": test}
    config = parse_config(WorldConfig, **counts, scenes_per_mission=scenes_per_mission)
    print(f"Wrote {format_dataset_manifest(simulate_dataset(config, output_directory, seed))}.")


@app.command(name="show")
def run_show_command(
    dataset: Dataset,
    /,
    *,
    output_path: OptionalOutput = None,
    critiques: Path | None = None,
    scenes: Count = 24,
) -> None:
    """Write an HTML preview of frames with their paths, goals and critiques, to check calibration.

    Parameters
    ----------
    output_path
        The HTML file; by default DATASET.html.
    critiques
        A file from `foresight data critique`.
    scenes
        Number of scenes to show for each rig or category.
    """
    from foresight_train.oracle.critique_examples import read_critique_examples
    from foresight_train.scenes.dataset import SceneSet
    from foresight_train.scenes.preview import write_preview

    output_path, scene_set = output_path or Path(f"{dataset.resolve()}.html"), SceneSet(dataset)
    examples = read_critique_examples(critiques, scene_set) if critiques else None
    scene_count = write_preview(scene_set, output_path, examples, scenes)
    print(f"Wrote {scene_count} scenes to {output_path}")


@app.command(name="export")
def run_export_command(dataset: Dataset, /) -> None:
    """Print each scene's goal and expert plan as JSON Lines."""
    from foresight_train.scenes.dataset import SceneSet

    for scene in SceneSet(dataset).scenes:
        names = "id", "episode", "frame", "split", "category", "goal", "goal_author"
        fields = {name: getattr(scene, name) for name in names}
        print(json.dumps(fields | {"trajectory": scene.trajectory.tolist()}))
