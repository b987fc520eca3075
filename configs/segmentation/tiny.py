"""A small model that learns to segment rendered rooms in minutes on two CPU cores.

croco-jax train --config=segmentation/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric


def get_config() -> ConfigDict:
    config = load("segmentation/ade_b16")
    config.steps = 3000
    config.epochs = 2000  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 1000
    config.dtype = "float32"
    config.task.update(image_size=(64, 64), scale=(1.0, 1.3))
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=4, heads=2)
    config.model.drop_path = 0.0
    config.model.head.update(width=32, depth=1, cells=2)
    config.optimizer.update(
        learning_rate=2e-3,
        initial_learning_rate=0.0,
        warmup_fraction=0.05,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=1.0,
    )
    return config
