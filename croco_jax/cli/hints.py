"""Compute depth hints for both views of stereo footage.

  croco-jax hints kitti_raw --out=hints/kitti
  croco-jax hints my_rig --out=hints/mine --nearest=0.5

Run it again to resume. Then train with --config.data.hints=DIR.
"""

import argparse
from typing import Any

from croco_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `croco-jax hints`."""
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="KITTI raw, EuRoC, a CSV manifest, or a folder with left/, right/ and a calibration; "
        "DIR@LIST takes only the frames of a split list",
    )
    add("--out", required=True, metavar="DIR", help="the folder for the hints, outside SOURCE")
    add(
        "--nearest",
        type=float,
        metavar="METRES",
        help="smallest depth in the scene, which sets the disparity range (default: 3.7 baselines)",
    )
    add(
        "--baseline",
        type=float,
        metavar="METRES",
        help="the distance between the cameras, for a calibration in another unit; it is stored "
        "with the hints, for `train` and `pack`",
    )
    add(
        "--width",
        type=int,
        metavar="PIXELS",
        help="wider images are shrunk to this width for matching (default: 1024)",
    )
    flags.add_shard_arguments(parser)


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Computes the hints that are missing or stale."""
    from croco_jax.data.hints import HintSettings
    from croco_jax.prepare import hints
    from croco_jax.utils import files
    from croco_jax.utils.output_folder import JobShard

    values = {name: getattr(flags, name) for name in HintSettings.model_fields}
    given = {name: value for name, value in values.items() if value is not None}
    settings = HintSettings.checked(given, "--")
    shard = JobShard.checked(flags.shard_index, flags.shard_count)
    return hints.build(flags.source, files.local_path(flags.out), settings, shard, flags.baseline)
