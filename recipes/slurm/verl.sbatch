#!/usr/bin/env bash
# GRPO on a Ray cluster of the job's nodes. It has never run under Slurm.
#   sbatch verl.sbatch --recipe qwen3-vl-slurm --data scenes --model sft --reward reward --out grpo
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=B:TERM@600
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address_of() { getent ahostsv4 "$1" | awk 'NR == 1 {print $1}'; }
cluster="$(address_of "${nodes[0]}"):6379"

# With this file in its home directory, Ray does not query cloud metadata servers.
ray_home="$PWD/.ray-$SLURM_JOB_ID"
mkdir "$ray_home"
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

start_ray() {
  srun --nodes 1 --nodelist "$1" --overlap env HOME="$ray_home" ray start --block \
    --node-ip-address "$(address_of "$1")" --resources '{"TPU": 0}' "${@:2}" &
}
start_ray "${nodes[0]}" --head --port 6379 --include-dashboard false --disable-usage-stats
timeout 300 bash -c 'until ray health-check --address "$0"; do sleep 2; done' "$cluster"
for node in "${nodes[@]:1}"; do start_ray "$node" --address "$cluster"; done

exec foresight train grpo "$@" verl.cluster="$cluster" verl.nodes="$SLURM_NNODES" \
  verl.ranks_per_node="$SLURM_GPUS_ON_NODE"
