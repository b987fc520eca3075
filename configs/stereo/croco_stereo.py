"""CroCo-Stereo: ViT-L/16, the base decoder, DPT and a Laplacian loss (arXiv:2211.10408).

croco-jax train --config=stereo/croco_stereo --config.init_from=CroCo_V2_ViTLarge_BaseDecoder \
    --config.data.path=CREStereo:200,SceneFlow:71,Middlebury:38,ETH3D:0.8
"""

from ml_collections import ConfigDict

from croco_jax.config import load
from croco_jax.data.photometric import Photometric
from croco_jax.data.spatial import Spatial


def get_config() -> ConfigDict:
    config = load("flow/croco_flow")
    config.steps, config.epochs = None, 32
    config.eval_every = config.checkpoint_every = 10_000
    config.data.batch_size = 6
    del config.task.frame_gap, config.task.min_overlap
    config.task.update(
        name="stereo",
        image_size=(352, 704),
        scale="log_bounded",
        sharpness=15.0,
        saturation=3.0,
        large_stretch_x=(2**-0.2, 2**0.4),
    )
    config.task.augment = Spatial(
        zoom_chance=0.5,
        stretch_x=(1, 2),
        upside_down=0.5,
        jolt_chance=0.5,
        jolt_pixels=(0, 2),
        jolt_degrees=0.1,
    ).model_dump()
    config.task.color = Photometric(
        chance=0.5,
        brightness=(0.5, 2),
        contrast=(0.8, 1.2),
        saturation=(0.8, 1.2),
        gamma=(0.7, 1.5),
        hue=0.1,
        separate=0.5,
    ).model_dump()
    config.optimizer.update(learning_rate=3e-5, warmup_fraction=1 / 32)
    return config
