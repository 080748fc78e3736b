"""The reward model's prediction for one scene: scores and their uncertainty."""

from dataclasses import dataclass

from numpy.polynomial.hermite_e import hermegauss
from scipy.special import entr, expit

from foresight_train.geometry.distances import FloatArray

# Gauss-Hermite quadrature for expectations under a standard normal distribution.
_NODES, _WEIGHTS = hermegauss(21)
_WEIGHTS /= _WEIGHTS.sum()


def _compute_binary_entropy(probability: FloatArray) -> FloatArray:
    return entr(probability) + entr(1 - probability)


@dataclass(frozen=True)
class RewardPrediction:
    """A Gaussian posterior over the score differences of one scene's plans."""

    scores: FloatArray
    """[plans]. Only their differences are meaningful."""
    gap_deviation: FloatArray
    """[plans, plans]: the standard deviation of the difference between two scores."""

    def _compute_node_probabilities(self) -> FloatArray:
        """Return the win probabilities at each quadrature node, [plans, plans, nodes]."""
        differences = self.scores[:, None] - self.scores
        return expit(differences[..., None] + self.gap_deviation[..., None] * _NODES)

    @property
    def preference(self) -> FloatArray:
        """[plans, plans]: the probability that the row's plan beats the column's, given no tie."""
        return self._compute_node_probabilities() @ _WEIGHTS

    @property
    def uncertainty(self) -> float:
        """The expected information gain of one comparison in nats, averaged over the pairs.

        It is low for plans that the model knows to be equally good, though it cannot order them.
        """
        expected_entropy = _compute_binary_entropy(self._compute_node_probabilities()) @ _WEIGHTS
        gain = _compute_binary_entropy(self.preference) - expected_entropy
        return float(gain.sum() / max(1, gain.size - len(gain)))
