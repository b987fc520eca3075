"""Pre-trains the tiny CroCo on generated rooms, which it renders first. It needs no data.

croco-jax train --config=demo --workdir=runs/demo
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/tiny")
    config.steps = 1000
    # Standardised patches could be shown only with the ground truth's means and variances.
    config.task.target = "pixels"
    # The rooms to render, unless data.path is given.
    config.rooms = dict(
        count=40, unseen=8, max_pairs=20, size=64, min_overlap=0.8, spread=0.05, seed=0
    )
    return config
