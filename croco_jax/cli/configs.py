"""List the installed configs, or the keys of one.

  croco-jax configs
  croco-jax configs --config=flow/tiny

--config.KEY=VALUE overrides any key of the config. docs/config.md gives the meanings.
"""

import argparse
from typing import Any

from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax configs` to `parser`."""
    parser.add_argument("--config", metavar="C", help="a config's name or file")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Prints and returns the names of the configs, or the values of one."""
    from croco_jax import config

    if flags.config is not None:
        values = config.with_defaults(config.resolve(flags.config, flags.overrides))
        for key, value in config.flatten(values).items():
            print(f"{key} = {value!r}")
        return {"config": values}
    if flags.overrides:
        raise InputError(f"{flags.overrides[0]}: needs a --config")
    names = config.names()
    for name in names:
        print(name.ljust(max(map(len, names)) + 1), config.summary(name))
    return {"configs": names}
