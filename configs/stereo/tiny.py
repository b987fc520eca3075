"""A small stereo model that learns from rendered rooms in minutes on two CPU cores.

croco-jax train --config=stereo/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.spatial import Spatial


def get_config() -> ConfigDict:
    config = load("flow/tiny")
    del config.task.frame_gap, config.task.min_overlap
    config.task.update(
        name="stereo",
        large_stretch_x=None,
        image_size=(48, 64),
        short_side=64,
        scale="log_bounded",
        sharpness=15.0,
        saturation=3.0,
        reach=0.3,
    )
    config.task.augment = Spatial(zoom=(1, 1.3), upside_down=0.5).model_dump()
    return config
