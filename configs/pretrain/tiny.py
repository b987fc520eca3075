"""A small CroCo that learns to use its second view in minutes on two CPU cores.

It needs close pairs: mine them with --min_overlap=0.75.

croco-jax train --config=pretrain/tiny --config.data.path=pairs/kitchen
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.steps = 2500
    config.log_every = 50
    config.eval_every = 500
    config.checkpoint_every = 500
    config.data.batch_size = 16
    config.task.image_size = (64, 64)
    # With the official augmentation, a model this small learns a single room by heart. Changes
    # that both views share make the room useless to remember, and leave the reference useful.
    config.task.update(crop_ratio=1.0, color_jitter=0.0, swap_views=True, flip=True, recolor=True)
    config.model.update(patch_size=8, positions="rope")
    config.model.encoder.update(width=64, depth=2, heads=2)
    config.model.decoder.update(width=64, depth=3, heads=2)
    config.optimizer.update(
        learning_rate=2e-3, reference_batch_size=None, warmup_fraction=0.05, cosine_span=1.0
    )
    return config
