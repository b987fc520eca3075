"""Renders close pairs of generated rooms and trains the tiny model on them. No data needed.

croco-jax train --config=demo --workdir=runs/demo
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/tiny")
    config.steps = 1000
    # The picture then shows the model's own colours: nothing is borrowed from the truth.
    config.task.target = "pixels"
    # Used unless data.path is given.
    config.rooms = dict(
        count=40, unseen=8, max_pairs=20, size=64, min_overlap=0.8, spread=0.05, seed=0
    )
    return config
