#!/usr/bin/env bash
# Trains on any number of nodes, and requeues itself until the run is finished:
#   sbatch --nodes 2 --gpus-per-node 8 train/slurm.sh --data SET --out RUN --net resnet50
#SBATCH --job-name=ocularshards
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# torchrun would kill its workers 30 s after the signal, which can be too soon for a checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}"
# As --cpu-bind=none does. srun may bind a node's one task, and so all of its ranks, to a single core.
export SLURM_CPU_BIND=none
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$head_node:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-conf read_timeout=600,join_timeout=900 \
  -m ocularshards train "$@" &
step=$!

save_and_requeue() {
  # Without --batch, scancel signals the tasks and not this script. srun itself would answer SIGTERM by killing them.
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
wait "$step"
