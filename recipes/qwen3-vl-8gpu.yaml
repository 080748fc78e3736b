# Qwen3-VL-2B with LoRA on 8 GPUs: torchrun for SFT and the reward model, verl for GRPO.
# It has never run on a GPU. Batch sizes and the first two learning rates are the paper's. Its 4 and
# 15 epochs are converted to steps for about 32,000 scenes and 5,000 rankings.
model: Qwen/Qwen3-VL-2B-Instruct
tuning: {lora_rank: 32, lora_alpha: 32, activation_checkpointing: true}
sft: {steps: 500, batch_size: 256, learning_rate: 1.0e-3, zero: 2}
proposals: {train_scenes: 5000, validation_scenes: 500}
reward: {steps: 300, batch_size: 256, learning_rate: 1.0e-3, zero: 2}
runner: verl
verl: {device: cuda, ranks_per_node: 8}
grpo: {steps: 500, batch_size: 64, learning_rate: 1.0e-5, ramp: 0, decay: none, kl: 0.001}
