"""A linear probe of a frozen encoder on ImageNet (arXiv:2210.10716, by the recipe of MAE).

croco-jax train --config=probe/imagenet_b16 --config.init_from=CroCo --config.data.path=imagenet
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("depth/nyu_b16")
    config.epochs = 90
    config.freeze = "encoder"
    config.data.batch_size = 16_384
    config.task = dict(
        name="probe",
        image_size=(224, 224),
        short_side=256,
        test_split=placeholder(str),
        classes=1000,  # Training counts those of its data.
        least_area=0.08,
        mirror=0.5,
        color=Photometric().model_dump(),
    )
    config.model.head = HeadSettings(kind="probe").model_dump()
    config.optimizer.update(
        kind="lars",
        learning_rate=0.1,
        reference_batch_size=256,
        initial_learning_rate=0.0,
        warmup_fraction=10 / 90,
        weight_decay=0.0,
        layer_decay=1.0,
    )
    return config
