"""The metrics of relative pose."""

import numpy as np

from croco_jax.geometry import rigid


def median_errors(predicted: rigid.Pose, truth: rigid.Pose) -> dict[str, float]:
    """Returns the median errors of the second camera's pose, and those of predicting no motion.

    Args:
        predicted: `second_from_first` of each pair, in metres.
        truth: Its ground truth.
    """
    errors = {
        "": rigid.distance_and_angle(predicted, truth),
        "_of_no_motion": rigid.distance_and_angle(np.eye(4), truth),
    }
    return {
        f"median_{name}{suffix}": float(np.median(values))
        for suffix, both in errors.items()
        for name, values in zip(("translation_m", "rotation_deg"), both, strict=True)
    }
