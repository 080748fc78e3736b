"""Selection of the projector that converts image-space plans to metric waypoints."""

from pathlib import Path

import numpy as np

from foresight_train.control.chunks import WaypointProjector, flat_ground
from foresight_train.geometry.camera import Camera
from foresight_train.utils.errors import InputError


def make_waypoint_projector(
    policy_directory: str | Path | None,
    camera: Camera | None,
    ticket_path: str | Path | None = None,
    seed: int = 0,
) -> WaypointProjector | None:
    """Return the saved policy if there is one, else back-projection with `camera`, else None.

    The policy starts from the noise of the ticket at `ticket_path`, or from zeros without one.
    `seed` seeds the samples of a ticket that falls back to Gaussian noise.
    """
    if policy_directory is None:
        if ticket_path:
            raise InputError("--ticket requires --policy, the policy that it was found for.")
        return flat_ground(camera) if camera else None
    # Imported here, so that back-projection does not need torch.
    from foresight_train.control.policy import WaypointPolicy
    from foresight_train.control.ticket.file import Ticket

    policy = WaypointPolicy.load(policy_directory)
    if ticket_path is None:
        return policy.waypoints
    ticket, rng = Ticket.load(ticket_path, policy), np.random.default_rng(seed)
    return lambda frames, plans: policy.waypoints(
        frames, plans, np.array([ticket.draw(rng) for _ in frames])
    )
