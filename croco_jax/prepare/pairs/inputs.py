"""From what a user names on the command line to the sources in it."""

import collections
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

from croco_jax.data import pair_dataset, sources
from croco_jax.data.readers import colmap_models, official_pairs, photos
from croco_jax.data.readers.official_pairs import ListedPair
from croco_jax.data.rooms import room_numbers
from croco_jax.data.rooms.meshes import SUFFIXES
from croco_jax.data.sources import scene_name
from croco_jax.errors import InputError
from croco_jax.prepare.pairs.from_colmap import ColmapSource
from croco_jax.prepare.pairs.from_mesh import MeshSource
from croco_jax.prepare.pairs.from_rgbd import OfficialPairsSource, RgbdSource, RoomSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.plan import PairSource
from croco_jax.utils import files, host

_log = logging.getLogger(__name__)

# Beside a scene, HM3D and ScanNet keep copies of it: with labels, compressed or finer.
_TWIN = re.compile(r"[._](semantic|labels|basis)\.\w+$|_vh_clean\.ply$", re.IGNORECASE)
_POSED = (sources.RGBD, sources.COLMAP, sources.NERFSTUDIO)
_HELD_OUT = re.compile(r"(?<![a-z])(mini)?val(idation)?(?![a-z])", re.IGNORECASE)


def _ready_made(pairs: list[ListedPair], base: Path, root: Path) -> Iterator[PairSource]:
    """Groups pairs, whose paths are relative to `base`, into Habitat scenes and sets of crops."""
    groups: dict[tuple[str, bool], list[ListedPair]] = collections.defaultdict(list)
    prefix = "" if base == root else f"{base.relative_to(root).as_posix()}/"
    for listed in pairs:
        folder = listed.first.rpartition("/")[0]
        if not listed.is_habitat:
            crops = re.match(r".*_crops(?=/|$)", folder, re.IGNORECASE)
            folder = crops[0] if crops else ""
        pair = ListedPair(*(name if name.startswith("/") else prefix + name for name in listed))
        groups[folder.lstrip("/"), listed.is_habitat].append(pair)
    for (folder, _), group in groups.items():
        yield OfficialPairsSource(scene_name(base / folder, root), base / folder, root, group)


def _of_file(path: Path, root: Path, named: bool = False) -> PairSource | None:
    if location := sources.recognize(path, [], root, [sources.VIDEO]):
        return VideoSource(location, named)
    name = path.name if named else scene_name(path, root)
    return MeshSource(name, path) if path.suffix.lower() in SUFFIXES and path.is_file() else None


def _unposed(folder: Path, entries: list[Path], root: Path) -> Iterator[PairSource]:
    for path in entries:
        if not _TWIN.search(path.name) and (source := _of_file(path, root)):
            yield source
    if location := sources.recognize(folder, entries, root, [sources.PHOTOS]):
        yield VideoSource(location)


def _without_derived(found: list[PairSource], root: Path) -> list[PairSource]:
    folders = {s.location.path: s for s in found if _is_unposed(s) and not s.is_video}
    derived = sorted(photos.derived_folders({f: photos.in_folder(f) for f in folders}, root))
    if derived:
        _log.info(
            f"{root}: left out {len(derived)} folders of depth maps, masks or smaller copies, such "
            f"as {derived[0]}; name them as sources if they are photos"
        )
    left_out = [folders[folder] for folder in derived]
    return [source for source in found if source not in left_out]


def _is_unposed(source: PairSource) -> TypeGuard[VideoSource]:
    return isinstance(source, VideoSource) and source.location.layout != sources.NERFSTUDIO


def _best_known(found: list[PairSource], root: Path) -> list[PairSource]:
    """Pictures beside a dataset are its previews, and those beside a mesh its textures."""
    ranks = [2 if _is_unposed(s) else 1 if isinstance(s, MeshSource) else 0 for s in found]
    best = min(ranks, default=0)
    if left := [s for s, rank in zip(found, ranks, strict=True) if rank > best]:
        _log.info(
            f"{root}: left out {len(left)} meshes, videos or folders of photos, such as "
            f"{left[0].name}; name them as sources to use them"
        )
    return [source for source, rank in zip(found, ranks, strict=True) if rank == best]


def _walk(root: Path) -> Iterator[PairSource]:
    loose: list[ListedPair] = []
    held_out = []
    for folder, entries in files.walk_listings(root):
        location = sources.recognize(folder, entries, root, _POSED)
        if location and location.layout == sources.RGBD:
            yield RgbdSource(location)
        elif location:
            project = colmap_models.find(folder)
            yield ColmapSource(location, project) if project else VideoSource(location)
        elif (folder / pair_dataset.MARKER).is_file() and (folder / pair_dataset.PARTS).is_dir():
            pass  # Pairs that were made earlier.
        elif index := official_pairs.index_file(entries):
            yield from _ready_made(official_pairs.read_index(index), folder, root)
        else:
            found = list(official_pairs.find_in(entries, root))
            # The official index leaves these out too, but it also looks at the path above `root`.
            if found and found[0].is_habitat and _HELD_OUT.search(str(folder.relative_to(root))):
                held_out.append(folder)
            else:
                loose += found
            yield from _unposed(folder, entries, root) if not found else ()
            continue
        entries.clear()  # All below it belongs to that source.
    if held_out:
        _log.warning(
            f"Left out {len(held_out)} validation scenes, such as {held_out[0]}; give their "
            "folder as a source to use them"
        )
    yield from _ready_made(loose, root, root)


def find_sources(arguments: Sequence[str]) -> dict[str, PairSource]:
    """Returns each scene once, under its identity, however often it is named, linked or copied."""
    by_place: dict[str, PairSource] = {}
    for argument in arguments:
        path = files.local_path(argument)
        if path.is_dir():
            found = _without_derived(_best_known(list(_walk(path)), path), path)
        elif path.is_file() and (source := _of_file(path, path.parent, named=True)):
            found = [source]
        elif rooms := room_numbers(argument):
            found = [RoomSource(number) for number in rooms]
        else:
            cause = "is not a folder, a video or a mesh" if path.exists() else "no such folder"
            raise InputError(f"{path}: {cause}")
        if not found:
            raise InputError(
                f"{path}: holds no capture in the 7-Scenes, ScanNet or TUM layout, and no "
                "Habitat or crop pairs, COLMAP or nerfstudio project, mesh, video or photos"
            )
        for source in found:
            by_place.setdefault(source.place, source)
    by_content: dict[str, PairSource] = {}
    identities = host.map_in_threads(lambda source: source.identity(), by_place.values())
    for source, identity in zip(by_place.values(), identities, strict=True):
        if (first := by_content.setdefault(identity, source)) is not source:
            _log.info(f"Left out {source.name}, which has the same content as {first.name}")
    return by_content
