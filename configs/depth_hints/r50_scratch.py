"""Depth Hints on KITTI: stereo, ResNet-50 without ImageNet, 192x640.

croco-jax train --config=depth_hints/r50_scratch --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/r18")
    config.init_from = ""
    config.model.resnet.depth = 50
    return config
