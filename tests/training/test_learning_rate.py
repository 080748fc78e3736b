import math

import pytest

from foresight_train.training.config import TrainingConfig


@pytest.mark.parametrize("decay", ["cosine", "none"])
@pytest.mark.parametrize("ramp", [0, 0.001, 0.05, 1])
def test_learning_rate_is_linear_warmup_times_decay(decay, ramp):
    config = TrainingConfig(steps=333, ramp=ramp, decay=decay)
    for step in range(config.steps):
        warmup = min(1, (step + 1) / max(1, ramp * config.steps))
        factor = (1 + math.cos(math.pi * step / config.steps)) / 2 if decay == "cosine" else 1
        expected = config.learning_rate * warmup * factor
        assert config.compute_learning_rate(step) == pytest.approx(expected, rel=0, abs=1e-19)
