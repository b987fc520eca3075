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
    config = load("depth/nyu_b16")
    config.epochs = 64
    config.eval_every = config.checkpoint_every = 5000
    config.data.batch_size = 16
    config.task = dict(
        name="segmentation",
        image_size=(512, 512),
        test_split=placeholder(str),
        classes=150,  # Unless the dataset lists its own.
        scale=(0.1, 2.0),
        augment=Spatial(mirror=0.5).model_dump(),
        color=Photometric(
            chance=0.5, brightness=(0.6, 1.4), contrast=(0.6, 1.4), saturation=(0.8, 1.2), hue=0.1
        ).model_dump(),
    )
    config.model.drop_path = 0.1
    config.model.head = HeadSettings(kind="convnext", width=384, depth=4, cells=4).model_dump()
    config.optimizer.update(warmup_fraction=1 / 64, weight_decay=0.05)
    return config
