"""MASt3R: DUSt3R with metric points, and descriptors for matching (arXiv:2406.09756).

croco-jax train --config=pointmap/mast3r --config.data.path=scans \
    --config.init_from=DUSt3R_ViTLarge_BaseDecoder_512_dpt
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.steps = 50 * (698_820 // 64)  # The paper's 50 epochs, of 698,820 pairs each.
    config.epochs = 50  # Used only with steps=None.
    config.eval_every = config.checkpoint_every = 698_820 // 64
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 64  # Pairs, each of which is decoded in both orders.
    jitter = (0.5, 1.5)
    config.task = dict(
        name="pointmap",
        image_size=(384, 512),
        other_sizes=((336, 512), (288, 512), (256, 512), (160, 512)),
        short_side=placeholder(int),
        test_split=placeholder(str),
        metric=True,
        frame_gap=placeholder(int),
        min_overlap=0.3,
        swap=True,
        monocular=0.005,
        max_zoom=1.25,  # The official crops of 640x480 images go down to 512x384 pixels.
        confidence_weight=0.2,
        matching_weight=0.075,
        matching_confidence_weight=10.0,
        temperature=0.05,
        matches=8192,
        negatives=0.5,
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
        head=HeadSettings(kind="dpt", last=128).model_dump(),
        descriptors=dict(size=24, mlp_ratio=4.0),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=1e-4,
        reference_batch_size=None,
        initial_learning_rate=0.0,
        final_learning_rate=1e-6,
        warmup_fraction=8 / 50,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.95,
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
