"""Time `foresight data import` on a ROS bag, against a loop that decodes and saves every frame.

Each command runs in a new process, interleaved, with the bag in the page cache.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from synthetic_drive import SyntheticLog, write_bag

IMAGE_SIZE, FRAME_RATE, NUM_REPEATS = (640, 480), 30, 3
BASELINE_SCRIPT = """
import sys
from pathlib import Path
import cv2
from rosbags.highlevel import AnyReader

bag, directory = map(Path, sys.argv[1:3])
directory.mkdir()
with AnyReader([bag]) as reader:
    images = [c for c in reader.connections if c.msgtype == "sensor_msgs/msg/Image"]
    for index, (connection, _, data) in enumerate(reader.messages(images)):
        message = reader.deserialize(data, connection.msgtype)
        pixels = message.data.reshape(message.height, message.width, 3)
        cv2.imwrite(f"{directory}/{index}.{sys.argv[3]}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
"""


def make_bag(path: Path, gigabytes: float, storage: str) -> Path:
    """Write a bag of raw frames that pan over a texture with a photo's multi-scale detail."""
    rng, (width, height) = np.random.default_rng(0), IMAGE_SIZE
    layers = (rng.normal(0, 18, (height // cell, 2 * width // cell, 3)) for cell in (80, 20, 5))
    texture = 128 + sum(cv2.resize(layer, (2 * width, height)) for layer in layers)
    pixels = (texture + rng.normal(0, 3, (height, 2 * width, 3))).clip(0, 255).astype(np.uint8)

    def encode_frame(frame: int) -> tuple[str, bytes]:
        view = pixels[:, frame % width :][:, :width].copy()
        view[:8, :8] = frame // width * 8 % 256  # Prevents deduplication.
        return "rgb8", view.tobytes()

    seconds = gigabytes * 1e9 / (3 * width * height) / FRAME_RATE
    return write_bag(
        path, SyntheticLog(seconds, IMAGE_SIZE, encode_frame, FRAME_RATE, pose_rate=50), storage
    )


def measure_command(output_directory: Path, *arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`, and return the wall time in seconds and peak memory in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        raise SystemExit("A timed command failed.")
    shutil.rmtree(output_directory)
    return seconds, usage.ru_maxrss / 1000


def summarize_values(values: list[float]) -> dict[str, float]:
    return {"mean": statistics.mean(values), "low": min(values), "high": max(values)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--storage", choices=["ros1", "sqlite3", "mcap"], default="ros1")
    parser.add_argument("--peers", nargs="*", default=["jpg", "png"], help="baseline image formats")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory, "out")
        name = "drive.bag" if options.storage == "ros1" else "drive"
        bag = make_bag(Path(temporary_directory, name), options.gigabytes, options.storage)
        arguments = "-m", "foresight_train", "data", "import", bag, "--out", output_directory
        commands: dict[str, tuple[object, ...]] = {"ours": arguments}
        for suffix in options.peers:
            commands[f"loop-{suffix}"] = "-c", BASELINE_SCRIPT, bag, output_directory, suffix
        repeats = [
            {key: measure_command(output_directory, *command) for key, command in commands.items()}
            for _ in range(NUM_REPEATS)
        ]
    rows = [
        {
            "name": key,
            "n": NUM_REPEATS,
            "seconds": summarize_values([repeat[key][0] for repeat in repeats]),
            "peak_megabytes": summarize_values([repeat[key][1] for repeat in repeats]),
            "speedup": summarize_values([repeat[key][0] / repeat["ours"][0] for repeat in repeats]),
        }
        for key in repeats[0]
    ]
    notes = ["low and high are the extremes of the repeats; speedup is ours against that row."]
    print(json.dumps({"rows": rows, "notes": notes}, indent=2))


if __name__ == "__main__":
    main()
