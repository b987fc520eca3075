"""A small depth model that learns from an RGB-D capture in minutes on two CPU cores.

croco-jax train --config=depth/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.spatial import Spatial


def get_config() -> ConfigDict:
    config = load("flow/tiny")
    config.steps = 1500
    config.task = load("depth/nyu_b16").task
    config.task.update(image_size=(48, 64), short_side=48)
    config.task.augment = Spatial(zoom=(1, 1.2), mirror=0.5).model_dump()
    config.model.decoder = None
    config.model.encoder.depth = 2
    del config.model.start_matching
    config.model.head.update(kind="dpt", widths=(8, 16, 32, 32), features=16, last=8)
    return config
