"""A small model that learns the normals of rendered rooms in minutes on two CPU cores.

croco-jax train --config=taskonomy/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("taskonomy/b16")
    config.steps = 4000
    config.epochs = 2000  # Used only with steps=None.
    config.eval_every = 1000
    config.dtype = "float32"
    config.data.batch_size = 16
    config.task.update(image_size=(64, 64), short_side=64)
    config.task.color.recolor = True
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=4, heads=2)
    config.model.drop_path = 0.0
    config.model.head.kind = "linear"
    config.optimizer.update(
        learning_rate=2e-3, initial_learning_rate=0.0, b2=0.95, layer_decay=1.0, clip_norm=1.0
    )
    return config
