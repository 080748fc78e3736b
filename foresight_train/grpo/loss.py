"""The GRPO objective. All tensors have one entry for each loss token."""

import torch
from torch import Tensor

CLIP_RATIO_C = 3.0


def compute_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_ratio: float
) -> Tensor:
    """Return the dual-clip surrogate loss, whose ratio is capped where the advantage is < 0."""
    ratio = (log_probs - old_log_probs).exp()
    clipped_ratio = ratio.clamp(1 - clip_ratio, 1 + clip_ratio)
    objective = torch.minimum(ratio * advantages, clipped_ratio * advantages)
    return -torch.where(advantages < 0, objective.maximum(CLIP_RATIO_C * advantages), objective)


def estimate_kl_divergence(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Return the k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = (reference_log_probs - log_probs).clamp(max=10)
    return log_ratio.exp() - log_ratio - 1
