"""DUSt3R at 224 pixels: ViT-L/16, two base decoders and linear heads (arXiv:2312.14132).

croco-jax train --config=pointmap/dust3r_224 --config.init_from=CroCo_V2_ViTLarge_BaseDecoder \
    --config.data.path=scans
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 100 * (800_000 // 128)  # The paper's 100 epochs, of 800,000 pairs each.
    config.epochs = 100  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 800_000 // 128
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 128  # Pairs, each of which is decoded in both orders.
    jitter = (0.5, 1.5)
    config.task = dict(
        name="pointmap",
        image_size=(224, 224),
        other_sizes=(),
        short_side=placeholder(int),
        test_split=placeholder(str),
        metric=False,
        frame_gap=placeholder(int),
        min_overlap=0.3,
        swap=True,
        monocular=0.0,
        max_zoom=1.07,  # The official crop augmentation of 16 pixels.
        confidence_weight=0.2,
        color=Photometric(
            chance=1.0, brightness=jitter, contrast=jitter, saturation=jitter, hue=0.1, separate=1.0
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
        head=HeadSettings(kind="linear").model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=1e-4,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=1e-6,
        warmup_fraction=10 / 100,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
