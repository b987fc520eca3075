"""A small stereo model that learns from rendered rooms in minutes on two CPU cores.

croco-jax train --config=stereo/tiny --config.data.path=rooms:100
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial


def get_config() -> ConfigDict:
    config = load("stereo/croco_stereo")
    config.steps = 3000
    config.epochs = 2000  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 1000
    config.data.batch_size = 16
    config.task.update(
        image_size=(48, 64),
        short_side=64,
        loss="l1",
        unit=2.0,
        test_overlap=0.7,
        reach=0.3,
        large_stretch_x=None,
    )
    config.task.augment = Spatial(zoom=(1, 1.3), upside_down=0.5).model_dump()
    config.task.color = Photometric(recolor=True).model_dump()
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=1, heads=2)
    config.model.decoder.update(width=64, depth=2, heads=2)
    config.model.start_matching = True  # Without it, learning to match takes far longer.
    config.model.head.kind = "linear"
    config.optimizer.update(learning_rate=1e-3, warmup_fraction=0.05, clip_norm=1.0)
    return config
