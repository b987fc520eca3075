"""COLMAP, with an optical flow model of your own as the matcher.

croco-jax localize photos --out=poses --config=localize/flow_sfm --config.matcher.model=runs/flow
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    del config.matcher
    config.matcher = dict(name="flow", model="", keypoints=4000, min_certainty=0.1, tolerance=0.005)
    config.effort.turn_above = None
    config.verification.update(threshold=3.0, min_inliers=50, min_share=0.3)
    config.pairs.update(neighbours=1, reach=8, retrieved=0)
    return config
