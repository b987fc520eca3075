"""Run a model on your own images.

  croco-jax predict runs/tiny left.jpg right.jpg --out=results

Results have the image's size, and come with a visualisation. --config.task.KEY=VALUE overrides a
setting of the task.
"""

import argparse
import logging
from typing import Any

from croco_jax.cli import flags
from croco_jax.cli.flags import model_settings
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

_ON_THE_CPU = "With JAX_PLATFORMS=cpu, the model uses the host's memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax predict` to `parser`."""
    flags.add_model_arguments(parser)
    add = parser.add_argument
    add("first", metavar="IMAGE")
    add("second", metavar="IMAGE", nargs="?", help="the second view, for a two-view model")
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="a folder for the results and their visualisation",
    )
    add(
        "--intrinsics",
        type=flags.intrinsics,
        metavar="fx,fy,cx,cy",
        help="for pose, depth and Depth Hints (EXIF's, or the training camera's)",
    )
    add("--seed", type=int, metavar="N", help="for completion: the seed of the mask (0)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Writes the model's results for the images, and returns the files."""
    from croco_jax.inference import model, results
    from croco_jax.inference.model import open_model
    from croco_jax.training import devices, memory
    from croco_jax.utils import files

    if (flags.seed or 0) < 0:
        raise InputError(f"--seed={flags.seed}: must not be negative")
    out = files.local_path(flags.out)
    paths = [files.local_path(path) for path in (flags.first, flags.second) if path is not None]
    views, _ = model.read_views(*paths)
    compute = devices.configure("float32")
    opened = open_model(flags.model, model_settings(flags), compute, flags.overrides)
    with memory.explained(_ON_THE_CPU):
        loaded = model.Model(opened, compute)
    given = {
        name: value
        for name in ("intrinsics", "seed")
        if (value := getattr(flags, name)) is not None
    }
    options = {name: value for name, value in given.items() if name in loaded.options}
    if "intrinsics" in loaded.options:
        options["intrinsics"] = loaded.intrinsics_of(paths[0], flags.intrinsics)
    with memory.explained(f"Shrink the images. {_ON_THE_CPU}"):
        outputs = loaded.predict(*views, **options)
    assert loaded.task is not None
    for name in given.keys() - set(loaded.options):
        _log.info(f"--{name} is not used by {loaded.config['task']['name']}")
    picture = loaded.task.picture({"first": views[0], "second": views[-1]}, outputs)
    return results.write(
        out, {k: v[0] for k, v in outputs.items()} | {"picture": picture}, paths, views[0][0]
    )
