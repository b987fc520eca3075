#!/usr/bin/env bash
# The startup script of a slice that launch/tpu.sh creates. It deletes the slice once nothing trains
# on it, which needs no laptop. worker.sh moves the deadline, the date of a file, while it works.
# The launcher puts name, zone, project, token, idle_seconds and poll_seconds below this line.
# shellcheck disable=SC2154

files=${TMPDIR:-/tmp}/croco-jax-$token

resource() {
  local words=(compute tpus queued-resources "$@" "--zone=$zone" "--project=$project" --quiet)
  # Older images have these commands only as alpha.
  timeout 300 gcloud "${words[@]}" || timeout 300 gcloud alpha "${words[@]}"
}

# The second call names nothing that exists, which is its only fault if deleting is allowed.
can_delete() {
  [[ $(resource describe "$name" --format='value(state.state)') == ACTIVE &&
    $(resource delete "absent-$token" --force 2>&1) == *NOT_FOUND* ]]
}

guard() {
  until can_delete; do sleep "$poll_seconds"; done
  # worker.sh starts only under a guard that is alive and able.
  ln -sfT "/proc/$BASHPID" "$files.guard"
  local first_deadline=$(($(date +%s) + idle_seconds)) deadline
  while sleep "$poll_seconds"; do
    deadline=$(stat -c %Y "$files.deadline" 2>/dev/null || echo "$first_deadline")
    if (($(date +%s) > deadline)); then
      resource delete "$name" --force --async
    fi
  done
}

guard </dev/null &>"$(mktemp "$files.guard-log.XXXX")" &
