# Qwen3-VL-2B with LoRA on one 24 GB GPU. It has never run on a GPU.
#   foresight run qwen3-vl data=DATASET
# The LoRA rank is the paper's. Batch sizes are below its 256, with learning rates lowered to match.
model: Qwen/Qwen3-VL-2B-Instruct
tuning: {lora_rank: 32, lora_alpha: 32, activation_checkpointing: true}
sft: {steps: 2000, batch_size: 32, learning_rate: 2.0e-4}
proposals: {train_scenes: 2000, validation_scenes: 200}
reward: {steps: 500, batch_size: 16, learning_rate: 1.0e-4}
grpo: {steps: 500, batch_size: 8, learning_rate: 1.0e-5, plans: 4, critiques: 2, redraws: 1}
