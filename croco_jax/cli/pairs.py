"""Mine co-visible image pairs into a dataset.

  croco-jax pairs 7scenes/redkitchen --out=pairs/kitchen
  croco-jax pairs walk.mp4 --out=pairs/walk --hold_out_frames=0.1
  croco-jax pairs rooms:20 --out=pairs/rooms

Run it again to continue, or with other sources to add them.
"""

import argparse
from typing import Any

from croco_jax.cli import flags
from croco_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a video, a mesh, or a folder with those or with photos, COLMAP or nerfstudio "
        "projects, 7-Scenes, ScanNet or TUM captures, or Habitat or crop pairs; or "
        "built-in rooms, as rooms:COUNT or rooms:FIRST-LAST",
    )
    add("--out", required=True, metavar="DIR", help="the dataset's folder, local or on gs://")
    add("--min_overlap", type=float, metavar="X", help="least co-visibility (default 0.5)")
    add("--max_pairs", type=int, metavar="N", help="most for each scene (1000; for a room, 100)")
    add("--size", type=int, metavar="PIXELS", help="short side of the stored images (256)")
    add("--frames", type=flags.frame_range, metavar="A-B", help="only these frames of each capture")
    add("--spread", type=float, metavar="X", help="of rendered views (1, the paper's)")
    add("--seed", type=int, metavar="N", help="of the choice of pairs (0)")
    add("--method", metavar="M", help="mined (the default), consecutive or transformed")
    add("--up", metavar="AXIS", help="of a mesh, such as y or -z (found from its faces)")
    add(
        "--hold_out_scenes",
        type=float,
        metavar="X",
        help="this share of them is for validation; 0 undoes it",
    )
    add("--hold_out_frames", type=float, metavar="X", help="or this share, at each capture's end")
    flags.add_shard_arguments(parser)


def run(flags: argparse.Namespace) -> dict[str, Any]:
    from croco_jax.prepare.pairs import build, from_mesh, from_rgbd, from_video, inputs, parts
    from croco_jax.prepare.pairs.plan import PairSettings
    from croco_jax.utils import files
    from croco_jax.utils.output_folder import JobShard

    given = {name: getattr(flags, name, None) for name in PairSettings.model_fields}
    settings = PairSettings.checked({k: v for k, v in given.items() if v is not None}, "--")
    share = JobShard.checked(flags.shard_index, flags.shard_count)
    out, found = files.any_path(flags.out), inputs.find_sources(flags.sources)
    uses: dict[str, tuple[Any, str]] = {
        "frames": (parts.IN_TIME, "a capture or footage"),
        "spread": ((from_rgbd.RoomSource, from_mesh.MeshSource), "a room or a mesh"),
        "up": (from_mesh.MeshSource, "a mesh"),
    }
    for flag, (kinds, words) in uses.items():
        if given[flag] is not None and not any(
            isinstance(source, kinds) for source in found.values()
        ):
            raise InputError(f"--{flag}: applies to {words}, and no source is one")
    if settings.method == "consecutive" and not all(
        isinstance(s, from_video.VideoSource) for s in found.values()
    ):
        raise InputError("--method=consecutive: applies only to videos and folders of photos")
    return build.build(found, out, settings, share)
