"""CroCo-Stereo: ViT-L/16, the base decoder, DPT and a Laplacian loss (arXiv:2211.10408).

croco-jax train --config=stereo/croco_stereo --config.init_from=CroCo_V2_ViTLarge_BaseDecoder \
    --config.data.path=CREStereo:200,SceneFlow:71,Middlebury:38,ETH3D:0.8
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 32
    config.eval_every = config.checkpoint_every = 10_000
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.dtype = "float32"
    config.data.batch_size = 6
    config.task = dict(
        name="stereo",
        image_size=(352, 704),
        short_side=placeholder(int),
        test_split=placeholder(str),
        loss="laplacian",
        scale="log_bounded",
        unit=1.0,
        # Tiled inference: how tiles are weighted by their uncertainty, and how they are placed.
        sharpness=15.0,
        saturation=3.0,
        overlap=0.7,
        test_overlap=0.9,
        reach=0.5,
        large_stretch_x=(2**-0.2, 2**0.4),
        augment=Spatial(
            zoom_chance=0.5,
            stretch_x=(1, 2),
            upside_down=0.5,
            # Perturbs the right view, as an imperfect rectification would.
            jolt_chance=0.5,
            jolt_pixels=(0, 2),
            jolt_degrees=0.1,
        ).model_dump(),
        color=Photometric(
            chance=0.5,
            brightness=(0.5, 2),
            contrast=(0.8, 1.2),
            saturation=(0.8, 1.2),
            gamma=(0.7, 1.5),
            hue=0.1,
            separate=0.5,
        ).model_dump(),
    )
    config.model = dict(
        patch_size=16,
        positions="rope",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=1024, depth=24, heads=16, family=placeholder(str)),
        decoder=dict(kind="cross", width=768, depth=12, heads=12, normalize_reference=True),
        start_matching=False,
        drop_path=0.0,
        head=HeadSettings(kind="dpt").model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=3e-5,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=0.0,
        warmup_fraction=1 / 32,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
