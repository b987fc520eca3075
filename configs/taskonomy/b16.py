"""One Taskonomy target: ViT-B/16 with DPT and L1 (arXiv:2210.10716, after MultiMAE).

croco-jax train --config=taskonomy/b16 --config.init_from=CroCo --config.task.target=normal \
    --config.data.path=taskonomy --config.data.validation_path=taskonomy
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 100
    config.eval_every = 100  # Each epoch, since the model with the least validation loss is tested.
    config.checkpoint_every = 1000
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.data.batch_size = 8
    config.task = dict(
        name="taskonomy",
        target="normal",
        image_size=(384, 384),
        short_side=384,
        test_split=placeholder(str),
        color=Photometric().model_dump(),  # No colour augmentation.
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=None,
        drop_path=0.1,
        head=HeadSettings(kind="dpt").model_dump(),
    )
    config.optimizer.update(
        kind="adamw",
        learning_rate=3e-4,
        reference_batch_size=None,
        initial_learning_rate=1e-6,
        final_learning_rate=0.0,
        warmup_fraction=5 / 100,
        cosine_span=1.0,
        weight_decay=0.05,
        b1=0.9,
        b2=0.999,
        layer_decay=0.75,  # Layer-wise learning-rate decay.
        clip_norm=placeholder(float),
    )
    return config
