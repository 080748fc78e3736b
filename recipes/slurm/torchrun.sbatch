#!/usr/bin/env bash
# SFT or the reward model on several nodes. It has never run under Slurm.
#   sbatch torchrun.sbatch sft --recipe qwen3-vl-slurm --data scenes --critiques FILE --out sft
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:29500" \
  -m foresight_train train "$@"
