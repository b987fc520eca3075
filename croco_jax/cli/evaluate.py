"""Score a model on a dataset.

  croco-jax evaluate runs/tiny --data=pairs/unseen
  croco-jax evaluate runs/flow --data=MPI-Sintel --split=validation

It follows the task's published protocol, and says which split it scored and whether the model has
trained on that. --config.task.KEY=VALUE overrides a setting of the task.
"""

import argparse
import functools
from typing import Any

from croco_jax.cli import flags
from croco_jax.cli.flags import model_settings
from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax evaluate` to `parser`."""
    flags.add_model_arguments(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="DIR", help="a dataset, or several with commas")
    add("--split", metavar="S", help="such as test, all or 800-995 (the held-out one)")
    add("--batch_size", type=int, default=32, metavar="N", help="changes only memory and speed")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        default="float32",
        help="the activations' type (float32); bfloat16 is quicker on GPUs and TPUs",
    )


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Scores the model, and returns its metrics."""
    from croco_jax.data.pipeline import Mixture
    from croco_jax.inference.model import open_model
    from croco_jax.training import devices, evaluation, memory, sharding
    from croco_jax.training.evaluation import Evaluator, predictor

    if flags.batch_size < 1:
        raise InputError(f"--batch_size={flags.batch_size}: must be positive")
    if not flags.data.strip(", "):
        raise InputError("--data: is empty")
    compute = devices.configure(flags.dtype)
    saved, _, task = open_model(
        flags.model, model_settings(flags), compute, flags.overrides, scoring=True
    )
    if task is None:
        raise InputError(f"{flags.model}: is an encoder alone, which has no task to be scored on")
    data = Mixture.open(flags.data, lambda path: task.open(path, flags.split, "test"), "--data")
    mesh, batch_size = sharding.make_mesh(), flags.batch_size
    with memory.explained("Lower --batch_size, or use --dtype=bfloat16"):
        variables = sharding.place(saved.variables, sharding.replicated(mesh))
        score = functools.partial(Evaluator(task, mesh, min(batch_size, data.size)), variables)
        predict = predictor(task, variables, mesh, batch_size)
        result = task.evaluate(data.datasets, score, predict)
    return result | evaluation.describe_split(saved, data.datasets) | {"step": saved.step}
