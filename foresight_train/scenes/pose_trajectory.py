"""Timestamped robot poses, with validation and interpolation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation, Slerp

from foresight_train.geometry.poses import Pose
from foresight_train.utils.errors import InputError

Timestamps = NDArray[np.float64]

_MAX_REORDERING_SECONDS = 0.5
"""How far a timestamp may decrease and still count as out-of-order delivery."""


@dataclass(frozen=True)
class PoseTrajectory:
    """A sequence of poses with their timestamps."""

    timestamps: Timestamps
    """[N] seconds, strictly increasing."""
    poses: Pose
    """[N, 4, 4] body-to-world transforms."""

    @classmethod
    def from_raw_poses(cls, times: ArrayLike, poses: Pose, source: str | Path) -> Self:
        """Sort `poses` by `times`, and keep the first pose for each repeated timestamp.

        Raises:
            InputError: A value is not finite, the clock runs backwards, or two poses with one
                timestamp are over 5 cm apart. The message starts with `source`.
        """
        times = np.asarray(times, dtype=np.float64)
        non_finite = np.flatnonzero(~np.isfinite(poses).all((1, 2)) | ~np.isfinite(times))
        if len(non_finite):
            raise InputError(f"{source}: pose {non_finite[0]} (from 0) is NaN or infinite.")
        if len(resets := np.flatnonzero(np.diff(times) < -_MAX_REORDERING_SECONDS) + 1):
            raise InputError(f"{source}: the clock runs backwards at pose {resets[0]} (from 0).")
        unique_times, indices, inverse = np.unique(times, return_index=True, return_inverse=True)
        distances = np.linalg.norm(poses[:, :3, 3] - poses[indices[inverse], :3, 3], axis=1)
        if len(conflicts := np.flatnonzero(distances > 0.05)):
            raise InputError(
                f"{source}: pose {conflicts[0]} (from 0) has the timestamp of another pose but a "
                "different position. Check for rounded timestamps or two pose sources."
            )
        return cls(unique_times, poses[indices])

    @property
    def positions(self) -> NDArray[np.float64]:
        """[N, 3] world positions in meters."""
        return self.poses[:, :3, 3]

    def interpolate_positions(self, times: Timestamps) -> NDArray[np.float64]:
        """Return [len(times), 3] linearly interpolated positions, clamped at both ends."""
        columns = [np.interp(times, self.timestamps, axis) for axis in self.positions.T]
        return np.column_stack(columns)

    def interpolate_poses(self, times: Timestamps) -> Pose:
        """Return [len(times), 4, 4] interpolated poses, clamped at both ends."""
        times = np.clip(times, self.timestamps[0], self.timestamps[-1])
        poses = self.poses[np.searchsorted(self.timestamps, times)]
        if (is_inexact := ~np.isin(times, self.timestamps)).any():
            slerp = Slerp(self.timestamps, Rotation.from_matrix(self.poses[:, :3, :3]))
            poses[is_inexact, :3, :3] = slerp(times[is_inexact]).as_matrix()
            poses[is_inexact, :3, 3] = self.interpolate_positions(times[is_inexact])
        return poses

    def compute_axis_motion_fractions(self) -> NDArray[np.float64] | None:
        """Return the mean absolute direction of motion in the body frame, as (x, y, z).

        Returns None if the trajectory spans under 2 m, which is too little to estimate it.
        """
        displacements = self.interpolate_positions(self.timestamps + 0.25) - self.positions
        lengths = np.linalg.norm(displacements, axis=1)
        is_moving = lengths > 0.05
        if not is_moving.any() or np.ptp(self.positions, axis=0).max() < 2:
            return None
        rotations = self.poses[is_moving, :3, :3]
        body_displacements = np.einsum("ni,nij->nj", displacements[is_moving], rotations)
        return np.abs(body_displacements / lengths[is_moving, None]).mean(0)
