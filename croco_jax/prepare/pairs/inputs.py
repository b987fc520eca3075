"""Finding the sources of pairs in the files and folders that the user names."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

from croco_jax.data import pair_dataset, sources, splits
from croco_jax.data.readers import colmap_models, manifest, nerfstudio, official_pairs, photos
from croco_jax.data.readers.official_pairs import ListedPair
from croco_jax.data.rooms import room_numbers
from croco_jax.data.rooms.meshes import SUFFIXES
from croco_jax.data.scene import ReadOptions
from croco_jax.errors import InputError
from croco_jax.prepare.pairs import from_manifest
from croco_jax.prepare.pairs.from_colmap import ColmapSource
from croco_jax.prepare.pairs.from_mesh import MeshSource, RoomSource
from croco_jax.prepare.pairs.from_official import group_pairs
from croco_jax.prepare.pairs.from_rgbd import RgbdSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.plan import PairSource
from croco_jax.utils import files, host

_log = logging.getLogger(__name__)

_POSED_LAYOUTS = (sources.RGBD, sources.COLMAP, sources.NERFSTUDIO)
# Beside each mesh, HM3D and ScanNet keep copies of it that are labelled, compressed or finer.
_MESH_COPY = re.compile(r"[._](semantic|labels|basis)\.\w+$|_vh_clean\.ply$", re.IGNORECASE)
_VALIDATION_FOLDER = re.compile(r"(?<![a-z])(mini)?val(idation)?(?![a-z])", re.IGNORECASE)


def _file_source(path: Path, root: Path, named: bool = False) -> PairSource | None:
    """Returns the source for a video or a mesh, which the user may have `named` directly."""
    if location := sources.recognize(path, [], root, [sources.VIDEO]):
        return VideoSource(location, named)
    name = path.name if named else sources.scene_name(path, root)
    return MeshSource(name, path) if path.suffix.lower() in SUFFIXES and path.is_file() else None


def _videos_meshes_and_photos(
    folder: Path, entries: list[Path], root: Path
) -> Iterator[PairSource]:
    for path in entries:
        if not _MESH_COPY.search(path.name) and (source := _file_source(path, root)):
            yield source
    if location := sources.recognize(folder, entries, root, [sources.PHOTOS]):
        yield VideoSource(location)


def _sources_below(root: Path) -> Iterator[PairSource]:
    """Yields every source in a folder, to any depth."""
    unindexed_pairs: list[ListedPair] = []
    validation_folders = []
    for folder, entries in files.walk_listings(root):
        location = sources.recognize(folder, entries, root, _POSED_LAYOUTS)
        if location and location.layout.from_plugin:
            views = location.layout.read(folder, root, ReadOptions()).views
            is_posed = any(view.cam_from_world is not None for view in views)
            is_rgbd = is_posed and all(view.read_depth for view in views)
            yield RgbdSource(location) if is_rgbd else VideoSource(location)
        elif location and location.layout == sources.RGBD:
            yield RgbdSource(location)
        elif location:
            project = colmap_models.find(folder)
            yield ColmapSource(location, project) if project else VideoSource(location)
        elif (folder / pair_dataset.MARKER).is_file() and (folder / pair_dataset.PARTS).is_dir():
            pass  # This is the output of an earlier command.
        elif index := official_pairs.index_file(entries):
            yield from group_pairs(official_pairs.read_index(index), folder, root)
        else:
            pairs = list(official_pairs.find_in(entries, root))
            if not pairs:
                yield from _videos_meshes_and_photos(folder, entries, root)
            elif pairs[0].is_habitat and _VALIDATION_FOLDER.search(str(folder.relative_to(root))):
                # The official index leaves these out too, but also looks at the path above `root`.
                validation_folders.append(folder)
            else:
                unindexed_pairs += pairs
            continue
        entries.clear()  # Everything below the folder belongs to what was just recognised.
    if validation_folders:
        _log.warning(
            f"Left out {len(validation_folders)} validation scenes, such as "
            f"{validation_folders[0]}; give their folder as a source to use them"
        )
    yield from group_pairs(unindexed_pairs, root, root)


def _is_unposed(source: PairSource) -> TypeGuard[VideoSource]:
    return isinstance(source, VideoSource) and not source.is_project


def _best_kind_only(candidates: list[PairSource], root: Path) -> list[PairSource]:
    """Keeps the datasets, or else the meshes, or else the videos and photos.

    Images beside a dataset are usually its previews, and those beside a mesh its textures.
    """

    def rank(source: PairSource) -> int:
        if _is_unposed(source):
            return 2
        return 1 if isinstance(source, MeshSource) else 0

    best = min(map(rank, candidates), default=0)
    if left_out := [source for source in candidates if rank(source) > best]:
        _log.info(
            f"{root}: left out {len(left_out)} meshes, videos or folders of photos, such as "
            f"{left_out[0].name}; name them as sources to use them"
        )
    return [source for source in candidates if rank(source) == best]


def _without_derived_images(candidates: list[PairSource], root: Path) -> list[PairSource]:
    """Drops the folders that hold depth maps, masks or smaller copies of other photos."""
    folders = {s.location.path: s for s in candidates if _is_unposed(s) and not s.is_video}
    derived = sorted(photos.derived_folders({f: photos.in_folder(f) for f in folders}, root))
    if derived:
        _log.info(
            f"{root}: left out {len(derived)} folders of depth maps, masks or smaller copies, such "
            f"as {derived[0]}; name them as sources if they are photos"
        )
    left_out = [folders[folder] for folder in derived]
    return [source for source in candidates if source not in left_out]


def _sources_of(argument: str) -> list[PairSource]:
    if listed := manifest.read_named(argument):
        return list(from_manifest.sources_in(listed, bool(splits.parse_path(argument)[1])))
    path = nerfstudio.project_folder(files.local_path(argument))
    if path.is_dir():
        usable = _without_derived_images(_best_kind_only(list(_sources_below(path)), path), path)
        if not usable:
            raise InputError(
                f"{path}: holds no capture in the 7-Scenes, ScanNet or TUM layout, and no "
                "Habitat or crop pairs, COLMAP or nerfstudio project, mesh, video or photos. "
                + manifest.advice(path)
            )
        return usable
    if path.is_file() and (source := _file_source(path, path.parent, named=True)):
        return [source]
    if rooms := room_numbers(argument):
        return [RoomSource(number) for number in rooms]
    cause = (
        "is not a folder, a video, a mesh or a CSV manifest"
        if path.exists()
        else sources.not_a_source(path)
    )
    raise InputError(f"{path}: {cause}")


def find_sources(arguments: Sequence[str]) -> dict[str, PairSource]:
    """Returns each scene once, under its identity, however often it is named, linked or copied.

    Args:
        arguments: Folders, manifests, videos, meshes, or built-in rooms such as `rooms:20`.
    """
    by_place: dict[str, PairSource] = {}
    for argument in arguments:
        for source in _sources_of(argument):
            from_manifest.require_same_rows(by_place.setdefault(source.place, source), source)
    by_identity: dict[str, PairSource] = {}
    identities = host.map_in_threads(lambda source: source.identity(), by_place.values())
    for source, identity in zip(by_place.values(), identities, strict=True):
        if (first := by_identity.setdefault(identity, source)) is not source:
            _log.info(f"Left out {source.name}, which has the same content as {first.name}")
    return by_identity
