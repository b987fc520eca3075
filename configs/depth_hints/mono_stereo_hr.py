"""Depth Hints on KITTI: mono + stereo, ResNet-18, 320x1024.

croco-jax train --config=depth_hints/mono_stereo_hr --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_zhou/train_files.txt
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/r18")
    config.task.update(image_size=(320, 1024), frames="mono_stereo")
    return config
