"""Compute depth hints for both views of stereo footage.

  croco-jax hints kitti_raw --out=hints/kitti
  croco-jax hints my_rig --out=hints/mine --nearest=0.5

Run it again to continue. Then train with --config.data.hints=DIR.
"""

import argparse
from typing import Any

from croco_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="KITTI raw, or left/ and right/ with a calibration; DIR@LIST for a split list",
    )
    add("--out", required=True, metavar="DIR", help="a folder outside SOURCE")
    add("--nearest", type=float, metavar="METRES", help="of anything seen (3.7 baselines)")
    add("--width", type=int, metavar="PIXELS", help="wider images are shrunk for matching (1024)")
    flags.add_shard_arguments(parser)


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax.data.hints import HintSettings
    from croco_jax.prepare import hints
    from croco_jax.utils import files
    from croco_jax.utils.output_folder import JobShard

    given = {
        n: value for n in HintSettings.model_fields if (value := getattr(flags, n)) is not None
    }
    settings, share = (
        HintSettings.checked(given, "--"),
        JobShard.checked(flags.shard_index, flags.shard_count),
    )
    return hints.build(flags.source, files.local_path(flags.out), settings, share)
