"""The verl runner's settings."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from foresight_train.utils.config import Config


class VerlConfig(Config):
    """Where and how verl runs."""

    device: Literal["auto", "cuda", "cpu"] = "auto"
    """vLLM samples the rollouts on `cuda`, and the local sampler does on `cpu`."""
    nodes: PositiveInt = 1
    """The number of machines."""
    ranks_per_node: PositiveInt = 1
    """The number of training processes, and so of GPUs, on each machine."""
    cluster: str | None = None
    """The address of a running Ray cluster. By default, one is started on this machine."""
    isolate: bool = True
    """Start that local cluster in a network namespace that has only loopback."""
    rollout_memory: float = Field(0.4, gt=0, lt=1)
    """The fraction of each GPU's memory that vLLM uses (its `gpu_memory_utilization`)."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Entries of verl's own configuration, which are applied last."""
