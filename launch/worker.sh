#!/usr/bin/env bash
# Runs on each worker of a slice. The watcher calls it over SSH with `start ATTEMPT ADDRESS...` or
# `stop`. It reports through the run's folder, which outlives the slice: worker N uploads N.log at
# every poll, and N.exit when its trainer has exited.
# shellcheck disable=SC2154  # job.sh sets these variables.
set -u

cd "$(dirname "$0")/.." || exit
# shellcheck source=/dev/null
source job.sh
files=${TMPDIR:-/tmp}/croco-jax-$token

fail() {
  echo "$1" >&2
  exit 1
}

signal_trainer() {
  local pid
  pid=$(cat trainer.pid 2>/dev/null) || return 0
  # After a reboot, the process id may be another program's.
  if grep -qsF "$PWD/" "/proc/$pid/cmdline"; then kill "-$1" "$pid"; fi
}

upload() {
  tail -c 300000 "$attempt/$1" >"$attempt/upload"
  timeout 120 gcloud storage cp "$attempt/upload" "$reports/$attempt/$index.$1" --quiet
}

start() {
  attempt=$1
  shift
  local addresses=("$@") own_address
  read -r _ _ own_address _ <<<"$SSH_CONNECTION"
  for index in "${!addresses[@]}" none; do
    [[ $index == none || ${addresses[index]} == "$own_address" ]] && break
  done
  [[ $index != none ]] || fail "This worker's address, $own_address, is not among the slice's: $*"
  until [[ -z $guarded || -e $files.guard ]]; do
    ((SECONDS < poll_seconds + 15)) ||
      fail "The slice could not delete itself: its service account needs roles/tpu.admin."
    sleep 1
  done
  mkdir -p "$attempt" && touch "$attempt/log"
  upload log || fail "The slice's service account cannot write to $reports."
  mkdir "$attempt/started" 2>/dev/null || return 0 # gcloud repeats a command whose connection broke.

  signal_trainer KILL
  # Without this, systemd deletes this user's semaphores when the SSH session ends.
  sudo -n loginctl enable-linger "$(id -un)" || true
  setsid -f bash "$PWD/launch/worker.sh" supervise "$attempt" "$index" "$#" "$1:8476" \
    </dev/null &>"$attempt/supervisor.log"
}

install() {
  local uv=(timeout 900 tools/bin/uv)
  [[ -x tools/bin/uv ]] || timeout 300 python3 -m pip install --quiet --target=tools uv==0.14.0 || return
  "${uv[@]}" venv --quiet --clear --no-project --python=3.11 venv &&
    "${uv[@]}" pip install --quiet --python=venv --requirements=launch/requirements.txt &&
    "${uv[@]}" pip install --quiet --python=venv --no-deps . &&
    touch installed
}

train() {
  echo "$BASHPID" >trainer.pid
  # uv exits with 2 when the network fails, which the watcher would take for bad input.
  [[ -f installed ]] || { echo "Installing" && install; } || exit $(($? == 2 ? 1 : $?))
  export PYTHONPATH=$PWD/plugins
  exec "$PWD/venv/bin/croco-jax" train "${arguments[@]}"
}

# Runs the trainer and uploads its log. The arguments are ATTEMPT INDEX HOSTS COORDINATOR.
supervise() {
  attempt=$1 index=$2
  if (($3 > 1)); then
    export JAX_PROCESS_ID=$index JAX_NUM_PROCESSES=$3
    export JAX_COORDINATOR_ADDRESS=$4 JAX_COORDINATOR_BIND_ADDRESS=$4
  fi
  # Without JAX_PLATFORMS, JAX falls back on the CPU when the TPU fails to start.
  export JAX_PLATFORMS=${JAX_PLATFORMS:-tpu,cpu} LIBTPU_INIT_ARGS=$libtpu_flags
  export JAX_COMPILATION_CACHE_DIR=$reports/xla CROCO_JAX_COMMIT=$commit
  # A machine that shuts down sends every process SIGTERM, then SIGHUP. The trainer saves, and this
  # script reports that.
  trap '' HUP
  trap : TERM
  {
    trap : TERM
    (train) &>>"$attempt/log"
    code=$? # It is written twice, so that a damaged report cannot pass for a success.
    echo "$code $(date +%s.%N) $code" >"$attempt/exit"
  } &
  until [[ -s $attempt/exit ]]; do
    touch -d "+$idle_seconds seconds" "$files.deadline"
    upload log
    for ((waited = 0; waited < poll_seconds; waited++)); do [[ -s $attempt/exit ]] || sleep 1; done
  done
  # The trainer may have exited because the bucket is out of reach. The deadline bounds this wait.
  local give_up=$((SECONDS + idle_seconds))
  until upload log && upload exit; do
    ((SECONDS < give_up)) || return
    sleep "$poll_seconds"
  done
  touch -d "+$((idle_seconds / 4)) seconds" "$files.deadline"
}

case ${1:-} in
  start | supervise) "$@" ;;
  stop) signal_trainer TERM ;;
  *) fail "launch/tpu.sh calls this script on each worker." ;;
esac
