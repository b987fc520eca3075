"""Write a model for PyTorch.

  croco-jax export runs/b16 --out=croco.pth
  croco-jax export runs/b16 --out=encoder.safetensors --format=timm
  croco-jax export runs/dust3r --out=my_dust3r

A .pth file needs the extra `torch`. A pointmap model's folder has Hugging Face's layout.
"""

import argparse
from typing import Any

from croco_jax.cli import flags
from croco_jax.cli.flags import model_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `croco-jax export` to `parser`."""
    flags.add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="FILE",
        help="ending in .pth or .safetensors; for pointmaps and Depth Hints, also a folder",
    )
    add("--format", choices=("croco", "timm"), default="croco", help="timm: the encoder alone")
    add("--overwrite", action="store_true", help="replace a file that is not an earlier export")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Writes the export, and returns its path."""
    from croco_jax.inference.export import export
    from croco_jax.utils import files

    out = files.local_path(flags.out)
    export(flags.model, out, flags.format, model_settings(flags), flags.overwrite)
    return {"file": str(out)}
