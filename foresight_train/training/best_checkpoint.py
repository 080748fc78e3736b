"""Tracking the weights with the lowest validation error."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from foresight_train.training.reference_weights import ReferenceWeights


class BestCheckpointTracker:
    """Holds a copy of `parameters` from the best validation so far. The later step wins a tie.

    Args:
        parameters: The trainable parameters.
        compute_distance: Returns the current weights' Hausdorff distance on validation scenes.
        eval_steps: The number of optimizer steps between validations.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        compute_distance: Callable[[], float],
        eval_steps: int,
    ) -> None:
        self.eval_steps = eval_steps
        self.best_step = 0
        self._parameters = parameters
        self._compute_distance = compute_distance
        self._best_distance = math.inf
        self._best_weights = ReferenceWeights(parameters)

    def run_validation(self, step: int) -> dict[str, float]:
        """Evaluate the current weights, copy them if they are the best, and return the metrics."""
        if (distance := self._compute_distance()) <= self._best_distance:
            self._best_distance, self.best_step = distance, step
            self._best_weights = ReferenceWeights(self._parameters)
        return {"validation_hausdorff": distance}

    def restore_best_weights(self) -> None:
        """Swap the best weights into the parameters. Call it once, after training."""
        self._best_weights.swap_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the best step with its distance and weights."""
        weights = self._best_weights.tensors
        return {"step": self.best_step, "distance": self._best_distance, "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.best_step, self._best_distance = state["step"], state["distance"]
        for tensor, saved_tensor in zip(self._best_weights.tensors, state["weights"], strict=True):
            tensor.copy_(saved_tensor)
