"""The baseline without hints: the stereo model of Monodepth2 (arXiv:1806.01260).

croco-jax train --config=depth_hints/monodepth2 \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("depth_hints/r18")
    config.task.update(hint_loss="none", smoothness=1e-3, test_post_process=False)
    config.optimizer.drop_every = 15 / 20
    return config
