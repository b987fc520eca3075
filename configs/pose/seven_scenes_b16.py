"""Relative pose on 7-Scenes, one model for all scenes (arXiv:2210.10716).

croco-jax train --config=pose/seven_scenes_b16 --config.init_from=CroCo --config.data.path=7scenes
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("flow/linear_b16")
    config.steps = 40_000
    config.eval_every = config.checkpoint_every = 2000
    config.data.batch_size = 64
    config.task = dict(
        name="pose",
        image_size=(224, 224),
        short_side=256,
        test_split=placeholder(str),
        field_of_view=49.0,  # The height of a 7-Scenes image.
        translation_weight=100.0,
        loss="squared",
        frame_gap=10,
        min_overlap=0.5,
        neighbours=20,
        turn=5.0,
        shared_turn=0.0,
        mirror=0.0,
        upside_down=0.0,
        protocol="localization",
        retrieval="facebook/dinov2-small",
        color=Photometric(
            chance=1.0, brightness=(0.6, 1.4), contrast=(0.6, 1.4), saturation=(0.6, 1.4)
        ).model_dump(),
    )
    config.model.head = HeadSettings(
        kind="pose", token_width=64, hidden=1024, unit=1.0
    ).model_dump()
    return config
