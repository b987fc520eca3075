"""MASt3R's descriptors and COLMAP, with a dense cloud from its pointmaps.

It downloads the weights once, and is slow without a GPU. `matcher.model` takes any pointmap model
with descriptors.

croco-jax localize photos --out=poses --config=localize/mast3r_sfm
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    del config.matcher
    config.matcher = dict(
        name="mast3r",
        model="MASt3R_ViTLarge_BaseDecoder_512_catmlpdpt_metric",
        keypoints=8000,
        min_confidence=1.0,
        radius=4.0,
        tolerance=0.003,
        dtype="auto",
    )
    config.effort.turn_above = None
    config.verification.update(threshold=2.0, min_inliers=30, min_share=0.3)
    config.dense.model = "matcher"
    return config
