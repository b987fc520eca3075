"""A small MASt3R that learns from a posed RGB-D capture in minutes on two CPU cores.

croco-jax train --config=pointmap/tiny --config.data.path=7scenes/redkitchen
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 6000
    config.epochs = 100
    config.inherit_sizes = True
    config.eval_every = config.checkpoint_every = 2000
    config.dtype = "float32"
    config.data.batch_size = 8
    config.task = dict(
        name="pointmap",
        image_size=(48, 64),
        short_side=60,
        min_overlap=0.6,
        max_zoom=1.1,
        turn=3.0,
        shared_turn=4.0,
        mirror=0.5,
        matches=256,
        negatives=0.0,
        color=Photometric(recolor=True).model_dump(),
    )
    config.model = dict(
        patch_size=8,
        positions="rope",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=64, depth=2, heads=2, family=placeholder(str)),
        decoder=dict(kind="cross", width=64, depth=2, heads=2, normalize_reference=True),
        start_matching=True,
        drop_path=0.0,
        head=HeadSettings(kind="linear").model_dump(),
        descriptors=dict(size=12, mlp_ratio=1.0),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=2e-3,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=0.0,
        warmup_fraction=0.05,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=1.0,
    )
    return config
