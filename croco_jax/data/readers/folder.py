"""Every file below a dataset's folder, to be found by pattern and whatever its letter case."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from croco_jax.data.labelled.collection import Collection, Entry, fingerprint, spread
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

IMAGE = r"\.(?:png|jpe?g|ppm|webp|bmp)"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".ppm", ".webp", ".bmp")


def _walk(root: Path) -> Iterator[str]:
    above: dict[str, frozenset[str]] = {}
    for folder, folders, names in os.walk(root, followlinks=True):
        real, ancestors = os.path.realpath(folder), above.pop(folder, frozenset())
        if real in ancestors:  # Links may loop.
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        above |= {str(Path(folder, name)): ancestors | {real} for name in folders}
        prefix = f"{Path(folder).relative_to(root).as_posix()}/".removeprefix("./")
        yield from (prefix + name for name in sorted(names) if not name.startswith("."))


class Folder:
    """Names are paths relative to `root`."""

    def __init__(self, root: Path):
        self.root = root.absolute()
        self.names = list(_walk(self.root))
        self._by_lowercase = {name.lower(): name for name in self.names}

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """Of whole names. Any folders above the pattern are the group "top"."""
        compiled = re.compile(f"(?P<top>(?:.*/)?){pattern}", re.IGNORECASE)
        return filter(None, map(compiled.fullmatch, self.names))

    def find(self, *names: str) -> Path | None:
        """The first of these that exists."""
        found = next(filter(None, (self._by_lowercase.get(name.lower()) for name in names)), None)
        return self.root / found if found else None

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
            paths = (p for e in spread(whole, 500) for p in e.source if isinstance(p, Path))
            yield Collection(kind, layout, whole, fingerprint(whole, paths), classes)
