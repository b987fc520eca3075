"""CroCo with the CatBlock decoder: self-attention over both views (arXiv:2210.10716).

croco-jax train --config=pretrain/catblock_b16 --config.data.path=pairs/habitat
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.model.decoder.kind = "cat"
    return config
