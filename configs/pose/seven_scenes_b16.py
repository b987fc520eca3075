"""Relative pose on 7-Scenes, one model for all scenes (arXiv:2210.10716).

croco-jax train --config=pose/seven_scenes_b16 --config.init_from=CroCo --config.data.path=7scenes
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 40_000
    config.epochs = 100  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 2000
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 64
    config.task = dict(
        name="pose",
        image_size=(224, 224),
        short_side=256,
        test_split=placeholder(str),
        field_of_view=49.0,  # The vertical field of view of a 7-Scenes image.
        translation_weight=100.0,
        loss="squared",
        frame_gap=10,
        min_overlap=0.5,
        neighbours=20,
        turn=5.0,  # Degrees of random rotation of each virtual camera.
        shared_turn=0.0,
        mirror=0.0,
        upside_down=0.0,
        protocol="localization",
        retrieval="facebook/dinov2-small",
        color=Photometric(
            chance=1.0, brightness=(0.6, 1.4), contrast=(0.6, 1.4), saturation=(0.6, 1.4)
        ).model_dump(),
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=dict(kind="cross", width=512, depth=8, heads=16, normalize_reference=True),
        start_matching=False,
        drop_path=0.0,
        head=HeadSettings(kind="pose", token_width=64, hidden=1024, unit=1.0).model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=1e-4,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=0.0,
        warmup_fraction=0.05,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
