"""Method II-B: Method II, with loop closure from a file of pairs that you have chosen.

croco-jax localize test.csv --out=test --config=localize/method_2b --config.pairs.extra=pairs.csv
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("localize/method_2")
    config.pairs.extra = ""  # Must be given.
    return config
