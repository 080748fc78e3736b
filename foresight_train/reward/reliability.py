"""The Bradley-Terry likelihood with ties (Davidson's model) and per-annotator reliability."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foresight_train.reward.comparisons import SceneComparisons

_PRIOR_PRECISION = 0.5


class AnnotatorReliabilityModel(nn.Module):
    """Learns a tie logit and a reliability, which scales score differences, for each annotator.

    Random labels are best explained by a reliability of 0, at which they send no gradient to the
    reward model. This needs no overlap between annotators.

    Args:
        dataset: The training comparisons, which determine the annotators.
        learn_reliability: If False, every reliability stays at 1.
    """

    scene_fractions: Tensor

    def __init__(self, dataset: Sequence[SceneComparisons], learn_reliability: bool = True) -> None:
        super().__init__()
        counts = Counter(name for comparisons in dataset for name in set(comparisons.annotators))
        self._index_by_name = {name: index for index, name in enumerate(sorted(counts))}
        self._scene_count = len(dataset)
        fractions = torch.tensor([counts[name] / counts.total() for name in self._index_by_name])
        self.register_buffer("scene_fractions", fractions)
        self.log_reliability = nn.Parameter(torch.zeros(len(counts)), learn_reliability)
        self.tie_logit = nn.Parameter(torch.full((len(counts),), -1.0))

    def _compute_reliability(self) -> Tensor:
        # With the weighted mean fixed at 1, the reward model alone determines the reward scale.
        unnormalized = self.log_reliability.exp()
        return unnormalized / (unnormalized @ self.scene_fractions)

    def get_reliability_by_annotator(self) -> dict[str, float]:
        """Return each annotator's reliability: 1 is the weighted mean, and 0 is random."""
        return dict(zip(self._index_by_name, self._compute_reliability().tolist(), strict=True))

    def _predict_outcomes(
        self, scores: Tensor, comparisons: SceneComparisons
    ) -> tuple[Tensor, Tensor]:
        """Return each comparison's (win, loss, tie) log-probabilities and annotator reliability."""
        indices = [self._index_by_name[name] for name in comparisons.annotators]
        reliability = self._compute_reliability()[indices]
        margins = scores[comparisons.chosen_indices] - scores[comparisons.rejected_indices]
        win_logits = reliability * margins / 2
        logits = torch.stack([win_logits, -win_logits, self.tie_logit[indices]], 1)
        return logits.log_softmax(1), reliability

    def compute_loss(self, scores: Tensor, comparisons: SceneComparisons) -> Tensor:
        """Return one scene's mean negative log-likelihood, plus 1 / scene_count of the prior term.

        Args:
            scores: The reward of each of `comparisons.plans`.
        """
        log_probs, _ = self._predict_outcomes(scores, comparisons)
        tie_mask = torch.as_tensor(comparisons.tie_mask, device=scores.device)
        prior = _PRIOR_PRECISION * self.log_reliability.square().sum() / (2 * self._scene_count)
        return prior - torch.where(tie_mask, log_probs[:, 2], log_probs[:, 0]).mean()

    def compute_fisher_information(self, scores: Tensor, comparisons: SceneComparisons) -> Tensor:
        """Return the second derivative of `compute_loss` in each comparison's score difference."""
        log_probs, reliability = self._predict_outcomes(scores, comparisons)
        wins, losses, _ = log_probs.exp().T
        return reliability.square() * (wins + losses - (wins - losses).square()) / (4 * len(wins))
