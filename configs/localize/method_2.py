"""Method II of the winning solution of the AISG-SLA challenge: RoMa, DeDoDe and COLMAP.

croco-jax localize submission_format.csv --out=test --config=localize/method_2
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.step = 10.0  # The median distance between frames, in metres.
    config.max_seconds = 60.0
    config.check_camera = True
    # The car has its camera on its side, facing backwards. The crop that hides the car is ours.
    config.travel = "backwards"
    config.picture = dict(quarter_turns=1, crop=(0, 0, 1, 0.85), longest_side=2048)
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
    # Every pair is matched on crops too: the whole image, its left half and its right half.
    config.effort = dict(crops="always", turn_above=None, enough=500)
    # Geometric verification.
    config.verification = dict(threshold=4.0, min_inliers=5, min_share=0.0, standstill=False)
    # Sequential matching, of consecutive frames only.
    config.pairs = dict(neighbours=1, reach=1, extra=placeholder(str), retrieved=0)
    # Loop closure by image retrieval. It is off without a model, which Method II-A adds.
    config.revisits = dict(
        model=placeholder(str),
        min_gap=20,
        max_distance=0.35,
        most=None,
        min_certainty=0.05,
        min_inliers=15,
    )
    config.sfm = dict(
        mapper="incremental", window=None, enough=None, refine_distortion=False, join=False
    )
    # A dense cloud from a pointmap model, such as DUSt3R. It is off without one.
    config.dense = dict(model=placeholder(str), max_points=2_000_000)
    return config
