"""Score a model on a dataset.

  croco-jax evaluate runs/tiny --data=pairs/unseen

For completion: the loss with the true reference, and with an unrelated one.
"""

import argparse
from typing import Any

from croco_jax.cli import model_flags
from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_arguments(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="DIR", help="a dataset, or several with commas")
    add("--split", metavar="S", help="which split of the dataset")
    add("--batch_size", type=int, default=32, metavar="N", help="changes only memory and speed")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="of activations")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax.data.pipeline import Mixture
    from croco_jax.inference.opening import open_model
    from croco_jax.training import devices, sharding
    from croco_jax.training.evaluation import Evaluator

    if flags.batch_size < 1:
        raise InputError(f"--batch_size={flags.batch_size}: must be positive")
    if not flags.data.strip(", "):
        raise InputError("--data: is empty")
    saved, _, task = open_model(
        flags.model, model_flags.settings(flags), devices.configure(flags.dtype)
    )
    if task is None:
        raise InputError(f"{flags.model}: is an encoder alone, which has no task to be scored on")
    data = Mixture.open(flags.data, lambda path: task.open(path, flags.split), "--data")
    mesh = sharding.make_mesh()
    evaluator = Evaluator(task, data.datasets, mesh, min(flags.batch_size, data.size))
    scores = evaluator(sharding.place(saved.variables, sharding.replicated(mesh)))
    return {**scores, "examples": data.size, "step": saved.step}
