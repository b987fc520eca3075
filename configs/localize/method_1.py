"""Method I of the winning solution of the AISG-SLA challenge: RoMa and an essential matrix.

croco-jax localize submission_format.csv --out=test --config=localize/method_1
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/method_2")
    config.max_seconds = placeholder(float)
    config.matcher.detector = None
    config.effort.crops = "never"
    config.verification.threshold = 1.0
    config.sfm.mapper = None
    return config
