"""Run a model on your own images, or on a whole folder or video.

  croco-jax predict runs/tiny left.jpg right.jpg --out=results
  croco-jax predict DUSt3R_ViTLarge_BaseDecoder_512_dpt a.jpg b.jpg --out=scene
  croco-jax predict runs/depth drive.mp4 --every=5 --out=results/drive
  croco-jax predict runs/stereo left/ right/ --intrinsics=700,700,640,360 --baseline=0.12 --out=rig

Results have the image's size, and come with a visualisation. A sequence gives
OUT/<result>/<frame>.npy and preview.mp4, and a two-view model gets its consecutive frames. Run it
again to continue. --config.task.KEY=VALUE overrides a setting of the task.
"""

import argparse
import logging
import math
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
    add("first", metavar="SOURCE", help="an image, a folder, a video, a capture or a manifest")
    add("second", metavar="SECOND", nargs="?", help="the second views, for a two-view model")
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
        help="for pose, depth, stereo and pointmaps (the source's; else a pointmap model's "
        "estimate, or EXIF's or the training camera's)",
    )
    add(
        "--second_intrinsics",
        type=flags.intrinsics,
        metavar="fx,fy,cx,cy",
        help="for pointmaps, if the second view is from another camera",
    )
    add(
        "--min_confidence",
        type=float,
        metavar="C",
        help="for pointmaps: 1 keeps every point in the cloud (3, or less for an unsure model)",
    )
    add("--baseline", type=float, metavar="METRES", help="for stereo: gives depth and points")
    add("--frames", type=flags.frame_ranges, default=(), metavar="A-B,C", help="only these frames")
    add("--every", type=flags.count, default=1, metavar="N", help="only every N-th frame")
    add("--seed", type=int, metavar="N", help="for completion: the seed of the mask (0)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Writes the model's results for the images or the sequence, and returns the files."""
    import numpy as np

    from croco_jax.data.scene import FrameSelection
    from croco_jax.inference import frames, model, results, sequence
    from croco_jax.inference.model import open_model
    from croco_jax.training import devices, memory
    from croco_jax.utils import files

    if (flags.seed or 0) < 0:
        raise InputError(f"--seed={flags.seed}: must not be negative")
    if flags.baseline is not None and not 0 < flags.baseline < math.inf:
        raise InputError(f"--baseline={flags.baseline}: must be a distance above 0, in metres")
    out, selection = files.local_path(flags.out), FrameSelection(flags.frames, flags.every)
    paths = [files.local_path(path) for path in (flags.first, flags.second) if path is not None]
    is_sequence = frames.is_sequence(paths[0])
    if frames.is_sequence(paths[-1]) != is_sequence:
        raise InputError(f"{paths[0]} and {paths[1]}: must both be images, or both be sequences")
    if not is_sequence and selection != FrameSelection():
        raise InputError(f"--frames and --every: are for a sequence, and {paths[0]} is an image")
    views = [] if is_sequence else model.read_views(*paths)[0]
    compute = devices.configure("float32")
    opened = open_model(flags.model, model_settings(flags), compute, flags.overrides)
    with memory.explained(_ON_THE_CPU):
        loaded = model.Model(opened, compute)
    given = {
        name: value
        for name in ("intrinsics", "second_intrinsics", "min_confidence", "baseline", "seed")
        if (value := getattr(flags, name)) is not None
    }
    options = {name: value for name, value in given.items() if name in loaded.options}
    task = loaded.require_task()
    for name in given.keys() - set(loaded.options):
        _log.info(f"--{name} is not used by {loaded.config['task']['name']}")
    with memory.explained(f"Shrink the images. {_ON_THE_CPU}"):
        if is_sequence:
            return sequence.predict(loaded, paths, selection, options, out)
        options = loaded.with_cameras(paths[0], paths[1] if paths[1:] else None, options)
        outputs = task.infer(loaded.run, views, **options)
    picture = task.picture({"first": views[0], "second": views[-1]}, outputs)
    first_row = {name: np.asarray(array[0]) for name, array in outputs.items()}
    return results.write(out, first_row | {"picture": picture}, paths, *(v[0] for v in views))
