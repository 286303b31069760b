#!/bin/bash
# Trains on whatever nodes it gets, and queues itself again until the run has finished:
#
#     sbatch examples/slurm.sbatch recipe.yaml /shared/runs/first
#
#SBATCH --nodes=1-4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

recipe=$1 run=$2
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The time limit leaves room for one step and one save before Slurm's own.
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:29400" --rdzv-id="$SLURM_JOB_ID" \
    -m plait train "$recipe" output.dir="$run" train.time_limit=3h45m
code=$?

# A refusal leaves the status of an earlier job in place, so the count of tries is bounded too.
if grep -qs '"requeue": true' "$run/status.json" && [ "${SLURM_RESTART_COUNT:-0}" -lt 50 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
