"""Action heads. Both map a context [batch, width] to flat, normalized chunks [batch, chunk_dim]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_TIME_EMBEDDING_DIM = 8
_NUM_FLOW_LAYERS = 3
_NOISE_SAMPLES_PER_EXAMPLE = 4


def build_mlp(
    input_dim: int, width: int, output_dim: int, num_hidden_layers: int = 2
) -> nn.Sequential:
    """Return an MLP whose hidden layers are Linear, LayerNorm and SiLU, of size `width`."""
    sizes = [input_dim, *[width] * num_hidden_layers]
    hidden_layers = (
        layer
        for size in sizes[:-1]
        for layer in (nn.Linear(size, width), nn.LayerNorm(width), nn.SiLU())
    )
    return nn.Sequential(*hidden_layers, nn.Linear(width, output_dim))


def _apply_prefix(chunks: Tensor, prefix: Tensor | None) -> Tensor:
    return chunks if prefix is None else chunks.where(prefix.isnan(), prefix)


class RegressionHead(nn.Module):
    """A deterministic head with the interface of `FlowHead`."""

    def __init__(self, width: int, chunk_dim: int) -> None:
        super().__init__()
        self.network = build_mlp(width, width, chunk_dim)

    def forward(self, context: Tensor, noise: Tensor) -> Tensor:
        """Predict chunks. Only the shape of `noise` is used."""
        return self.network(context).expand_as(noise)

    def compute_loss(self, context: Tensor, chunks: Tensor, generator: torch.Generator) -> Tensor:
        """Return the Huber loss to the target `chunks`."""
        return nn.functional.huber_loss(self.network(context), chunks, delta=0.2)


class _LatentConditioning(nn.Module):
    """Maps a latent to a context offset, and to a FiLM scale and shift for each hidden layer."""

    def __init__(self, latent_dim: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(latent_dim, 16), nn.Mish(), nn.Linear(16, 32))
        self.joining = nn.Linear(32, width)  # The context projection. A saved weight key.
        self.modulation = nn.Linear(32, 2 * _NUM_FLOW_LAYERS * width)
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)

    def forward(self, latent: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden = self.embedding(latent)
        return self.joining(hidden), list(self.modulation(hidden).chunk(2 * _NUM_FLOW_LAYERS, -1))


class FlowHead(nn.Module):
    """A flow-matching head. Euler integration makes the chunk deterministic given the noise.

    `noise` is [batch, chunk_dim], or [samples, batch, chunk_dim] so that the samples share the
    projection of the context. A `prefix` [batch, chunk_dim] holds the values that are already
    fixed, and NaN elsewhere. Those values stay at flow time 1 throughout the integration.
    """

    def __init__(
        self,
        width: int,
        chunk_dim: int,
        flow_steps: int = 10,
        latent_dim: int = 0,
        use_prefix: bool = False,
    ) -> None:
        super().__init__()
        self._flow_steps, self._input_dims = flow_steps, [width, chunk_dim, _TIME_EMBEDDING_DIM]
        self.network = build_mlp(sum(self._input_dims), width, chunk_dim, _NUM_FLOW_LAYERS)
        self.steering = _LatentConditioning(latent_dim, width) if latent_dim else None
        # Embeds the prefix mask. The name is a saved weight key.
        self.settled = nn.Linear(chunk_dim, width, bias=False) if use_prefix else None

    def _build_velocity_field(
        self, context: Tensor, latent: Tensor | None, prefix: Tensor | None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the velocity as a function of chunks and flow time, projecting `context` once."""
        modulation: list[Tensor] = []
        if self.steering and latent is not None:
            context_offset, modulation = self.steering(latent)
            context = context + context_offset
        if self.settled and prefix is not None:
            context = context + self.settled(prefix.isfinite().float())
        input_layer, *layers = self.network
        assert isinstance(input_layer, nn.Linear)
        context_weight, chunk_weight, time_weight = input_layer.weight.split(self._input_dims, 1)
        context_term = nn.functional.linear(context, context_weight, input_layer.bias)
        frequencies = torch.pi * torch.arange(1, _TIME_EMBEDDING_DIM + 1, device=context.device)

        def compute_velocity(chunks: Tensor, time: Tensor) -> Tensor:
            time_term = (time * frequencies).cos() @ time_weight.T
            hidden = context_term + time_term + _apply_prefix(chunks, prefix) @ chunk_weight.T
            film_terms = iter(modulation)
            for layer in layers:
                hidden = layer(hidden)
                if modulation and isinstance(layer, nn.SiLU):
                    hidden = hidden * (1 + next(film_terms)) + next(film_terms)
            return hidden

        return compute_velocity

    def forward(
        self,
        context: Tensor,
        noise: Tensor,
        latent: Tensor | None = None,
        prefix: Tensor | None = None,
    ) -> Tensor:
        """Integrate from `noise` at flow time 0 to chunks of the same shape at time 1."""
        compute_velocity, chunks = self._build_velocity_field(context, latent, prefix), noise
        for time in torch.arange(self._flow_steps, device=noise.device) / self._flow_steps:
            chunks = chunks + compute_velocity(chunks, time) / self._flow_steps
        return _apply_prefix(chunks, prefix)

    def compute_loss(
        self,
        context: Tensor,
        chunks: Tensor,
        generator: torch.Generator,
        latent: Tensor | None = None,
        prefix: Tensor | None = None,
    ) -> Tensor:
        """Return the flow-matching loss to the target `chunks`, outside the `prefix`."""
        noise = torch.randn(_NOISE_SAMPLES_PER_EXAMPLE, *chunks.shape, generator=generator)
        noise = noise.to(chunks)
        time = torch.rand(*noise.shape[:2], 1, generator=generator).to(chunks)
        compute_velocity = self._build_velocity_field(context, latent, prefix)
        velocity = compute_velocity(noise.lerp(chunks, time), time)
        errors = (velocity - (chunks - noise)).square().mean(0)
        return (errors if prefix is None else errors[prefix.isnan()]).mean()
