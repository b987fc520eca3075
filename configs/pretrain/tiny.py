"""A small CroCo that learns to use its second view in minutes on two CPU cores.

It needs pairs with a high overlap: mine them with --min_overlap=0.75.

croco-jax train --config=pretrain/tiny --config.data.path=pairs/kitchen
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 2500
    config.epochs = 400  # Used only with steps=None.
    config.log_every = 50
    config.eval_every = config.checkpoint_every = 500
    config.data.batch_size = 16
    config.task = dict(
        name="completion",
        image_size=(64, 64),
        mask_ratio=0.9,  # The masking ratio of the first view.
        target="standardized",
        # With the official augmentation, a model this small memorises a single room. Changes
        # that both views share make the room useless to remember, and leave the reference useful.
        crop_ratio=1.0,
        color_jitter=0.0,
        swap_views=True,
        flip=True,
        recolor=True,
        stride_every=placeholder(int),
        stride_growth=placeholder(int),
        stride_most=placeholder(int),
    )
    config.model = dict(
        patch_size=8,
        positions="rope",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=64, depth=2, heads=2, family=placeholder(str)),
        decoder=dict(kind="cross", width=64, depth=3, heads=2, normalize_reference=True),
    )
    config.optimizer.update(
        learning_rate=2e-3,
        reference_batch_size=None,
        final_learning_rate=0.0,
        warmup_fraction=0.05,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
    )
    return config
