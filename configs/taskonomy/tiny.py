"""A small model that learns the normals of rendered rooms in minutes on two CPU cores.

croco-jax train --config=taskonomy/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("segmentation/tiny")
    config.steps = 4000
    config.task = load("taskonomy/b16").task
    config.task.update(image_size=(64, 64), short_side=64)
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.head = HeadSettings(kind="linear").model_dump()
    return config
