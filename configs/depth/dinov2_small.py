"""Depth from your own RGB-D frames in minutes on two CPU cores: a DPT head on frozen DINOv2-S.

croco-jax train --config=depth/dinov2_small --config.data.path=kitchen.csv
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth/nyu_b16")
    config.steps = 1000
    config.init_from = "facebook/dinov2-small"
    config.freeze = "encoder"
    config.data.batch_size = 4
    config.task.update(image_size=(126, 168), short_side=126)  # 9 by 12 patches.
    config.task.augment.zoom = (1.0, 1.2)
    config.model.patch_size = 14
    config.model.encoder.update(width=384, depth=12, heads=6)
    config.model.head.update(widths=(16, 32, 64, 64), features=32, last=8)
    config.optimizer.update(
        learning_rate=3e-3,
        initial_learning_rate=0.0,
        weight_decay=0.05,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=1.0,
    )
    return config
