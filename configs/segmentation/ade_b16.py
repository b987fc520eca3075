"""Segmentation of ADE20k: ViT-B/16 with a ConvNeXt head (arXiv:2210.10716, after MultiMAE).

croco-jax train --config=segmentation/ade_b16 --config.init_from=CroCo \
    --config.data.path=ADEChallengeData2016
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 64
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 16
    config.task = dict(
        name="segmentation",
        image_size=(512, 512),
        test_split=placeholder(str),
        classes=150,  # Unless the dataset lists its own.
        scale=(0.1, 2.0),  # Large-scale jittering.
        augment=Spatial(mirror=0.5).model_dump(),
        color=Photometric(
            chance=0.5, brightness=(0.6, 1.4), contrast=(0.6, 1.4), saturation=(0.8, 1.2), hue=0.1
        ).model_dump(),
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=None,
        drop_path=0.1,
        head=HeadSettings(kind="convnext", width=384, depth=4, cells=4).model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=1e-4,
        reference_batch_size=None,
        initial_learning_rate=1e-6,
        final_learning_rate=0.0,
        warmup_fraction=1 / 64,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.999,
        layer_decay=0.75,  # Layer-wise learning-rate decay.
        clip_norm=placeholder(float),
    )
    return config
