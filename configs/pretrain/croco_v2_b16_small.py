"""CroCo v2: ViT-B/16 with the small decoder and RoPE (arXiv:2211.10408).

The schedule is the one for the released data, which lacks most of the paper's IndoorVL pairs.

croco-jax train --config=pretrain/croco_v2_b16_small --config.data.path=pairs/habitat,pairs/crops
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.epochs = 125
    config.optimizer.warmup_fraction = 12 / 125
    config.model.positions = "rope"
    return config
