"""Write a labelled dataset as shards, which a bucket can serve.

  croco-jax pack MPI-Sintel --out=gs://BUCKET/sintel
  croco-jax pack taskonomy --out=packed/taskonomy --kinds=normal,reshading

It keeps every split. Run it again to continue.
"""

import argparse
import os
from typing import Any

from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder in a known layout, a TFDS name, or rooms:COUNT")
    add("--out", required=True, metavar="DIR", help="local or on gs://")
    add("--kinds", metavar="K,...", help="only these, such as flow or normal (all that it has)")
    add("--size", type=int, default=256, metavar="PIXELS", help="rooms: the images' side (256)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax.data.labelled import LabelledSource, check_examples
    from croco_jax.prepare import pack
    from croco_jax.utils import files

    if not 16 <= flags.size <= 2048:
        raise InputError(f"--size={flags.size}: must be between 16 and 2048")
    out = files.any_path(flags.out)
    if out.exists() and os.path.realpath(str(out)) == os.path.realpath(
        str(files.any_path(flags.source))
    ):
        raise InputError(f"--out={flags.out}: is the source, whose files it would hide")
    found = LabelledSource(flags.source, flags.size).all_of(
        (flags.kinds or "").replace(",", " ").split()
    )
    for collection in found:
        check_examples(flags.source, collection, collection.entries)
    pack.pack(found, out)
    counts = {collection.kind: len(collection.entries) for collection in found}
    return {"examples": sum(counts.values()), "kinds": counts}
