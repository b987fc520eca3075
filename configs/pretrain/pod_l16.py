"""CroCo v2 ViT-L/16 for a TPU pod: a batch of 4,096, FSDP and rematerialisation.

The learning rate scales with the batch size, as in `pretrain/pod_b16`.

The 64 hosts of this slice need a raised quota of external addresses; see docs/pods.md.

launch/tpu.sh run --name=l16 --zone=us-west4-a --accelerator=v5litepod-256 --spot -- \\
    --config=pretrain/pod_l16 --workdir=gs://BUCKET/runs/l16 --config.data.path=gs://BUCKET/pairs
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_v2_l16_base")
    config.data.batch_size = 4096
    config.data.block_size = 32  # A new bucket serves about 5,000 requests a second.
    config.fsdp = 16
    config.remat = True
    config.checkpoint_every = 1000
    config.keep.every = 25_000
    return config
