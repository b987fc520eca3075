"""CroCo ViT-B/16 on raw video, with a curriculum that widens the gap between paired frames.

The constants of the curriculum are ours.

croco-jax pairs videos --method=consecutive --out=pairs/raw
croco-jax train --config=pretrain/video_b16 --config.data.path=pairs/raw
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.steps = 300_000
    config.task.update(swap_views=True, stride_every=5000, stride_growth=2, stride_most=90)
    return config
