"""The settings that every training recipe starts from: logging, checkpoints, devices and loading.

A recipe adds its length, batch size, task, model and optimiser.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.steps = placeholder(int)  # If set, it replaces the recipe's `epochs`.
    config.log_every = 100
    config.eval_every = 5000
    config.checkpoint_every = 5000
    config.keep = dict(last=3, every=100_000)
    config.init_from = ""  # Pre-trained weights, for a warm start.
    config.freeze = ""
    config.dtype = "auto"
    config.deterministic = False
    config.fsdp = 1
    config.remat = False  # Rematerialisation (gradient checkpointing).
    config.hang_timeout = placeholder(int)
    config.profile_steps = ""
    config.data = dict(
        path="",
        validation_path="auto",  # The validation split of `path`, if it has one.
        validation_examples=4096,
        workers=placeholder(int),
        block_size=1,
    )
    config.optimizer = dict(accumulate=1)  # Gradient accumulation: micro-batches in one update.
    return config
