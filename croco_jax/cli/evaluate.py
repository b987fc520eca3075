"""Score a model on a dataset.

  croco-jax evaluate runs/tiny --data=pairs/unseen

For completion: the loss with the true reference, and with an unrelated one.
"""

import argparse
from typing import Any

from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder (its latest step), or one step's folder")
    add("--data", required=True, metavar="DIR", help="a dataset, or several with commas")
    add("--split", metavar="S", help="which split of the dataset")
    add("--batch_size", type=int, default=32, metavar="N", help="changes only memory and speed")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    import jax

    from croco_jax import tasks
    from croco_jax.data.pipeline import Mixture
    from croco_jax.training import devices
    from croco_jax.training.evaluation import Evaluator
    from croco_jax.weights import checkpoints

    if flags.batch_size < 1:
        raise InputError(f"--batch_size={flags.batch_size}: must be positive")
    if not flags.data.strip(", "):
        raise InputError("--data: is empty")
    saved = checkpoints.read_model(flags.model)
    task = tasks.build(saved.config, devices.configure(saved.config["dtype"]))
    data = Mixture.open(flags.data, lambda path: task.open(path, flags.split), "--data")
    mesh = devices.make_mesh()
    evaluator = Evaluator(task, data.datasets, mesh, min(flags.batch_size, data.size))
    scores = evaluator(jax.device_put(saved.variables, devices.replicated(mesh)))
    return {**scores, "examples": data.size, "step": saved.step}
