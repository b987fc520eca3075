"""CroCo: ViT-B/16 with the small decoder, on Habitat pairs (arXiv:2210.10716).

croco-jax train --config=pretrain/croco_b16 --workdir=runs/b16 --config.data.path=pairs/habitat
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 400
    config.data.batch_size = 256  # The global batch, whatever the number of devices.
    config.task = dict(
        name="completion",
        image_size=(224, 224),
        mask_ratio=0.9,  # The masking ratio of the first view.
        target="standardized",
        crop_ratio=224 / 256,
        color_jitter=0.4,
        swap_views=False,
        flip=False,
        recolor=False,
        stride_every=placeholder(int),
        stride_growth=placeholder(int),
        stride_most=placeholder(int),
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=dict(kind="cross", width=512, depth=8, heads=16, normalize_reference=True),
    )
    config.optimizer.update(
        learning_rate=1.5e-4,
        reference_batch_size=256,  # The linear scaling rule.
        final_learning_rate=0.0,
        warmup_fraction=40 / 400,
        cosine_span=800 / 400,  # The official run stops half-way down its cosine schedule.
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
    )
    return config
