"""A narrow ResNet that learns metric depth from one short drive in minutes on two CPU cores.

croco-jax train --config=depth_hints/tiny --config.data.path=DRIVE --config.data.hints=hints
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/own_rig")
    config.steps = 1000
    config.log_every, config.eval_every, config.checkpoint_every = 50, 500, 500
    config.init_from = ""
    config.data.batch_size = 4
    config.task.update(image_size=(64, 192), smoothness=1e-3)
    config.model.resnet.width = 16
    config.optimizer.update(learning_rate=2e-3, warmup_fraction=0.05, drop_every=None)
    return config
