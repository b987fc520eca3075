"""A small flow model that learns from a posed RGB-D capture in minutes on two CPU cores.

croco-jax train --config=flow/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial


def get_config() -> ConfigDict:
    config = load("flow/croco_flow")
    config.steps = 3000
    config.eval_every = config.checkpoint_every = 1000
    config.data.batch_size = 16
    config.task.update(
        image_size=(48, 64), short_side=48, loss="l1", unit=2.0, test_overlap=0.7, reach=0.2
    )
    config.task.min_overlap = 0.75
    config.task.augment = Spatial(
        zoom=(1, 1.4),
        mirror=0.5,
        upside_down=0.5,
        jolt_chance=0.5,
        jolt_pixels=(3, 3),
        jolt_degrees=3,
    ).model_dump()
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=1, heads=2)
    config.model.decoder.update(width=64, depth=2, heads=2)
    config.model.start_matching = True  # Without it, learning to match takes far longer.
    config.model.head.kind = "linear"
    config.optimizer.update(learning_rate=1e-3, warmup_fraction=0.05, clip_norm=1.0)
    return config
