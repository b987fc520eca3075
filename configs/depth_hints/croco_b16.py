"""Depth Hints on KITTI with a CroCo encoder and DPT. The optimiser is ours.

croco-jax train --config=depth_hints/croco_b16 --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("depth_hints/r18")
    config.init_from = "CroCo_V2_ViTBase_BaseDecoder"
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.task.start_depth = 2.0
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
        warmup_fraction=0.05, drop_every=None, layer_decay=0.75, weight_decay=0.05
    )
    return config
