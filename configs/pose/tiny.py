"""A small pose model that learns from a posed RGB-D capture in minutes on two CPU cores.

croco-jax train --config=pose/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric


def get_config() -> ConfigDict:
    config = load("pose/seven_scenes_b16")
    config.steps = 4000
    config.epochs = 2000  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 1000
    config.dtype = "float32"
    config.data.batch_size = 16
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
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=1, heads=2)
    config.model.decoder.update(width=64, depth=2, heads=2)
    config.model.start_matching = True  # Without it, learning to match takes far longer.
    config.model.head.update(token_width=8, hidden=128, unit=0.05)
    config.optimizer.update(learning_rate=1e-3, clip_norm=1.0)
    return config
