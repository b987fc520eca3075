"""CroCo-Flow: ViT-L/16, the base decoder, DPT and a Laplacian loss (arXiv:2211.10408).

croco-jax train --config=flow/croco_flow --config.init_from=CroCo_V2_ViTLarge_BaseDecoder \
    --config.data.path=MPI-Sintel:75,FlyingThings3D:322,FlyingChairs:89,TartanAir:306
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 240 * 30_000 // 8  # The paper's 240 epochs, of 30,000 pairs each.
    config.epochs = 2000  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 30_000 // 8
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.dtype = "float32"
    config.data.batch_size = 8
    zoom, stretch, jitter = (2**-0.2, 2**0.5), (2**-0.2, 2**0.2), (0.6, 1.4)
    config.task = dict(
        name="flow",
        image_size=(320, 384),
        short_side=placeholder(int),
        test_split=placeholder(str),
        frame_gap=placeholder(int),
        min_overlap=0.5,
        loss="laplacian",
        scale="bounded",
        unit=1.0,
        # Tiled inference: how tiles are weighted by their uncertainty, and how they are placed.
        sharpness=10.0,
        saturation=5.0,
        overlap=0.7,
        test_overlap=0.9,
        reach=0.5,
        augment=Spatial(
            zoom=zoom,
            zoom_chance=0.8,
            stretch_x=stretch,
            stretch_y=stretch,
            stretch_chance=0.8,
            mirror=0.5,
            upside_down=0.1,
        ).model_dump(),
        color=Photometric(
            chance=1.0,
            brightness=jitter,
            contrast=jitter,
            saturation=jitter,
            hue=0.16,
            separate=0.2,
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
        learning_rate=2e-5,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=0.0,
        warmup_fraction=1 / 240,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
