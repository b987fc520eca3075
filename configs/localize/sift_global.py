"""The default, with COLMAP's global mapper in place of its incremental one.

croco-jax localize photos --out=poses --config=localize/sift_global
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    config.sfm.mapper = "global"
    return config
