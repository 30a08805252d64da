#!/usr/bin/env bash
# Runs `raytrain train` with one worker in each task of a Slurm job. docs/slurm.md explains it.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 train.sbatch CONFIG [KEY=VALUE]...
#
#SBATCH --job-name=raytrain
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules or activate an environment here, unless the shell that runs sbatch has done so.

set -euo pipefail

# A time limit that leaves no time to train would otherwise requeue the job for ever.
max_requeues=${RAYTRAIN_MAX_REQUEUES:-100}

fail() {
  echo "$1" >&2
  exit 2
}

[[ ${SLURM_JOB_ID:-} && $# -gt 0 ]] || fail "Usage: sbatch [OPTION]... train.sbatch CONFIG [KEY=VALUE]..."
command -v raytrain >/dev/null || fail "raytrain is not on the job's PATH. Activate its environment before sbatch."
for argument; do
  [[ $argument != --fresh ]] || fail "--fresh would start from zero at each requeue. Use a new run.dir."
done

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# Each task is given the variables that torchrun would set. SLURM_GTIDS lists the tasks on its node.
# shellcheck disable=SC2016
worker='
IFS=, read -ra neighbours <<<"$SLURM_GTIDS"
export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${#neighbours[@]}
exec raytrain train "$@" cluster.launcher=torchrun
'

# For NCCL, a worker must see all of the job's GPUs on its node. --gpu-bind=none could show it other jobs' too.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND

# One worker's end must not kill those that still save. The wait lets Slurm notice a failed node, and requeue the job.
options=(--export=ALL --kill-on-bad-exit=0 --wait=600)
options+=(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})

trap : TERM # If this script ended first, Slurm would kill the workers as they save.
status=0
srun "${options[@]}" bash -c "$worker" worker "$@" || status=$?

if ((status == 143)); then
  if ((${SLURM_RESTART_COUNT:-0} >= max_requeues)); then
    echo "The job has reached RAYTRAIN_MAX_REQUEUES=$max_requeues. The same sbatch command resumes the run." >&2
  else
    # `Incomplete` passes over a job that has been cancelled, or that Slurm is already requeueing.
    scontrol requeue Incomplete "$SLURM_JOB_ID" || true
  fi
fi
exit "$status"
