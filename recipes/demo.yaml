# A tiny Qwen3-VL from scratch, in the built-in world. It needs no download and no GPU.
world: {train: 8000, validation: 400, test: 1000, scenes_per_mission: 1}
model: tiny
tiny: {heads: 3, layers: 3}
tuning: {lora_rank: 0, train_vision: true}
format:
  frames: 1
  image_size: [160, 96]
  overlay: {dot_radius: 2}
  longest_reason: 100
oracle: {per_scene: 2}
warmup: {steps: 1000, batch_size: 24, optimiser: muon, learning_rate: 5.0e-3}
sft:
  steps: 700
  batch_size: 24
  micro_batch_tokens: 8192
  optimiser: muon
  learning_rate: 3.0e-3
  critiques_per_visit: 1
proposals: {train_scenes: 1500, validation_scenes: 200, batch_size: 100}
reward: {steps: 200, batch_size: 8, optimiser: muon, learning_rate: 1.0e-3}
grpo:
  steps: 50
  batch_size: 16
  micro_batch_tokens: 2500
  learning_rate: 4.0e-5
  norm_rate_factor: 6000
  reward: {learned: 0.25}
  validate_every: 50
  validation_scenes: 400
# GRPO optimizes sampled plans, so both the SFT and GRPO models are evaluated with sampling.
eval: {batch_size: 100, sampling: {temperature: 1}}
