"""A small MASt3R that learns from a posed RGB-D capture in minutes on two CPU cores.

croco-jax train --config=pointmap/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric


def get_config() -> ConfigDict:
    config = load("pointmap/mast3r")
    config.steps = 10_000
    config.eval_every = config.checkpoint_every = 2500
    config.dtype = "float32"
    config.data.batch_size = 4
    config.task.update(
        image_size=(36, 48),
        other_sizes=(),
        short_side=48,
        metric=False,
        min_overlap=0.6,
        loop_closures=False,  # With them, the point error on a tracked capture was 12% higher.
        max_zoom=1.0,
        turn=5.0,
        shared_turn=8.0,
        mirror=0.5,
        temperature=0.1,
        matches=192,
        negatives=0.0,
    )
    config.task.color = Photometric().model_dump()
    config.model.patch_size = 4
    config.model.encoder.update(width=64, depth=1, heads=2)
    config.model.decoder.update(width=64, depth=2, heads=2)
    config.model.start_matching = True  # Without it, the descriptors are slow to learn anything.
    config.model.head.kind = "linear"
    config.model.descriptors.update(size=12, mlp_ratio=1.0)
    config.optimizer.update(learning_rate=2e-3, warmup_fraction=0.05, clip_norm=1.0)
    return config
