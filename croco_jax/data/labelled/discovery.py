"""From what a user names to the labelled examples in it."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from croco_jax import buckets, files, host
from croco_jax.data.labelled import packed, packing, rgbd_examples
from croco_jax.data.labelled.collection import KINDS, TASKONOMY, Collection, paths_in
from croco_jax.data.readers import ade, captures, classes, flow, nyu, stereo, taskonomy
from croco_jax.data.readers.folder import Folder
from croco_jax.data.rooms import naming
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

_LAYOUTS = {
    "flow": flow.NAMES,
    "stereo": stereo.NAMES,
    "depth": ("NYUv2", *captures.NAMES),
    "segmentation": ("ADE20k",),
    "classes": ("a folder a class", "TFDS"),
    **dict.fromkeys(TASKONOMY, ("Taskonomy",)),
}
_READERS = {
    "flow": flow.read,
    "stereo": stereo.read,
    "segmentation": ade.read,
    "classes": classes.read,
}


def _joined(found: list[Collection]) -> Collection | None:
    if len(found) < 2:
        return found[0] if found else None
    readers = {each.entries[0].read: each.files_of for each in found}
    return found[0]._replace(
        files_of=lambda entry: readers.get(entry.read, paths_in)(entry),
        layout=", ".join(each.layout for each in found),
        entries=[entry for each in found for entry in each.entries],
        fingerprint=files.digest([each.fingerprint for each in found]),
        depth_scales=[scale for each in found for scale in each.depth_scales],
        camera=None,
    )


class Source:
    """A folder, a packed dataset, a TFDS name, or rooms, which are rendered `room_size` wide."""

    def __init__(self, name: str, room_size: int):
        self.name, self._room_size = name, room_size
        self._path = path = files.any_path(name)
        self._rooms = None if path.is_dir() else naming.numbers(name)
        if not self._rooms and not path.exists():
            self._path = path = classes.tfds_folder(name) or path
        self._is_mat = path.suffix.lower() == ".mat" and path.is_file()
        if self._is_mat:
            self._path = path = path.parent
        if not self._rooms and not path.is_dir():
            raise InputError(f"{name}: {'is not a folder' if path.exists() else 'no such folder'}")

    @functools.cached_property
    def _folder(self) -> Folder:
        if buckets.holds(self._path):
            raise InputError(
                f"{self.name}: a dataset in a bucket must be packed; run "
                f"`croco-jax pack SOURCE --out={self.name}`"
            )
        return Folder(self._path)

    def _in_folder(self, kind: str) -> Iterator[Collection]:
        folder = self._folder
        if self._is_mat:
            yield from nyu.read_mat(folder) if kind == "depth" else ()
        elif kind == "depth":
            posed = list(rgbd_examples.read(folder.root))
            # TUM's folders have the names of NYUv2's.
            taken = {path.parent for c in posed for e in c.entries for path in c.files_of(e)}
            yield from (*posed, *nyu.read(folder, taken))
        elif kind in TASKONOMY:
            yield from taskonomy.read(folder, kind)
        else:
            yield from _READERS[kind](folder)

    def _find(self, kind: str) -> Collection | None:
        if self._rooms:
            from croco_jax.data.rooms import labelled

            return (
                labelled.read(kind, self._rooms, self._room_size)
                if kind in labelled.KINDS
                else None
            )
        if (self._path / packed.MARKER).is_file():
            return packed.read(self._path, kind)
        if (self._path / classes.TFDS_INFO).is_file():
            return classes.read_tfds(self._path) if kind == "classes" else None
        return _joined(list(self._in_folder(kind)))

    def _rendered(self, kind: str) -> Collection | None:
        """Rooms, packed once into the user's cache."""
        from croco_jax.data.rooms import labelled

        assert self._rooms
        if kind not in labelled.KINDS:
            return None
        digest = labelled.fingerprint(kind, self._rooms, self._room_size)
        folder: Path = host.cache_folder() / "rooms" / digest
        with filelock.FileLock(folder.with_suffix(".lock")):  # Others wait for it.
            if not (folder / kind / packed.INDEX).exists():
                _log.info(f"Rendering {self.name} into {folder}")
                packing.pack([labelled.read(kind, self._rooms, self._room_size)], folder)
        return packed.read(folder, kind)

    def first_of(self, kinds: Sequence[str]) -> Collection:
        """For reading in any order."""
        found = next(filter(None, map(self._rendered if self._rooms else self._find, kinds)), None)
        if found is None:
            raise InputError(self._lacks(kinds))
        return found

    def all_of(self, kinds: Sequence[str]) -> list[Collection]:
        """Each of `kinds` or, without any, whatever there is. For reading in order."""
        if unknown := set(kinds) - set(KINDS):
            raise InputError(f"{min(unknown)}: is no kind of example; these are {', '.join(KINDS)}")
        # The folders of any other layout would pass for classes.
        found = {kind: self._find(kind) for kind in kinds or KINDS if kinds or kind != "classes"}
        if not kinds and not any(found.values()):
            found["classes"] = self._find("classes")
        missing = [kind for kind, collection in found.items() if not collection]
        if missing if kinds else len(missing) == len(found):
            raise InputError(self._lacks(missing))
        return list(filter(None, found.values()))

    def _lacks(self, kinds: Sequence[str]) -> str:
        layouts = dict.fromkeys(layout for kind in kinds for layout in _LAYOUTS[kind])
        return (
            f"{self.name}: has no examples of {' or '.join(kinds)}. These layouts are known "
            f"(docs/datasets.md): {', '.join(layouts)}"
        )
