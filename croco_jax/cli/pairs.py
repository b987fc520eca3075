"""Mine co-visible image pairs into a dataset.

  croco-jax pairs 7scenes/redkitchen --out=pairs/kitchen
  croco-jax pairs walk.mp4 --out=pairs/walk --hold_out_frames=0.1
  croco-jax pairs rooms:20 --out=pairs/rooms

Run it again to resume, or with other sources to add them.
"""

import argparse
from typing import Any

from croco_jax.cli import flags
from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `croco-jax pairs`."""
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a video, a mesh or a CSV manifest; a folder of videos, meshes, photos, COLMAP or "
        "nerfstudio projects, 7-Scenes, ScanNet or TUM captures, or CroCo's official Habitat or "
        "crop pairs; or built-in rooms, as rooms:COUNT or rooms:FIRST-LAST",
    )
    add("--out", required=True, metavar="DIR", help="the dataset's folder, local or on gs://")
    add("--min_overlap", type=float, metavar="X", help="minimum co-visibility (default: 0.5)")
    add(
        "--max_pairs",
        type=int,
        metavar="N",
        help="maximum number of pairs per scene (default: 1000, or 100 for a built-in room)",
    )
    add("--size", type=int, metavar="PIXELS", help="short side of the stored images (default: 256)")
    add(
        "--frames",
        type=flags.frame_range,
        metavar="A-B",
        help="use only these frame numbers of each sequence",
    )
    add(
        "--spread",
        type=float,
        metavar="X",
        help="scales the distance between rendered views (default: 1, as in the paper)",
    )
    add("--seed", type=int, metavar="N", help="seeds the choice of pairs (default: 0)")
    add(
        "--method",
        metavar="M",
        help="mined (views that overlap; the default), consecutive (each frame with the next) or "
        "transformed (one image under two homographies)",
    )
    add("--up", metavar="AXIS", help="a mesh's up axis, such as y or -z (default: detected)")
    add(
        "--hold_out_scenes",
        type=float,
        metavar="X",
        help="hold out this fraction of the scenes for validation; 0 returns them to training",
    )
    add(
        "--hold_out_frames",
        type=float,
        metavar="X",
        help="instead, hold out this fraction at the end of each sequence",
    )
    flags.add_shard_arguments(parser)


def run(flags: argparse.Namespace) -> dict[str, Any]:
    """Builds the dataset, after refusing any flag that applies to none of the sources."""
    from croco_jax.prepare.pairs import build, inputs, parts
    from croco_jax.prepare.pairs.from_mesh import MeshSource, RoomSource
    from croco_jax.prepare.pairs.from_video import VideoSource
    from croco_jax.prepare.pairs.plan import PairSettings
    from croco_jax.utils import files
    from croco_jax.utils.output_folder import JobShard

    values = {name: getattr(flags, name, None) for name in PairSettings.model_fields}
    given = {name: value for name, value in values.items() if value is not None}
    settings = PairSettings.checked(given, "--")
    shard = JobShard.checked(flags.shard_index, flags.shard_count)
    out, sources = files.any_path(flags.out), inputs.find_sources(flags.sources)
    applies_to: dict[str, tuple[Any, str]] = {
        "frames": (parts.SEQUENCE_SOURCES, "a capture or footage"),
        "spread": ((RoomSource, MeshSource), "a room or a mesh"),
        "up": (MeshSource, "a mesh"),
    }
    for flag, (classes, description) in applies_to.items():
        if flag in given and not any(isinstance(source, classes) for source in sources.values()):
            raise InputError(f"--{flag}: applies to {description}, and no source is one")
    only_footage = all(isinstance(source, VideoSource) for source in sources.values())
    if settings.method == "consecutive" and not only_footage:
        raise InputError("--method=consecutive: applies only to videos and folders of photos")
    return build.build(sources, out, settings, shard)
