"""Train a model, or resume its training.

  croco-jax train --config=demo
  croco-jax train --config=pretrain/tiny --workdir=runs/tiny --config.data.path=pairs/kitchen

--config.KEY=VALUE overrides any key of the config.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="C", help="a config's name or file")
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default runs/C)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax import config, files
    from croco_jax.data.pairs.rendered import render_rooms
    from croco_jax.training.loop import Trainer
    from croco_jax.training.settings import TrainSettings

    loaded = config.load(flags.config)
    for word in flags.overrides:
        key, equals, text = word.removeprefix("--config.").partition("=")
        if not equals:
            raise InputError(f"{word}: has no value; write {word}=VALUE")
        config.override(loaded, key, text)
    default = Path(
        "runs", flags.config if flags.config in config.names() else Path(flags.config).stem
    )
    workdir = files.local_path(default if flags.workdir is None else flags.workdir)
    values = loaded.to_dict()
    rooms = values.pop("rooms", None)
    if rooms is not None and not TrainSettings.checked(values, "").data.path:
        rendered = render_rooms(rooms, workdir / "pairs")
        values["data"]["path"] = str(rendered.training)
        values["data"]["validation_path"] = values["data"]["validation_path"] or str(
            rendered.unseen
        )
    result = Trainer(values, workdir).run()
    _log.info(f"Open {result['picture']} to see what the model predicts")
    return result
