"""A workaround: verl crashes on a batch of image sequences that all have one length.

Their [4, length] positions then arrive nested along the first axis, and verl assumes the second.
"""

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils

original_fix_3d_position_ids = tensordict_utils.maybe_fix_3d_position_ids


def fix_3d_position_ids(batch: TensorDict) -> None:
    """Nest `position_ids` along the sequence axis, and then apply verl's own fix."""
    positions = batch.get("position_ids", None)
    has_axes = positions is not None and positions.is_nested and positions.dim() == 3
    if has_axes and not torch.equal(positions.offsets(), batch["input_ids"].offsets()):
        sequences = list(positions.unbind())
        batch["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(sequences)
    original_fix_3d_position_ids(batch)


tensordict_utils.maybe_fix_3d_position_ids = fix_3d_position_ids
