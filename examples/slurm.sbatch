#!/bin/bash
# Trains on whatever nodes it gets, and requeues itself until the run has finished:
#
#     sbatch examples/slurm.sbatch recipe.yaml /shared/runs/first key=value ...
#
# Each task is a rank, with one GPU. Adjust the GPUs, cores and memory to your nodes.
#SBATCH --nodes=1-4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
# Ten minutes before the time limit, the ranks are told to save and stop. A step and a save must fit in nine minutes.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

recipe=$1 run=$2
shift 2

# At the time limit itself Slurm sends SIGTERM to this script too, which must outlive the ranks.
trap : TERM

# Some versions of srun don't inherit the job's cores. --wait ends tasks that still wait for one that never started.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=300 plait train "$recipe" output.dir="$run" "$@"
code=$?

# If the job is ending for any reason but its time limit, it was cancelled or Slurm has already requeued it.
state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%T %r')
[[ $state == RUNNING* || $state == *TimeLimit ]] || exit $code

# A refused command leaves an earlier job's status.json in place, so the number of restarts is limited too.
if grep -qs '"requeue": true' "$run/status.json" && [ "${SLURM_RESTART_COUNT:-0}" -lt 50 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
