"""The monocular baseline: MAE's objective with CroCo's encoder, data and schedule.

croco-jax train --config=pretrain/mae_b16 --config.data.path=pairs/habitat
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.model.decoder.kind = "single"
    config.task.mask_ratio = 0.75  # MAE's masking ratio.
    config.task.swap_views = True  # Otherwise it would never see the second image of a pair.
    return config
