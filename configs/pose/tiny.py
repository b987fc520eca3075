"""A small pose model that learns from a posed RGB-D capture in minutes on two CPU cores.

croco-jax train --config=pose/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("flow/tiny")
    config.steps = 4000
    config.task = load("pose/seven_scenes_b16").task
    config.task.update(
        image_size=(48, 64),
        short_side=60,
        field_of_view=58.0,
        translation_weight=0.5,
        loss="root",
        frame_gap=None,
        min_overlap=0.75,
        neighbours=None,
        turn=6.0,
        shared_turn=4.0,
        mirror=0.5,
        upside_down=0.5,
    )
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.head = HeadSettings(kind="pose", token_width=8, hidden=128, unit=0.05).model_dump()
    return config
