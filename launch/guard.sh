#!/usr/bin/env bash
# The startup script of a slice that launch/tpu.sh creates. It deletes the slice once nothing trains
# on it, even if the launching machine is off. The deadline is the modification time of a file,
# which worker.sh keeps moving into the future while it trains.
# The launcher puts name, zone, project, token, idle_seconds and poll_seconds below this line.
# shellcheck disable=SC2154

files=${TMPDIR:-/tmp}/croco-jax-$token

resource() {
  local words=(compute tpus queued-resources "$@" "--zone=$zone" "--project=$project" --quiet)
  # Older images have these commands only as alpha.
  timeout 300 gcloud "${words[@]}" || timeout 300 gcloud alpha "${words[@]}"
}

# Tests the permission by deleting a slice that does not exist: if allowed, the error is NOT_FOUND.
can_delete() {
  [[ $(resource describe "$name" --format='value(state.state)') == ACTIVE &&
    $(resource delete "absent-$token" --force 2>&1) == *NOT_FOUND* ]]
}

guard() {
  until can_delete; do sleep "$poll_seconds"; done
  # worker.sh waits for this link, which shows that the guard is running and may delete the slice.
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
