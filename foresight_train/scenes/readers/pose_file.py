"""Parsing pose files in CSV or TUM format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from foresight_train.geometry.poses import (
    Pose,
    make_poses_from_euler_angles,
    make_poses_from_quaternions,
)
from foresight_train.scenes.pose_trajectory import Timestamps
from foresight_train.utils.errors import InputError
from foresight_train.utils.spreadsheet import CsvTable, find_header, read_table, read_text

_QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
_EULER_COLUMNS = ("roll", "pitch", "yaw")
_TUM_COLUMNS = ("time", "x", "y", "z", *_QUATERNION_COLUMNS)
_SCHEMAS = [{"x", "y", "yaw"}, {"x", "y", *_QUATERNION_COLUMNS}]
_ALIASES = (
    dict.fromkeys(("t", "timestamp", "time_stamp", "stamp", "seconds"), "time")
    | dict.fromkeys(("frame_index", "frame_number"), "frame")
    | {"theta": "yaw"}
    | {f"{prefix}{axis}": axis for prefix in ("t", "pos_", "position_") for axis in "xyz"}
    | {f"{prefix}{axis}": f"q{axis}" for prefix in ("q_", "orientation_") for axis in "xyzw"}
)
_UNITS_PER_SECOND = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "ns": 1e9}
_UNITS_PER_METER = {"": 1, "m": 1, "metres": 1, "meters": 1, "cm": 100, "mm": 1000}
_UNITS_PER_RADIAN = dict.fromkeys(("", "rad", "radians"), 1.0)
_UNITS_PER_RADIAN |= dict.fromkeys(("deg", "degrees", "°"), 180 / np.pi)


@dataclass(frozen=True)
class PoseRows:
    """The rows of a pose file, in file order."""

    poses: Pose
    """[N, 4, 4], in meters."""
    timestamps: Timestamps | None
    """[N] seconds; None without a `time` column."""
    frame_indices: list[int] | None
    """None without a `frame` column."""


def to_epoch_seconds(timestamps: Timestamps) -> Timestamps:
    """Convert Unix times in s, ms, µs or ns to seconds, inferring the unit from the magnitude."""
    return timestamps / next((unit for unit in (1e9, 1e6, 1e3) if timestamps.max() > 1e8 * unit), 1)


def _parse_column(
    table: CsvTable, column: str, units: Mapping[str, float], path: Path
) -> np.ndarray:
    if column not in table.units:
        return np.zeros(len(table.rows))
    if (unit := table.units[column]) not in units:
        supported = ", ".join(filter(None, units))
        raise InputError(f"{path}: {column} is in '{unit}', which is not one of {supported}.")
    return np.array(table.parse_float_column(column)) / units[unit]


def _parse_timestamps(table: CsvTable, path: Path) -> Timestamps:
    if not re.match(r"\d{4}-\d\d-\d\d", table.rows[0][1]["time"]):
        if table.units["time"]:
            return _parse_column(table, "time", _UNITS_PER_SECOND, path)
        return to_epoch_seconds(np.array(table.parse_float_column("time")))
    times = []
    for location, cells in table.rows:
        try:
            parsed = datetime.fromisoformat(cells["time"])
        except ValueError:
            raise InputError(f"{location}: '{cells['time']}' is not an ISO 8601 time.") from None
        times.append(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())
    return np.array(times)


def _parse_tum_table(path: Path, text: str) -> CsvTable:
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if cells := line.partition("#")[0].split():
            location = f"{path}, line {line_number}"
            if len(cells) != len(_TUM_COLUMNS):
                raise InputError(
                    f"{location} is not a TUM pose (time x y z qx qy qz qw), and the file has no "
                    "CSV header with x, y, and either yaw or qx, qy, qz, qw."
                )
            rows.append((location, dict(zip(_TUM_COLUMNS, cells, strict=True))))
    if not rows:
        raise InputError(f"{path} has no poses.")
    return CsvTable(dict.fromkeys(_TUM_COLUMNS, ""), rows)


def read_pose_file(path: Path) -> PoseRows:
    """Parse `path` as CSV if it has a header with pose columns, and otherwise as TUM."""
    text = read_text(path)
    is_csv = find_header(text, _SCHEMAS, _ALIASES)
    table = read_table(path, _SCHEMAS, _ALIASES) if is_csv else _parse_tum_table(path, text)
    axes = [_parse_column(table, axis, _UNITS_PER_METER, path) for axis in "xyz"]
    positions = np.column_stack(axes)
    if set(_QUATERNION_COLUMNS) <= table.units.keys():
        quaternions = np.column_stack(list(map(table.parse_float_column, _QUATERNION_COLUMNS)))
        poses = make_poses_from_quaternions(positions, quaternions)
        if len(invalid_rows := np.flatnonzero(np.isnan(poses).any((1, 2)))):
            raise InputError(f"{table.rows[invalid_rows[0]][0]}: the quaternion's norm is not 1.")
    else:
        angles = [_parse_column(table, name, _UNITS_PER_RADIAN, path) for name in _EULER_COLUMNS]
        poses = make_poses_from_euler_angles(positions, np.column_stack(angles))
    times = _parse_timestamps(table, path) if "time" in table.units else None
    frames = list(map(round, table.parse_float_column("frame"))) if "frame" in table.units else None
    return PoseRows(poses, times, frames)
