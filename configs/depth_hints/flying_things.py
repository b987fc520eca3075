"""Depth Hints on FlyingThings3D. The paper gives no settings for it; these are ours.

croco-jax train --config=depth_hints/flying_things --config.data.hints=hints \
    --config.data.path=FlyingThings3D/frames_cleanpass
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/own_rig")
    config.task.update(image_size=(288, 512), max_depth=100.0)
    return config
