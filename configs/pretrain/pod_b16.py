"""CroCo ViT-B/16 for a TPU pod: the paper's recipe, with sixteen times its batch size.

The learning rate scales with the batch size, to 2.4e-3. MAE (arXiv:2111.06377) uses that rate at
this batch size, with the same base rate, betas, weight decay and warm-up. No published CroCo run
has a batch this large.

The 64 hosts of this slice need a raised quota of external addresses; see docs/pods.md.

launch/tpu.sh run --name=b16 --zone=us-west4-a --accelerator=v5litepod-256 --spot -- \\
    --config=pretrain/pod_b16 --workdir=gs://BUCKET/runs/b16 --config.data.path=gs://BUCKET/pairs
"""

from ml_collections import ConfigDict

from croco_jax.config import load


def get_config() -> ConfigDict:
    config = load("pretrain/croco_b16")
    config.data.batch_size = 4096
    config.data.block_size = 32  # A new bucket serves about 5,000 requests a second.
    config.checkpoint_every = 2500
    config.keep.every = 25_000
    return config
