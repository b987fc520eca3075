"""Every file below a dataset's folder, to be found by pattern and whatever its letter case."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from croco_jax.data.samples import Collection, Entry, collection_of_files
from croco_jax.data.splits import TRAIN, split_in
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (*images.SUFFIXES, ".gif")
IMAGE = f"(?:{'|'.join(map(re.escape, _IMAGE_SUFFIXES))})"


def _relative_names(root: Path) -> Iterator[str]:
    for folder, _, names in files.walk(root):
        prefix = f"{folder.relative_to(root).as_posix()}/".removeprefix("./")
        yield from (prefix + name for name in names)


class Folder:
    """Names are paths relative to `root`."""

    def __init__(self, root: Path):
        self.root = root.resolve()
        self.names = list(_relative_names(self.root))
        self._by_lowercase = {name.lower(): name for name in self.names}
        self._nearest: dict[tuple[str, ...], Path | None] = {}

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """Of whole names. Any folders above the pattern are the group "top"."""
        compiled = re.compile(f"(?P<top>(?:.*/)?){pattern}", re.IGNORECASE)
        return filter(None, map(compiled.fullmatch, self.names))

    def find(self, *names: str) -> Path | None:
        """The first of these that exists."""
        found = next(filter(None, (self._by_lowercase.get(name.lower()) for name in names)), None)
        return self.root / found if found else None

    def nearest(self, top: str, *names: str) -> Path | None:
        """A file of one of these lower-case names in the folder `top` or above it.

        That includes two levels above the root, which may be a part of a dataset.
        """
        if (top, *names) not in self._nearest:
            found = self.find(*(top + name for name in names))
            if not found and top:
                found = self.nearest(top[: top.rfind("/", 0, -1) + 1], *names)
            for parent in () if found or top else self.root.parents[:2]:
                listed = files.by_lowercase_name(parent) if os.access(parent, os.R_OK) else {}
                found = found or next((listed[name] for name in names if name in listed), None)
            self._nearest[top, *names] = found
        return self._nearest[top, *names]

    def split_by_folder(self, entries: Sequence[Entry]) -> list[Entry]:
        """Where some folders are named for a split, what lies in others is not for training."""
        splits = [split_in(entry.name.rpartition("/")[0]) for entry in entries]
        rest = "other" if TRAIN in splits else TRAIN
        if rest != TRAIN and None in splits:
            _log.warning(
                f"{self.root}: {splits.count(None)} examples, such as "
                f"{entries[splits.index(None)].name}, are in no folder named for a split, and "
                f"form the split '{rest}'"
            )
        return [e._replace(splits=(s or rest,)) for e, s in zip(entries, splits, strict=True)]

    def image(self, *stems: str) -> Path | None:
        return self.find(*(stem + suffix for stem in stems for suffix in _IMAGE_SUFFIXES))

    def renderings(self, form: str) -> list[str]:
        """Which of "clean" and "final" have a folder, whose pattern is `form` around the word."""
        found = [n for n in ("clean", "final") if any(self.matches(form.format(n) + "/.*"))]
        return found or ["clean"]

    def collect(
        self, kind: str, layout: str, entries: Sequence[Entry], classes: Sequence[str] = ()
    ) -> Iterator[Collection]:
        """The entries, if there are any, less those whose `source` lacks a file (None)."""
        whole = [entry for entry in entries if None not in entry.source]
        if len(whole) < len(entries):
            lacking = next(entry.name for entry in entries if None in entry.source)
            if not whole:
                raise InputError(
                    f"{self.root}: has {layout} labels such as {lacking}, but not their images; "
                    "give the folder that holds both"
                )
            _log.warning(
                f"{self.root}: left out {len(entries) - len(whole)} examples that lack an image, "
                f"such as {lacking}"
            )
        if whole:
            yield collection_of_files(kind, layout, whole, classes)
