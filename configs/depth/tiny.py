"""A small depth model that learns from an RGB-D capture in minutes on two CPU cores.

croco-jax train --config=depth/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth/nyu_b16")
    config.steps = 1500
    config.dtype = "float32"
    config.data.batch_size = 16
    config.task.update(image_size=(48, 64), short_side=48)
    config.task.augment.zoom = (1.0, 1.2)
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=2, heads=2)
    config.model.head.update(widths=(8, 16, 32, 32), features=16, last=8)
    config.optimizer.update(
        learning_rate=1e-3,
        initial_learning_rate=0.0,
        weight_decay=0.05,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=1.0,
    )
    return config
