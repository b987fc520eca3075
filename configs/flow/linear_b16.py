"""Flow as in the first paper: a linear head with MSE, on AutoFlow (arXiv:2210.10716).

croco-jax train --config=flow/linear_b16 --config.init_from=CroCo --config.data.path=autoflow
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 100
    config.eval_every = config.checkpoint_every = 3750
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 20
    jitter = (0.6, 1.4)
    config.task = dict(
        name="flow",
        image_size=(224, 224),
        short_side=placeholder(int),
        test_split="all",  # It is tested on all of Sintel's training split, which it has not seen.
        frame_gap=placeholder(int),
        min_overlap=0.5,
        loss="mse",
        unit=16.0,
        # The next three are used only with loss="laplacian".
        scale="bounded",
        sharpness=10.0,
        saturation=5.0,
        overlap=0.7,
        test_overlap=0.7,
        reach=0.25,
        augment=Spatial().model_dump(),  # Random crops only.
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
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=dict(kind="cross", width=512, depth=8, heads=16, normalize_reference=True),
        start_matching=False,
        drop_path=0.0,
        head=HeadSettings(kind="linear").model_dump(),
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
