"""Method II-A: Method II, with loop closure by DINOv2 image retrieval.

croco-jax localize submission_format.csv --out=test --config=localize/method_2a
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/method_2")
    config.revisits.model = "facebook/dinov2-large"
    return config
