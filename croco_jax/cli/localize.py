"""Find the motion between every two consecutive frames.

  croco-jax localize photos --out=poses/walk
  croco-jax localize drive.mp4 --every=5 --out=poses/drive --intrinsics=1400,1400,960,540
  croco-jax localize kitti/sequences/00 --out=poses/00 --config=localize/sift_revisits

Run it again to continue. --config.KEY=VALUE overrides any key of the config.
"""

import argparse
import csv
from typing import Any

from croco_jax.cli import flags
from croco_jax.errors import InputError


def _two_frames(text: str) -> list[str]:
    if len(names := next(csv.reader([text]), [])) != 2:
        raise argparse.ArgumentTypeError(f"'{text}' is not two frames' names or numbers")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a folder of photos, a video, a KITTI sequence, an RGB-D capture or an AISG-SLA CSV",
    )
    add("--out", required=True, metavar="DIR", help="a folder for the results")
    add("--config", default="localize/sift_sfm", metavar="C", help="the method (%(default)s)")
    add("--intrinsics", type=flags.intrinsics, metavar="fx,fy,cx,cy", help="else they are found")
    add("--distortion", type=flags.distortion, metavar="k1,k2,p1,p2", help="as OpenCV has it")
    add("--fisheye", action="store_true", help="a fisheye lens, with --distortion=k1,k2,k3,k4")
    add("--times", metavar="FILE", help="seconds, one a line, or a CSV with the frames' names")
    add("--truth", metavar="FILE", help="true poses in KITTI's or TUM's format, to score against")
    add("--mask", metavar="IMAGE", help="black where the vehicle is")
    add("--frames", type=flags.frame_ranges, default=(), metavar="A-B,C", help="only these numbers")
    add("--every", type=flags.count, default=1, metavar="N", help="only every N-th frame")
    add("--show", type=_two_frames, metavar="A,B", help="the pair whose matches are pictured")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax import config
    from croco_jax.data.scene import FrameSelection
    from croco_jax.localization import pipeline
    from croco_jax.localization.inputs import LocalizeInputs
    from croco_jax.localization.settings import LocalizeSettings
    from croco_jax.utils import files

    chosen = config.resolve(flags.config, flags.overrides)
    if "matcher" not in chosen:
        methods = ", ".join(name for name in config.names() if name.startswith("localize/"))
        raise InputError(f"--config={flags.config}: is not for localize; there are {methods}")
    given = {name: getattr(flags, name) for name in ("source", "times", "truth", "mask")}
    request = LocalizeInputs(
        selection=FrameSelection(flags.frames, flags.every),
        intrinsics=flags.intrinsics,
        distortion=flags.distortion,
        fisheye=flags.fisheye,
        show=flags.show,
        **{name: files.local_path(path) for name, path in given.items() if path is not None},
    )
    settings = LocalizeSettings.checked(chosen, "")
    explicit = config.explicit_keys(flags.config, flags.overrides)
    return pipeline.localize(request, files.local_path(flags.out), settings, explicit)
