"""From what a user names on the command line to the sources in it."""

import collections
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from croco_jax import files
from croco_jax.data.pairs.sources import Capture, ReadyMade, Room, Source
from croco_jax.data.readers import captures, official_pairs
from croco_jax.data.readers.official_pairs import ListedPair
from croco_jax.data.rooms import naming
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

_HELD_OUT = re.compile(r"(?<![a-z])(mini)?val(idation)?(?![a-z])", re.IGNORECASE)


def _scene_name(folder: Path, root: Path) -> str:
    return (
        Path(Path(os.path.normpath(root.absolute())).name) / folder.relative_to(root)
    ).as_posix()


def _ready_made(pairs: list[ListedPair], base: Path, root: Path) -> Iterator[Source]:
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
        yield ReadyMade(_scene_name(base / folder, root), base / folder, root, group)


def _walk(root: Path) -> Iterator[Source]:
    loose: list[ListedPair] = []
    held_out, seen, folders = [], set(), [root]
    while folders:
        folder = folders.pop()
        if (real := folder.resolve()) in seen:  # Links may loop.
            continue
        seen.add(real)
        entries = files.listing(folder)
        if layout := next(
            (layout for layout in captures.LAYOUTS if layout.recognizes(entries)), None
        ):
            yield Capture(_scene_name(folder, root), folder, root, layout.read)
        elif index := official_pairs.index_file(entries):
            yield from _ready_made(official_pairs.read_index(index), folder, root)
        else:
            found = list(official_pairs.find_in(entries, root))
            # The official index leaves these out too, but it also looks at the path above `root`.
            if found and found[0].is_habitat and _HELD_OUT.search(str(folder.relative_to(root))):
                held_out.append(folder)
            else:
                loose += found
            folders += [entry for entry in reversed(entries) if entry.is_dir()]
    if held_out:
        _log.warning(
            f"Left out {len(held_out)} validation scenes, such as {held_out[0]}; give their "
            "folder as a source to use them"
        )
    yield from _ready_made(loose, root, root)


def find_sources(arguments: Sequence[str]) -> list[Source]:
    """Each scene once, however often it is named."""
    sources: dict[str, Source] = {}
    for argument in arguments:
        path = files.local_path(argument)
        if path.is_dir():
            found = list(_walk(path))
        elif rooms := naming.numbers(argument):
            found = [Room(number) for number in rooms]
        else:
            raise InputError(f"{path}: {'is not a folder' if path.exists() else 'no such folder'}")
        if not found:
            raise InputError(
                f"{path}: holds no capture in the 7-Scenes, ScanNet or TUM layout, and no "
                "Habitat or crop pairs (NAME_1.jpg, NAME_2.jpg)"
            )
        for source in found:
            sources.setdefault(source.place, source)
    return list(sources.values())
