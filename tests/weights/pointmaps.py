"""Official files and small exports of pointmap models."""

import argparse
import json
import math

import jax
import numpy as np
import torch

from croco_jax import tasks
from croco_jax.weights import dust3r, tensor_files
from croco_jax.weights.checkpoints import SavedModel
from tests import oracles
from tests.helpers import make_config

LINEAR, HUB = oracles.FOLDER / "dust3r_tiny_linear.pth", oracles.FOLDER / "dust3r_tiny_linear_hub"
SMALL = {"task.image_size": (24, 40), "model.patch_size": 8, "model.start_matching": False}
SMALL |= {"model.encoder.width": 16, "model.encoder.depth": 1, "model.encoder.heads": 2}
SMALL |= {"model.decoder.width": 24, "model.decoder.depth": 2, "model.decoder.heads": 3}
NARROW = {"model.head.widths": (3, 4, 5, 6), "model.head.features": 8, "model.head.last": 7}


def constructor(manifest):
    return json.loads((oracles.FOLDER / f"{manifest}.json").read_text())["model"]


def write_official(path, manifest):
    """Writes the model of an oracle's `manifest` as the official training script does."""
    state = {name: torch.from_numpy(x) for name, x in oracles.state_dict(manifest).items()}
    torch.save({"args": argparse.Namespace(model=constructor(manifest)), "model": state}, path)
    return path


def write_export(path, recipe, changes):
    """Exports a small model with random weights, and returns its task and its saved form."""
    config = make_config(f"pointmap/{recipe}", SMALL | changes)
    task, rng = tasks.build(config, tasks.Compute()), np.random.default_rng(0)

    def draw(keys, array):
        if keys[-1].key == "scale":
            return rng.uniform(0.5, 1.5, array.shape).astype(np.float32)
        deviation = 0.7 * math.prod(array.shape[:-1]) ** -0.5 if keys[-1].key == "kernel" else 0.1
        return rng.normal(0, deviation, array.shape).astype(np.float32)

    shapes = jax.eval_shape(task.init, jax.random.key(0))
    saved = SavedModel(config, jax.tree.map_with_path(draw, shapes))
    tensor_files.write(path, dust3r.to_tensor_file(saved))
    return task, saved
