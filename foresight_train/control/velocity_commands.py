"""Conversion between waypoints and commands: (speed, turn rate) as fractions of their limits.

Unlike a waypoint, a command does not depend on the pose, so it can be delayed, edited and replayed.
"""

import numpy as np

from foresight_train.control.pursuit import PurePursuit
from foresight_train.geometry.paths import NUM_WAYPOINTS, Points
from foresight_train.world.robot import MAX_SPEED, MAX_TURN_RATE, integrate_pose

COMMAND_SECONDS = 0.2
VELOCITY_LIMITS = np.array([MAX_SPEED, MAX_TURN_RATE])


def convert_path_to_commands(path: Points, command_count: int = NUM_WAYPOINTS) -> Points:
    """Simulate pure pursuit on `path` (robot frame, meters). Return [command_count, 2] commands."""
    tracker, pose, commands = PurePursuit(np.vstack([np.zeros(2), path])), np.zeros(3), []
    for _ in range(command_count):
        commands.append(command := tracker.command(pose))
        pose = integrate_pose(pose, command[0] * COMMAND_SECONDS, command[1] * COMMAND_SECONDS)
    return np.array(commands) / VELOCITY_LIMITS


def convert_commands_to_waypoints(commands: Points) -> Points:
    """Integrate `commands` [steps, 2]. Return the position after each (robot frame, meters)."""
    pose, waypoints = np.zeros(3), []
    for distance, angle in (commands.clip(-1, 1) * VELOCITY_LIMITS * COMMAND_SECONDS).tolist():
        pose = integrate_pose(pose, distance, angle)
        waypoints.append(pose[:2])
    return np.array(waypoints)
