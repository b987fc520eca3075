"""RootSIFT and COLMAP, with loop closure by DINOv2 image retrieval. It downloads 88 MB once.

croco-jax localize photos --out=poses --config=localize/sift_revisits
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    config.revisits.model = "facebook/dinov2-small"
    return config
