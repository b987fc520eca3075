#!/usr/bin/env bash
# Trains on a Cloud TPU slice, and resumes after preemptions. See --help and docs/pods.md.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ -z ${VIRTUAL_ENV:-} && -x $checkout/.venv/bin/python ]]; then
    PYTHON=$checkout/.venv/bin/python
  fi
fi
# The code that checks the run is the code that is shipped.
PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -P -m croco_jax.cli.tpu "$@"
