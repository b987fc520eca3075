"""Pack a labelled dataset into shards, which can be read from a bucket.

  croco-jax pack MPI-Sintel --out=gs://BUCKET/sintel
  croco-jax pack taskonomy --out=packed/taskonomy --kinds=normal,reshading

All splits are packed. Run it again to resume.
"""

import argparse
import os
from typing import Any

from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `croco-jax pack`."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder in a known layout, a TFDS name, or rooms:COUNT")
    add(
        "--out", required=True, metavar="DIR", help="the packed dataset's folder, local or on gs://"
    )
    add(
        "--kinds",
        metavar="K,...",
        help="pack only these kinds of label, such as flow or normal (default: all)",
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
    from croco_jax.data.labelled import LabelledSource, check_examples
    from croco_jax.prepare import pack
    from croco_jax.utils import files

    if not 16 <= flags.size <= 2048:
        raise InputError(f"--size={flags.size}: must be between 16 and 2048")
    out = files.any_path(flags.out)
    if out.exists():
        source = files.any_path(flags.source)
        if os.path.realpath(str(out)) == os.path.realpath(str(source)):
            raise InputError(f"--out={flags.out}: is the source, whose files it would hide")
    kinds = (flags.kinds or "").replace(",", " ").split()
    collections = LabelledSource(flags.source, flags.size).all_of(kinds)
    for collection in collections:
        check_examples(flags.source, collection, collection.entries)
    pack.pack(collections, out)
    counts = {collection.kind: len(collection.entries) for collection in collections}
    return {"examples": sum(counts.values()), "kinds": counts}
