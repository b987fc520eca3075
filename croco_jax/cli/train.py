"""Train a model, or resume its training.

  croco-jax train --config=demo
  croco-jax train --config=pretrain/tiny --workdir=runs/tiny --config.data.path=pairs/kitchen

--config.KEY=VALUE overrides any key of the config.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax train` to `parser`."""
    parser.add_argument("--config", required=True, metavar="C", help="a config's name or file")
    parser.add_argument("--workdir", metavar="DIR", help="local or on gs:// (default runs/C)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Trains, and returns the last line of the metrics."""
    from croco_jax import config
    from croco_jax.prepare.pairs.build import render_rooms
    from croco_jax.training import devices, distributed, loop
    from croco_jax.training.settings import TrainSettings
    from croco_jax.utils import files
    from croco_jax.weights import model_files

    values = config.resolve(flags.config, flags.overrides)
    explicit = config.explicit_keys(flags.config, flags.overrides)
    rooms = values.pop("rooms", None)
    settings = TrainSettings.of(values, explicit)
    name = flags.config if flags.config in config.names() else Path(flags.config).stem
    workdir = files.any_path(Path("runs", name) if flags.workdir is None else flags.workdir)
    # The section `rooms` describes pairs to render. The trainer gets only their paths.
    if rooms is not None and not settings.data.path:
        model_files.require_extras(settings.init_from)
        devices.configure_training(settings)
        rendered = render_rooms(rooms, workdir / "pairs", write=distributed.is_main_process())
        distributed.wait_for_all("rooms")
        values["data"]["path"] = str(rendered.training)
        values["data"]["validation_path"] = settings.data.named_validation or str(rendered.unseen)
        settings = TrainSettings.of(values, explicit)
    result = loop.train(settings, workdir)
    _log.info(f"Open {result['picture']} to see what the model predicts")
    return result
