"""A small model that learns to segment rendered rooms in minutes on two CPU cores.

croco-jax train --config=segmentation/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("depth/tiny")
    config.steps = 3000
    config.task = load("segmentation/ade_b16").task
    config.task.update(image_size=(64, 64), scale=(1.0, 1.3))
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.encoder.depth = 4
    config.optimizer.learning_rate = 2e-3
    config.model.head = HeadSettings(kind="convnext", width=32, depth=1, cells=2).model_dump()
    return config
