"""Depth Hints on KITTI: stereo, ResNet-18, 192x640 (arXiv:1909.09051).

croco-jax train --config=depth_hints/r18 --config.data.hints=hints \
    --config.data.path=kitti_raw@splits/eigen_full/train_files.txt
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from croco_jax.config import load
from croco_jax.data.photometric import Photometric


def get_config() -> ConfigDict:
    config = load("_base")
    config.epochs = 20
    config.eval_every = config.checkpoint_every = 2000
    config.init_from = "timm/resnet18.tv_in1k"  # A warm start from ImageNet.
    config.data.update(batch_size=12, hints="")
    jitter = (0.8, 1.2)
    config.task = dict(
        name="depth_hints",
        image_size=(192, 640),
        frames="stereo",
        hint_loss="selective",
        distance="log_l1",
        hints="fused",
        left_right_check=placeholder(float),
        automask=True,
        smoothness=0.0,
        mirror=0.5,
        color=Photometric(
            chance=0.5, brightness=jitter, contrast=jitter, saturation=jitter, hue=0.1
        ).model_dump(),
        start_depth=None,
        # One camera and one baseline for all drives, as in the official code.
        unit=5.4,
        focal=0.58,
        shared_focal_y=1.92,
        post_process=False,
        test_post_process=True,
        max_depth=80.0,
        median_scaling=False,
        improved_truth="",
    )
    config.model = dict(resnet=dict(depth=18, width=64))
    config.optimizer.update(
        learning_rate=1e-4,
        reference_batch_size=None,
        final_learning_rate=0.0,
        warmup_fraction=0.0,
        cosine_span=1.0,
        drop_every=5 / 20,  # Step decay, in place of the cosine: to a tenth every five epochs.
        weight_decay=0.0,
        b1=0.9,
        b2=0.999,
    )
    return config
