"""Depth Hints on KITTI with a CroCo encoder and DPT. The optimiser is ours.

croco-jax train --config=depth_hints/croco_b16 --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/r18")
    config.init_from, config.inherit_sizes = "CroCo_V2_ViTBase_BaseDecoder", True
    config.task.start_depth = 2.0
    config.model = load("depth/nyu_b16").model
    config.optimizer.update(
        warmup_fraction=0.05, drop_every=None, layer_decay=0.75, weight_decay=0.05
    )
    return config
