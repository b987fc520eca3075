"""CroCo ViT-B/16 with the relative-improvement objective, which also learns co-visibility.

croco-jax train --config=pretrain/relative_improvement_b16 --config.data.path=pairs/habitat
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.task.name = "relative_improvement"
    return config
