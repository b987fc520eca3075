"""Method II of the winning solution of the AISG-SLA challenge: RoMa, DeDoDe and COLMAP.

croco-jax localize submission_format.csv --out=test --config=localize/method_2
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/roma_sfm")
    # The car has its camera on its side, facing backwards; the crop that hides it is ours.
    config.update(step=10.0, travel="backwards", max_seconds=60.0)
    config.picture.update(quarter_turns=1, crop=(0, 0, 1, 0.85), longest_side=2048)
    config.effort.crops = "always"
    config.verification.update(threshold=4.0, min_inliers=5, min_share=0.0, standstill=False)
    config.revisits.update(model=None, min_gap=20, most=None, min_inliers=15)
    config.sfm.update(
        mapper="incremental", window=None, enough=None, refine_distortion=False, join=False
    )
    return config
