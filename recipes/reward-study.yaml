# The reward model in the built-in world, with scripted annotators: clean, noisy, active learning.
extends: demo
world: {validation: 0}
reward: {steps: 400}
reward_study: {rankings: 1000, pool: 4000, rounds: 2}
