"""The critic ensemble and the edit policy. Their actions are flat windows scaled to [-1, 1]."""

import math

import torch
from torch import Tensor, nn

from foresight_train.control.heads import build_mlp

_INITIAL_TEMPERATURE = 0.01


class CriticEnsemble(nn.Module):
    """LayerNorm MLPs that run as one batch, and project the features once for all candidates."""

    def __init__(self, num_members: int, feature_dim: int, input_dim: int, width: int) -> None:
        super().__init__()
        shapes = (feature_dim, width), (input_dim, width), (width, width), (width, 1)
        self.weights = nn.ParameterList(
            torch.randn(num_members, *shape) / math.sqrt(3 * shape[0]) for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(num_members, 1, n) for n in (width, width, 1))

    def forward(
        self, features: Tensor, candidates: Tensor, member_indices: Tensor | None = None
    ) -> Tensor:
        """Return the Q-values as [members, batch, candidates].

        Args:
            features: [batch, feature_dim].
            candidates: [batch, candidates, input_dim].
            member_indices: The members to evaluate. The default is all of them.
        """
        index = slice(None) if member_indices is None else member_indices
        feature_weight, candidate_weight, *weights = (weight[index] for weight in self.weights)
        input_bias, *biases = (bias[index] for bias in self.biases)
        hidden = (candidates.flatten(0, 1) @ candidate_weight).unflatten(1, candidates.shape[:2])
        hidden = (hidden + (features @ feature_weight + input_bias)[:, :, None]).flatten(1, 2)
        for weight, bias in zip(weights, biases, strict=True):
            normalized = nn.functional.layer_norm(hidden, hidden.shape[-1:])
            hidden = torch.baddbmm(bias, normalized.relu(), weight)
        return hidden.view(-1, *candidates.shape[:2])


class EditPolicy(nn.Module):
    """A tanh-Gaussian residual policy that changes each action by at most `scale`."""

    def __init__(self, feature_dim: int, window_dim: int, width: int, scale: float) -> None:
        super().__init__()
        self._scale = scale
        self.of_features = nn.Linear(feature_dim, width)
        self.of_actions = nn.Linear(window_dim, width)
        mlp = build_mlp(width, width, 2 * window_dim, num_hidden_layers=1)
        self.network = nn.Sequential(nn.SiLU(), mlp)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_INITIAL_TEMPERATURE)))

    def forward(
        self, features: Tensor, actions: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Sample one edit of each of `actions`, [batch, candidates, window_dim].

        Returns:
            The edited actions, and each edit's log-density before scaling, [batch, candidates].
            Scaled edits could not reach the standard target entropy at any temperature.
        """
        hidden = self.of_features(features)[:, None] + self.of_actions(actions)
        mean, log_std = self.network(hidden).chunk(2, -1)
        log_std = log_std.clamp(-5, 1)
        noise = torch.randn(mean.shape, generator=generator).to(mean)
        edit = (mean + log_std.exp() * noise).tanh()
        gaussian_log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
        log_density = (gaussian_log_density - (1 - edit**2 + 1e-6).log()).sum(-1)
        return (actions + self._scale * edit).clamp(-1, 1), log_density
