"""Small exports of every kind of model, with weights of which none is at a telling 0 or 1."""

import math

import jax
import numpy as np
import torch

from croco_jax import tasks
from croco_jax.weights import croco, tensor_files
from croco_jax.weights.checkpoints import SavedModel
from tests.helpers import make_config

SIZE = 24, 32
SMALL = {"task.image_size": SIZE, "model.patch_size": 8}
ENCODER = {"model.encoder.width": 16, "model.encoder.depth": 1, "model.encoder.heads": 2}
DECODER = {"model.decoder.width": 24, "model.decoder.depth": 2, "model.decoder.heads": 3}
DPT = {"model.head.widths": (3, 4, 5, 6), "model.head.features": 8, "model.head.last": 7}
COSINE, CAT = {"model.positions": "cosine"}, {"model.decoder.kind": "cat"}
DINOV2, MAE = ({"model.encoder.family": family} for family in ("dinov2", "mae"))
MODELS = {
    "croco_v1": ("pretrain/croco_b16", {"model.decoder.normalize_reference": False}),
    "croco_v2": ("pretrain/croco_v2_b16_small", {"model.rope_base": 30.5, "model.mlp_ratio": 2.5}),
    "catblock": ("pretrain/catblock_b16", COSINE | MAE),
    "catblock_rope": ("pretrain/catblock_b16", {"model.positions": "rope"}),
    "mae": ("pretrain/mae_b16", {}),
    "relative_improvement": ("pretrain/relative_improvement_b16", {}),
    "flow": ("flow/tiny", {}),
    "flow_dpt": ("flow/croco_flow", DPT | {"model.encoder.depth": 2}),
    "flow_catblock_dinov2": ("flow/tiny", CAT | DINOV2),
    "stereo": ("stereo/croco_stereo", DPT | COSINE | {"model.head.taps": (0, 2, 1, 2)}),
    "pose": ("pose/tiny", {"model.head.unit": 0.7}),
    "depth": ("depth/nyu_b16", DPT | COSINE | {"model.encoder.depth": 4}),
    "depth_dinov2": (
        "depth/tiny",
        DPT | DINOV2 | {"model.patch_size": 7, "task.image_size": (21, 35)},
    ),
    "segmentation": ("segmentation/tiny", MAE | {"model.head.depth": 2, "task.classes": 5}),
    "taskonomy": ("taskonomy/tiny", {}),
    "probe": ("probe/tiny", DINOV2 | {"task.classes": 5}),
    "depth_hints": ("depth_hints/croco_b16", DPT | {"task.hint_loss": "uncertain"}),
}


def write(path, name, changes=None):
    """Exports the model `name` to `path`, and returns its task and its saved form."""
    recipe, own = MODELS[name]
    stacks = ENCODER | (DECODER if make_config(recipe, {})["model"]["decoder"] else {})
    config = make_config(recipe, SMALL | stacks | own | (changes or {}))
    task, rng = tasks.build(config, tasks.Compute()), np.random.default_rng(0)

    def draw(keys, array):
        if keys[-1].key in ("scale", "var"):
            return rng.uniform(0.5, 1.5, array.shape).astype(np.float32)
        deviation = math.prod(array.shape[:-1]) ** -0.5 if keys[-1].key == "kernel" else 0.3
        return rng.normal(0, deviation, array.shape).astype(np.float32)

    shapes = jax.eval_shape(task.init, jax.random.key(0))
    saved = SavedModel(config, jax.tree.map_with_path(draw, shapes))
    tensor_files.write(path, croco.to_tensor_file(saved))
    return task, saved


def views(task, size=None, batch=3):
    """Returns random normalised images, channels first: one batch for each view of `task`."""
    count = 2 if getattr(task.module, "decoder", None) else 1
    shape = count, batch, 3, *(size or task.settings.image_size)
    return list(torch.randn(shape, generator=torch.Generator().manual_seed(0)))


def error(ours, theirs):
    """Returns the oracles' measure: the largest difference, relative to the largest value."""
    assert ours.shape == theirs.shape
    return float(np.abs(np.asarray(ours) - np.asarray(theirs)).max() / np.abs(theirs).max())
