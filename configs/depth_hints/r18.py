"""Depth Hints on KITTI: stereo, ResNet-18, 192x640 (arXiv:1909.09051).

croco-jax train --config=depth_hints/r18 --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/own_rig")
    # One camera and one baseline for all drives, as in the official code.
    config.task.update(
        image_size=(192, 640), unit=5.4, focal=0.58, shared_focal_y=1.92, start_depth=None
    )
    return config
