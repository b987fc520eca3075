"""Mine co-visible image pairs into a dataset.

  croco-jax pairs 7scenes/redkitchen --out=pairs/kitchen
  croco-jax pairs rooms:20 --out=pairs/rooms

Run it again to continue, or with other sources to add them.
"""

import argparse
from typing import Any

from croco_jax.cli import values
from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder with 7-Scenes, ScanNet or TUM captures, or with Habitat or crop pairs; or "
        "built-in rooms, as rooms:COUNT or rooms:FIRST-LAST",
    )
    add("--out", required=True, metavar="DIR", help="the dataset's folder, local or on gs://")
    add("--min_overlap", type=float, metavar="X", help="least co-visibility (default 0.5)")
    add("--max_pairs", type=int, metavar="N", help="most for each scene (1000; for a room, 100)")
    add("--size", type=int, metavar="PIXELS", help="short side of the stored images (256)")
    add(
        "--frames", type=values.frame_range, metavar="A-B", help="only these frames of each capture"
    )
    add("--spread", type=float, metavar="X", help="rooms: how far views are apart (1, the paper's)")
    add("--seed", type=int, metavar="N", help="of the choice of pairs (0)")


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax import files
    from croco_jax.data.pairs import building, discovery, sources
    from croco_jax.data.pairs.settings import PairSettings

    given = {name: getattr(flags, name) for name in PairSettings.model_fields}
    settings = PairSettings.checked({k: v for k, v in given.items() if v is not None}, "--")
    out, found = files.any_path(flags.out), discovery.find_sources(flags.sources)
    for flag, kind in (("frames", sources.Capture), ("spread", sources.Room)):
        if given[flag] is not None and not any(isinstance(source, kind) for source in found):
            raise InputError(
                f"--{flag}: applies to a {kind.__name__.lower()}, and no source is one"
            )
    return building.build(found, out, settings)
