"""Depth on NYUv2: ViT-B/16 with DPT and the berHu loss (arXiv:2210.10716, after MultiMAE).

croco-jax train --config=depth/nyu_b16 --config.init_from=CroCo --config.data.path=nyuv2
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 2000
    config.eval_every = config.checkpoint_every = 1000
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 128
    config.task = dict(
        name="depth",
        image_size=(256, 256),
        short_side=256,
        test_split=placeholder(str),
        mean=2.07,  # The head predicts (depth - mean) / unit, in metres.
        unit=0.78,
        augment=Spatial(mirror=0.5).model_dump(),
        color=Photometric(
            chance=0.5,
            brightness=(0.8745, 1.1255),
            contrast=(0.6, 1.4),
            saturation=(0.5, 1.5),
            hue=0.2,
            grey=0.3,
        ).model_dump(),
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=None,
        drop_path=0.0,
        head=HeadSettings(kind="dpt").model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=1e-4,
        reference_batch_size=None,
        initial_learning_rate=1e-6,
        final_learning_rate=0.0,
        warmup_fraction=100 / 2000,
        cosine_span=1.0,
        weight_decay=1e-4,
        b1=0.9,
        b2=0.999,
        layer_decay=0.75,  # Layer-wise learning-rate decay.
        clip_norm=placeholder(float),
    )
    return config
