"""A linear probe of DINOv2 on a few images, in a minute on two CPU cores.

It downloads facebook/dinov2-small once, unless init_from names another model.

croco-jax train --config=probe/tiny --config.data.path=photos
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("probe/imagenet_b16")
    config.steps = 100
    config.log_every, config.eval_every, config.checkpoint_every = 10, 100, 100
    config.init_from = "facebook/dinov2-small"
    config.data.batch_size = 16
    config.task.update(image_size=(112, 112), short_side=128, least_area=0.4)
    config.model.patch_size = 14
    config.model.encoder.update(width=384, depth=12, heads=6)
    config.optimizer.update(kind="adamw", learning_rate=3e-3, reference_batch_size=None)
    return config
