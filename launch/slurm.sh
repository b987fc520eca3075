#!/usr/bin/env bash
# Trains on the GPUs of several Slurm nodes, in the environment that is active. See docs/pods.md.
#
#   launch/slurm.sh --nodes=4 --gpus-per-node=8 --time=24:00:00 -- --config=C --workdir=DIR ...
#
# Flags before -- go to sbatch, and those after it to `croco-jax train`, as does --plugin=FILE.
#
#SBATCH --job-name=croco-jax
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

if [[ ${1:-} != --in-job ]]; then
  options=() plugins=()
  while (($#)) && [[ $1 != -- ]]; do
    if [[ $1 == --plugin=* ]]; then plugins+=("$1"); else options+=("$1"); fi
    shift
  done
  if (($# < 2)); then
    echo "usage: $0 [SBATCH_FLAGS...] -- TRAIN_FLAGS..." >&2
    exit 2
  fi
  shift
  command -v croco-jax >/dev/null || {
    echo "$0: croco-jax is not on the PATH; activate its environment first" >&2
    exit 2
  }
  exec sbatch ${options[@]+"${options[@]}"} "$0" --in-job "$@" ${plugins[@]+"${plugins[@]}"}
fi
shift

if ((SLURM_JOB_NUM_NODES > 1)); then
  mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  export JAX_COORDINATOR_ADDRESS=${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))
  export JAX_NUM_PROCESSES=$SLURM_JOB_NUM_NODES
fi
# With this, croco-jax fails on a node without GPUs instead of training on the CPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}

# --signal reaches only the trainers. This script gets SIGTERM too when Slurm itself ends the job:
# on scancel, which is final, and on preemption, after which Slurm does the requeueing.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM
output=$(mktemp)
trap 'rm -f "$output"' EXIT
code=0
# shellcheck disable=SC2016  # Each node expands its own SLURM_PROCID.
srun --ntasks="$SLURM_JOB_NUM_NODES" --cpu-bind=none \
  bash -c 'JAX_PROCESS_ID=$SLURM_PROCID exec croco-jax train "$@"' bash "$@" 2>&1 |
  (trap '' TERM && exec tee "$output") || code=$?
# A trainer that is stopped while it starts exits with 143 too, and would be requeued for ever.
if [[ $code == 143 && -z $ended_by_slurm ]] && grep -q "stopped by SIGTERM, and saved" "$output"; then
  echo "The run has saved and stopped, so job $SLURM_JOB_ID goes back in the queue." >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
