"""A copy of the trainable weights. With LoRA, only the adapter is copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


class ReferenceWeights:
    """A copy of `parameters`, taken at construction, that can be swapped into the module."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self.tensors = [parameter.detach().clone() for parameter in parameters]

    def swap_weights(self) -> None:
        """Exchange the parameters' data with `tensors`, without copying."""
        for index, parameter in enumerate(self._parameters):
            parameter.data, self.tensors[index] = self.tensors[index], parameter.data

    @contextmanager
    def use_weights(self) -> Iterator[None]:
        """Run the block with the copied weights in the module."""
        self.swap_weights()
        try:
            yield
        finally:
            self.swap_weights()
