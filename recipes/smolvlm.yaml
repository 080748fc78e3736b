# Pretrained SmolVLM2-256M with LoRA, sized for a few hundred real scenes on two CPU cores.
#   foresight run smolvlm data=DATASET
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
tuning: {lora_rank: 16, lora_alpha: 32}
format:
  frames: 2
  image_size: [256, 256]
  longest_reason: 100
  # Prompt tokens are costly on a CPU, so these state only what fine-tuning does not teach.
  prompts:
    system: ""
    plan: "Goal: $goal. Draw the robot's path in the last frame, as 10 [x,y] points from 0 to 1."
    critique: "Your path is drawn here. Give your verdict and reason."
    refine: "Redraw the path. Goal: $goal."
warmup: {steps: 220, batch_size: 8, micro_batch_tokens: 1500, learning_rate: 2.0e-3}
sft:
  steps: 200
  batch_size: 6
  micro_batch_tokens: 1200
  learning_rate: 1.5e-3
  critiques_per_visit: 0.4
proposals: {train_scenes: 64, validation_scenes: 16, candidates: 3, samples: 1, batch_size: 40}
reward: {steps: 32, batch_size: 2, micro_batch_tokens: 1500, learning_rate: 2.0e-4}
grpo:
  steps: 6
  batch_size: 3
  micro_batch_tokens: 1500
  learning_rate: 3.0e-5
  plans: 4
  critiques: 1
  redraws: 1
  validate_every: 6
eval: {batch_size: 48}
