# Qwen3-VL-2B on 4 nodes of 8 GPUs, for the scripts in slurm/. It has never run on a GPU.
# GRPO matches the paper when run with tuning.lora_rank=0 grpo.learning_rate=1e-6.
model: Qwen/Qwen3-VL-2B-Instruct
tuning: {lora_rank: 32, lora_alpha: 32, activation_checkpointing: true}
sft: {steps: 500, batch_size: 256, learning_rate: 1.0e-3, zero: 2}
proposals: {train_scenes: 5000, validation_scenes: 500}
reward: {steps: 300, batch_size: 256, learning_rate: 1.0e-3, zero: 2}
runner: verl
verl: {device: cuda, nodes: 4, ranks_per_node: 8, cluster: auto}
grpo: {steps: 1000, batch_size: 256, learning_rate: 1.0e-5, ramp: 0, decay: none, kl: 0}
