"""Time the training step of a config. It needs no dataset.

  croco-jax benchmark --config=pretrain/croco_b16 --config.data.batch_size=8
  croco-jax benchmark --config=pretrain/tiny --with_input --config.data.path=pairs/kitchen

--config.KEY=VALUE overrides any key of the config.
"""

import argparse
import logging
from typing import Any

from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

_MAX_STEPS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax benchmark` to `parser`."""
    add = parser.add_argument
    add("--config", required=True, metavar="C", help="a config's name or file")
    add("--steps", type=int, default=10, metavar="N", help="to time, after warming up (10)")
    add("--with_input", action="store_true", help="read data.path, as training does")
    add("--trace", metavar="DIR", help="write a profile of three more steps, for Perfetto or XProf")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Times the step, and returns the figures."""
    from croco_jax.training import benchmark, warm_start
    from croco_jax.training.settings import TrainSettings
    from croco_jax.utils import files

    if not 0 < flags.steps <= _MAX_STEPS:
        raise InputError(f"--steps={flags.steps}: must be positive, and at most {_MAX_STEPS:,}")
    settings = warm_start.with_inherited_sizes(TrainSettings.resolve(flags.config, flags.overrides))
    trace = None if flags.trace is None else str(files.local_path(flags.trace))
    result = benchmark.benchmark(settings, flags.steps, flags.with_input, trace)
    _log.info(benchmark.describe(result))
    return result | ({"trace": trace} if trace else {})
