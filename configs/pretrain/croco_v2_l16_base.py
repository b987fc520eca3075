"""CroCo v2: ViT-L/16 with the base decoder (arXiv:2211.10408).

The official run turns float16 off for this size. This one keeps bfloat16, which has the range of
float32.

croco-jax train --config=pretrain/croco_v2_l16_base --config.data.path=pairs/habitat,pairs/crops
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_v2_b16_base")
    config.model.encoder.update(width=1024, depth=24, heads=16)
    config.data.batch_size = 512
    return config
