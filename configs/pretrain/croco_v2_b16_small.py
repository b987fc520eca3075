"""CroCo v2: ViT-B/16 with the small decoder and RoPE (arXiv:2211.10408).

croco-jax train --config=pretrain/croco_v2_b16_small --config.data.path=pairs/habitat,pairs/crops
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_v2_b16_base")
    config.model.decoder.update(width=512, depth=8, heads=16)
    return config
