"""RootSIFT, with COLMAP's incremental mapper in place of its global one.

croco-jax localize photos --out=poses --config=localize/sift_incremental
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    config.sfm.mapper = "incremental"
    return config
