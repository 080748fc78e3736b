"""The built-in simulator: a plaza whose missions can only be solved with a visual cue."""

import gymnasium

gymnasium.register("foresight/Plaza-v0", "foresight_train.world.env:PlazaEnv")
