"""Estimate the camera's motion between consecutive frames, by structure from motion.

  croco-jax localize photos --out=poses/walk
  croco-jax localize drive.mp4 --every=5 --out=poses/drive --intrinsics=1400,1400,960,540
  croco-jax localize kitti/sequences/00 --out=poses/00 --config=localize/sift_revisits

The last adds loop closure. Run it again to continue.
--config.KEY=VALUE overrides any key of the config.
"""

import argparse
import csv
from typing import Any

from croco_jax.cli import flags
from croco_jax.errors import InputError


def _two_frames(text: str) -> list[str]:
    try:
        names = next(csv.reader([text])) if '"' in text else text.split(",")
    except csv.Error:  # A line break outside the quotes.
        names = []
    if len(names) != 2:
        raise argparse.ArgumentTypeError(f"'{text}' is not two frames' names or numbers")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `localize`."""
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a folder of photos, a video, a KITTI sequence, an RGB-D capture, a CSV manifest or "
        "an AISG-SLA CSV",
    )
    add("--out", required=True, metavar="DIR", help="a folder for the results")
    add("--config", default="localize/sift_sfm", metavar="C", help="the method (%(default)s)")
    add(
        "--intrinsics",
        type=flags.intrinsics,
        metavar="fx,fy,cx,cy",
        help="in pixels; without them, the camera is self-calibrated",
    )
    add(
        "--distortion",
        type=flags.distortion,
        metavar="k1,k2,p1,p2",
        help="OpenCV's distortion terms",
    )
    add("--fisheye", action="store_true", help="a fisheye lens, with --distortion=k1,k2,k3,k4")
    add(
        "--times",
        metavar="FILE",
        help="timestamps: seconds, one per line, or a CSV with the frames' names",
    )
    add("--truth", metavar="FILE", help="ground-truth poses, in KITTI's or TUM's format")
    add("--mask", metavar="IMAGE", help="black where the frames are ignored, as on the vehicle")
    add("--frames", type=flags.frame_ranges, default=(), metavar="A-B,C", help="only these frames")
    add("--every", type=flags.count, default=1, metavar="N", help="only every N-th frame")
    add("--show", type=_two_frames, metavar="A,B", help="the pair whose matches are drawn")
    add(
        "--undistort",
        action="store_true",
        help="also write pinhole images with their COLMAP model, for Gaussian splatting",
    )


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Runs the localisation pipeline, and returns its result."""
    from croco_jax import config
    from croco_jax.data.scene import FrameSelection
    from croco_jax.localization import pipeline
    from croco_jax.localization.inputs import LocalizeInputs
    from croco_jax.localization.settings import LocalizeSettings
    from croco_jax.utils import files

    values = config.resolve(flags.config, flags.overrides)
    if "matcher" not in values:
        methods = ", ".join(name for name in config.names() if name.startswith("localize/"))
        raise InputError(f"--config={flags.config}: is not for localize; there are {methods}")
    paths = {name: getattr(flags, name) for name in ("source", "times", "truth", "mask")}
    inputs = LocalizeInputs(
        selection=FrameSelection(flags.frames, flags.every),
        intrinsics=flags.intrinsics,
        distortion=flags.distortion,
        fisheye=flags.fisheye,
        show=flags.show,
        undistort=flags.undistort,
        **{name: files.local_path(path) for name, path in paths.items() if path is not None},
    )
    settings = LocalizeSettings.checked(values, "")
    explicit = config.explicit_keys(flags.config, flags.overrides)
    return pipeline.localize(inputs, files.local_path(flags.out), settings, explicit)
