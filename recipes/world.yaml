# The tiny model trained for longer, on several scenes per mission, with ablations of GRPO.
extends: demo
world: {train: 24000, validation: 600, test: 1200, scenes_per_mission: 3}
tiny: {vision_heads: 3}
oracle: {tolerance: 0.05}
warmup: {steps: 1400}
sft: {steps: 400}
practice:
  steps: 500
  batch_size: 24
  micro_batch_tokens: 8192
  optimiser: muon
  learning_rate: 2.0e-3
proposals: {train_scenes: 2000}
reward: {steps: 300}
grpo: {steps: 90, kl: 0, norm_rate_factor: 8000, reward: {learned: 0.5}, validate_every: 0}
# The outcome variant's critic rejects fewer plans, so it needs more steps to sample as many tokens.
world_study: {outcome: {steps: 106}}
eval:
  tolerance: 0.05
  controls: [resample, best-of-n, shuffled, empty, oracle]
