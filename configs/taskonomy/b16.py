"""One Taskonomy target: ViT-B/16 with DPT and L1 (arXiv:2210.10716, after MultiMAE).

croco-jax train --config=taskonomy/b16 --config.init_from=CroCo --config.task.target=normal \
    --config.data.path=taskonomy --config.data.validation_path=taskonomy
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric


def get_config() -> ConfigDict:
    config = load("depth/nyu_b16")
    config.epochs = 100
    config.eval_every = 100  # Each epoch, since the best by validation loss is the one to test.
    config.data.batch_size = 8
    config.task = dict(
        name="taskonomy",
        target="normal",
        image_size=(384, 384),
        short_side=384,
        test_split=placeholder(str),
        color=Photometric().model_dump(),
    )
    config.model.drop_path = 0.1
    config.optimizer.update(learning_rate=3e-4, warmup_fraction=5 / 100, weight_decay=0.05)
    return config
