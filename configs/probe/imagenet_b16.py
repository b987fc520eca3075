"""A linear probe of a frozen encoder on ImageNet (arXiv:2210.10716, by the recipe of MAE).

croco-jax train --config=probe/imagenet_b16 --config.init_from=CroCo --config.data.path=imagenet
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 90
    config.eval_every = config.checkpoint_every = 1000
    config.inherit_sizes = True  # The warm start decides the sizes of the ViT.
    config.freeze = "encoder"
    config.data.batch_size = 16_384
    config.task = dict(
        name="probe",
        image_size=(224, 224),
        short_side=256,
        test_split=placeholder(str),
        classes=1000,  # Replaced by the number of classes in the training data.
        least_area=0.08,  # The smallest area of the random resized crop.
        mirror=0.5,
        color=Photometric().model_dump(),  # No colour augmentation.
    )
    config.model = dict(
        patch_size=16,
        positions="cosine",
        rope_base=100.0,
        mlp_ratio=4.0,
        encoder=dict(width=768, depth=12, heads=12, family=placeholder(str)),
        decoder=None,
        drop_path=0.0,
        head=HeadSettings(kind="probe").model_dump(),
    )
    config.optimizer.update(
        kind="lars",
        learning_rate=0.1,
        reference_batch_size=256,
        initial_learning_rate=0.0,
        final_learning_rate=0.0,
        warmup_fraction=10 / 90,
        cosine_span=1.0,
        weight_decay=0.0,
        b1=0.9,
        b2=0.999,  # Not used by LARS, whose momentum is b1.
        layer_decay=1.0,
        clip_norm=placeholder(float),
    )
    return config
