"""Flow as in the first paper: a linear head with MSE, on AutoFlow (arXiv:2210.10716).

croco-jax train --config=flow/linear_b16 --config.init_from=CroCo --config.data.path=autoflow
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.spatial import Spatial
from croco_jax.tasks.heads import HeadSettings


def get_config() -> ConfigDict:
    config = load("flow/croco_flow")
    config.steps, config.epochs = None, 100
    config.dtype = "auto"
    config.data.batch_size = 20
    # It is tested on all of the training split of Sintel, which it has not seen.
    config.task.update(
        image_size=(224, 224), loss="mse", unit=16.0, test_split="all", test_overlap=0.7, reach=0.25
    )
    config.task.augment = Spatial().model_dump()
    config.model = load("pretrain/croco_b16").model
    config.model.update(
        drop_path=0.0, start_matching=False, head=HeadSettings(kind="linear").model_dump()
    )
    config.optimizer.update(learning_rate=1e-4, warmup_fraction=0.05)
    return config
