"""An index of the files below a dataset's folder, which readers search by pattern."""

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
# A pattern that matches the suffix of an image file.
IMAGE = f"(?:{'|'.join(map(re.escape, _IMAGE_SUFFIXES))})"


def _relative_names(root: Path) -> Iterator[str]:
    for folder, _, names in files.walk(root):
        prefix = f"{folder.relative_to(root).as_posix()}/".removeprefix("./")
        yield from (prefix + name for name in names)


class Folder:
    """The files below a folder, listed once. All lookups ignore letter case.

    Attributes:
        root: The folder, as an absolute path.
        names: The path of every file, relative to `root` and with forward slashes.
    """

    def __init__(self, root: Path):
        self.root = root.resolve()
        self.names = list(_relative_names(self.root))
        self._by_lowercase = {name.lower(): name for name in self.names}
        self._nearest: dict[tuple[str, ...], Path | None] = {}

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """Yields a match for each file whose name ends with the regular expression `pattern`.

        In a match `m`, `m[0]` is the whole name, and `m["top"]` the folders above the pattern with
        their final slash. The pattern's own groups are numbered from 2.
        """
        compiled = re.compile(f"(?P<top>(?:.*/)?){pattern}", re.IGNORECASE)
        return filter(None, map(compiled.fullmatch, self.names))

    def find(self, *names: str) -> Path | None:
        """Returns the path of the first of `names` that exists, or None."""
        stored_name = next(
            filter(None, (self._by_lowercase.get(name.lower()) for name in names)), None
        )
        return self.root / stored_name if stored_name else None

    def nearest(self, top: str, *names: str) -> Path | None:
        """Returns the nearest file with one of the lower-case `names`, in folder `top` or above.

        The search goes up to two levels above the root, which may be only a part of a dataset.
        """
        if (top, *names) not in self._nearest:
            path = self.find(*(top + name for name in names))
            if not path and top:
                path = self.nearest(top[: top.rfind("/", 0, -1) + 1], *names)
            elif not path:
                path = self._above_root(names)
            self._nearest[top, *names] = path
        return self._nearest[top, *names]

    def _above_root(self, names: Sequence[str]) -> Path | None:
        for parent in self.root.parents[:2]:
            listed = files.by_lowercase_name(parent) if os.access(parent, os.R_OK) else {}
            for name in names:
                if name in listed:
                    return listed[name]
        return None

    def split_by_folder(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns `entries`, each in the split that its folders name.

        The rest are for training, unless a folder is named for training: then they form "other".
        """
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
        """Returns the first image that exists with one of `stems` and any image suffix, or None."""
        return self.find(*(stem + suffix for stem in stems for suffix in _IMAGE_SUFFIXES))

    def renderings(self, pattern: str) -> list[str]:
        """Returns the render passes, "clean" and "final", that have a folder, or else only "clean".

        `pattern` matches such a folder's name, with `{}` in place of the pass.
        """
        passes = [n for n in ("clean", "final") if any(self.matches(pattern.format(n) + "/.*"))]
        return passes or ["clean"]

    def collect(
        self, kind: str, layout: str, entries: Sequence[Entry], classes: Sequence[str] = ()
    ) -> Iterator[Collection]:
        """Yields the collection of a layout's entries, or nothing if there are none.

        Args:
            kind: The kind of example.
            layout: The layout's name.
            entries: The examples. One whose `source` has None for a missing image is left out.
            classes: The class names, if the labels are classes.
        """
        complete = [entry for entry in entries if None not in entry.source]
        if len(complete) < len(entries):
            lacking = next(entry.name for entry in entries if None in entry.source)
            if not complete:
                raise InputError(
                    f"{self.root}: has {layout} labels such as {lacking}, but not their images; "
                    "give the folder that holds both"
                )
            _log.warning(
                f"{self.root}: left out {len(entries) - len(complete)} examples that lack an "
                f"image, such as {lacking}"
            )
        if complete:
            yield collection_of_files(kind, layout, complete, classes)
