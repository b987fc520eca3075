"""RoMa, DeDoDe and COLMAP, with loop closure, for any camera.

It downloads the weights once, and is slow without a GPU.

croco-jax localize photos --out=poses --config=localize/roma_sfm
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/sift_sfm")
    del config.matcher
    config.matcher = dict(
        name="roma",
        weights="roma_outdoor",
        dinov2="facebook/dinov2-large",
        detector="dedode_detector_L",
        keypoints=10_000,
        coarse_size=(560, 560),
        fine_size=(864, 864),
        detector_size=(784, 784),
        min_certainty=0.1,
        tolerance=0.005,
        dtype="auto",
    )
    config.effort.update(crops="needed", turn_above=None)
    config.verification.update(threshold=3.0, min_inliers=50, min_share=0.3)
    config.pairs.update(neighbours=1, reach=1)
    config.revisits.model = "facebook/dinov2-large"
    return config
