"""RootSIFT and COLMAP: the default, which needs no weights and no accelerator.

croco-jax localize photos --out=poses
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.step = placeholder(float)  # The median distance between frames, in metres.
    config.travel = placeholder(str)
    config.max_seconds = placeholder(float)
    config.check_camera = True
    config.picture = dict(quarter_turns=placeholder(int), crop=(0, 0, 1, 1), longest_side=1600)
    config.matcher = dict(name="sift", keypoints=8000, ratio=0.85)
    # Re-matching of pairs with few inliers.
    config.effort = dict(crops="never", turn_above=12.0, enough=500)
    # Geometric verification.
    config.verification = dict(threshold=1.5, min_inliers=25, min_share=0.15, standstill=True)
    # Sequential matching, and VLAD retrieval for loop closures and for photos in no order.
    config.pairs = dict(neighbours=2, reach=32, extra=placeholder(str), retrieved=5)
    # More loop closures, which a model's encoder retrieves. They are off without a model.
    config.revisits = dict(
        model=placeholder(str),
        min_gap=5,
        max_distance=0.35,
        most=2,
        min_certainty=0.05,
        min_inliers=50,
    )
    # Structure from motion, in submaps of `window` frames. The global mapper is the default
    # because the incremental one can lose the scale in front of a flat wall.
    config.sfm = dict(mapper="global", window=60, enough=300, refine_distortion=True, join=True)
    # A dense cloud from a pointmap model, such as DUSt3R. It is off without one.
    config.dense = dict(model=placeholder(str), max_points=2_000_000)
    return config
