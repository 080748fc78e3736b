# Run with --seed 0
data: null
world:
  train: 10
  validation: 2
  test: 3
  scenes_per_mission: 1
model: tiny
tiny:
  heads: 1
  layers: 1
  vision_heads: 1
  vision_layers: 1
format:
  prompts:
    system: You plan paths for a ground robot from its front camera, and check your
      plans.
    plan: 'The frames run from oldest to newest. Goal: $goal

      Answer {"trajectory":[[x,y],...]} with 10 points in the last camera frame, from
      0 to 1 with the origin at the top left. Start at the bottom edge and stay on
      walkable ground.'
    critique: Your plan $plan is drawn on the frame. Does it lead to the goal, avoid
      collisions and keep to ground fit for walking? If so, answer {"verdict":1,"reason":"good"}.
      If not, answer {"verdict":0,"reason":"..."} with one or two <fix>..</fix> items,
      each naming a visible cue and a direction to move, and followed by the [x,y]
      it concerns.
    refine: 'Redraw the path to meet your critique. Goal: $goal

      Answer {"trajectory":[[x,y],...]} with 10 points in the last camera frame, from
      0 to 1 with the origin at the top left. Start at the bottom edge and stay on
      walkable ground.'
  frames: 2
  image_size:
  - 96
  - 64
  overlay:
    colour:
    - 255
    - 255
    - 51
    line_width: 2
    dot_radius: 2
  decimals: 2
  longest_reason: 10
precision: fp32
tuning:
  lora_rank: 0
  lora_alpha: 32
  train_vision: true
  activation_checkpointing: false
save_seconds: 300.0
wandb: null
critiques: null
oracle:
  per_scene: 2
  tolerance: 0.08
warmup:
  steps: 3
  batch_size: 4
  micro_batch_tokens: 4096
  zero: 0
  optimiser: muon
  learning_rate: 0.005
  norm_rate_factor: 1.0
  ramp: 0.05
  decay: cosine
  weight_decay: 0.01
  gradient_clip: 1.0
sft:
  steps: 4
  batch_size: 4
  micro_batch_tokens: 8192
  zero: 0
  optimiser: muon
  learning_rate: 0.003
  norm_rate_factor: 1.0
  ramp: 0.05
  decay: cosine
  weight_decay: 0.01
  gradient_clip: 1.0
  critiques_per_visit: 1.0
practice:
  steps: 4
  batch_size: 2
  micro_batch_tokens: 4096
  zero: 0
  optimiser: adamw
  learning_rate: 0.0002
  norm_rate_factor: 1.0
  ramp: 0.05
  decay: cosine
  weight_decay: 0.01
  gradient_clip: 1.0
  plans: 1
rankings: null
proposals:
  train_scenes: 4
  validation_scenes: 2
  candidates: 4
  samples: 2
  pool_factor: 4
  batch_size: 100
reward:
  steps: 4
  batch_size: 2
  micro_batch_tokens: 4096
  zero: 0
  optimiser: muon
  learning_rate: 0.001
  norm_rate_factor: 1.0
  ramp: 0.05
  decay: cosine
  weight_decay: 0.01
  gradient_clip: 1.0
  learn_reliability: true
grpo:
  steps: 4
  batch_size: 2
  micro_batch_tokens: 2500
  zero: 0
  optimiser: adamw
  learning_rate: 4.0e-05
  norm_rate_factor: 10.0
  ramp: 0.05
  decay: cosine
  weight_decay: 0.01
  gradient_clip: 1.0
  plans: 2
  critiques: 2
  redraws: 2
  refinements: 1
  credit: roles
  waypoint_credit: 1.5
  round_cost: 0.02
  sampling:
    temperature: 1.0
    constrained: true
    max_tokens: 256
    cuda_graphs: false
  reward:
    learned: 0.25
    expert: 1.0
    format_penalty: 0.5
    random: false
  kl: 0.01
  clip: 0.2
  validate_every: 2
  validation_scenes: 2
runner: local
verl:
  device: auto
  nodes: 1
  ranks_per_node: 1
  cluster: null
  isolate: true
  rollout_memory: 0.4
  overrides: {}
eval:
  split: null
  max_scenes: null
  refinements: 1
  sampling:
    temperature: 1.0
    constrained: true
    max_tokens: 256
    cuda_graphs: false
  batch_size: 100
  controls: []
  tolerance: 0.08
  allow_trained: false
reward_study: null
world_study: null
drive: null
ticket: null
dart: null
pdp: null
expo: null
trained: null
