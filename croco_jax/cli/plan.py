"""Estimate a run's memory, input and time, without the hardware or a dataset.

  croco-jax plan --config=pretrain/pod_b16 --accelerator=v5litepod-256
  croco-jax plan --config=pretrain/pod_l16 --accelerator=h100-16

For a GPU, with the cuda extra, it compiles the program that `train` would run there. If the step
does not fit, it finds flags with which it does.
--config.KEY=VALUE overrides any key of the config.
"""

import argparse
import logging
from typing import Any

from croco_jax.errors import InputError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax plan` to `parser`."""
    add = parser.add_argument
    add("--config", required=True, metavar="C", help="a config's name or file")
    add(
        "--accelerator",
        required=True,
        help="v4-N, v5litepod-N, v5p-N, v6e-N, a100-N, h100-N, h200-N or b200-N",
    )
    add("--examples", type=int, metavar="N", help="in an epoch (1,821,391, as the paper's pairs)")
    add("--utilization", type=float, metavar="X", help="assumed fraction of peak FLOP/s (0.3)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Compiles the step for the accelerator, and returns the estimates."""
    from croco_jax.training import plan, warm_start
    from croco_jax.training.accelerators import Accelerator
    from croco_jax.training.plan import Simulator
    from croco_jax.training.settings import TrainSettings

    given = {k: v for k in ("examples", "utilization") if (v := getattr(flags, k)) is not None}
    if given.get("examples", 1) < 1:
        raise InputError(f"--examples={flags.examples}: must be positive")
    if not 0 < given.get("utilization", 1) <= 1:
        raise InputError(f"--utilization={flags.utilization}: must be above 0 and at most 1")
    accelerator = Accelerator.named(flags.accelerator)
    settings = warm_start.with_inherited_sizes(TrainSettings.resolve(flags.config, flags.overrides))
    settings.check_batch(accelerator.chips)
    result = plan.make_plan(settings, Simulator(accelerator), **given)
    _log.info(plan.describe(result))
    return result
