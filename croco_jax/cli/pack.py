"""Pack a labelled dataset or stereo footage into shards, which can be read from a bucket.

  croco-jax pack MPI-Sintel --out=gs://BUCKET/sintel
  croco-jax pack taskonomy --out=packed/taskonomy --kinds=normal,reshading
  croco-jax pack kitti_raw@train_files.txt --hints=hints/kitti --out=gs://BUCKET/kitti

All splits are packed. Run it again to resume, or to remake damaged files.
"""

import argparse
import os
from typing import Any

from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `croco-jax pack`."""
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a folder in a known layout, a CSV manifest, a TFDS name, or rooms:COUNT; of stereo "
        "footage, DIR@LIST takes only the frames of a split list",
    )
    add(
        "--out", required=True, metavar="DIR", help="the packed dataset's folder, local or on gs://"
    )
    add(
        "--kinds",
        metavar="K,...",
        help="pack only these kinds of example, such as flow or normal, or footage for stereo "
        "footage (default: all)",
    )
    add(
        "--hints", metavar="DIR", help="pack stereo footage with these hints from `croco-jax hints`"
    )
    add(
        "--size",
        type=int,
        default=256,
        metavar="PIXELS",
        help="side of the images of built-in rooms (default: 256)",
    )


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Checks the dataset's examples, and packs them."""
    from croco_jax.data import packed, splits
    from croco_jax.data.labelled import LabelledSource, check_examples
    from croco_jax.prepare import pack, pack_footage
    from croco_jax.utils import files

    if not 16 <= flags.size <= 2048:
        raise InputError(f"--size={flags.size}: must be between 16 and 2048")
    if flags.hints == "":
        raise InputError("--hints: is empty")
    out, (folder, split) = files.any_path(flags.out), splits.parse_path(flags.source)
    if out.exists():
        source = files.any_path(folder)
        if os.path.realpath(str(out)) == os.path.realpath(str(source)):
            raise InputError(f"--out={flags.out}: is the source, whose files it would hide")
    kinds = (flags.kinds or "").replace(",", " ").split()
    labels = [kind for kind in kinds if kind != packed.FOOTAGE]
    labelled = LabelledSource(folder, flags.size)
    has_footage = bool(flags.hints) or packed.FOOTAGE in kinds
    if not has_footage and not kinds and (split or not labelled.besides_classes):
        has_footage = pack_footage.is_footage(folder)
    if split and (labels or not has_footage):
        raise InputError(f"{flags.source}: a labelled dataset is packed whole; leave out @{split}")
    contents, counts = [], {}
    for collection in labelled.all_of(labels) if labels or not has_footage else ():
        check_examples(flags.source, collection, collection.entries)
        contents.append(pack.labelled_contents(collection))
        counts[collection.kind] = len(collection.entries)
    if has_footage:
        footage, counts[packed.FOOTAGE] = pack_footage.footage_contents(flags.source, flags.hints)
        contents.append(footage)
    pack.pack(contents, out)
    return {"examples": sum(counts.values()), "kinds": counts}
