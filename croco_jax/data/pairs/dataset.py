"""Reading a pair dataset: all the parts in its folder, as one sequence."""

import bisect
import contextlib
import functools
import itertools
import re
from pathlib import Path
from typing import Any

from croco_jax import files, pools
from croco_jax.data import image_ids, shards, splits
from croco_jax.data.pairs import parts, records
from croco_jax.data.scene import spread
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError

MARKER, PARTS, UNFINISHED = "dataset.json", "parts", "unfinished"


_PARTS_IDENTIFIED = 64  # Whose images' ids are read.


def part_name(place: str) -> str:
    """Returns the name of a source's training part."""
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(place.rpartition("#")[0] or place).name)
    return f"{slug[:60]}-{files.digest(place)[:8]}"


def read_parts(folder: Path, whole: bool = True) -> list[parts.Part]:
    """Returns them in an order that does not depend on where the sources lay.

    Unless they must be `whole`, a part that lacks its `part.json` is passed over.
    """
    entries = files.listing(folder / PARTS) if (folder / PARTS).is_dir() else []
    found = filter(None, pools.for_each(functools.partial(_part_in, whole), entries))
    return sorted(found, key=lambda part: (part.scene, part.digest))


def _part_in(whole: bool, entry: Path) -> parts.Part | None:
    try:
        return parts.Part.read(entry)
    except (FileNotFoundError, NotADirectoryError):
        # A stray file, or a part whose upload `pairs` did not finish.
        if not whole or not entry.is_dir() or (entry.parents[1] / UNFINISHED).exists():
            return None
        raise InputError(
            f"{entry}: has no {parts.RECEIPT}; copy it again, or delete that folder"
        ) from None


class PairDataset:
    """Random access to records, from any thread. It can be sent to worker processes.

    Attributes:
        fingerprint: Equal for datasets of the same images in the same order, wherever they lie.
        methods: By which its parts were made.
    """

    def __init__(self, folder: Path, found: list[parts.Part], split: str = splits.ALL):
        lengths = {
            parts.shard_path(part.folder, index, len(part.shards)): length
            for part in found
            for index, length in enumerate(part.shards)
            if length
        }
        if not lengths:
            raise InputError(f"{folder}: holds no pairs")
        pools.for_each(shards.require, lengths)
        self.path, self.split, self._parts, self.has_validation = str(folder), split, found, False
        self._shards = shards.Shards({str(path): length for path, length in lengths.items()})
        self._parse = records.Parser()
        self.fingerprint = files.digest([part.digest for part in found])
        self.methods = {part.settings.get("method", "mined") for part in found}
        runs = (length for part in found for length in part.shots or [sum(part.shards)])
        self._shots = [0, *itertools.accumulate(runs)]

    @classmethod
    def open(cls, path: str | Path, split: str | None = None, use: str = TRAIN) -> "PairDataset":
        """Opens `split`, or else the one that is usual for `use`."""
        folder = files.any_path(path)
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder")
        if not (folder / MARKER).is_file():
            raise InputError(
                f"{folder}: is not a pair dataset (it has no {MARKER}); make one with "
                "`croco-jax pairs SOURCE --out=DIR`"
            )
        files.check_format(folder / MARKER, files.read_json(folder / MARKER), parts.FORMAT)
        if (folder / UNFINISHED).exists():
            raise InputError(
                f"{folder}: `croco-jax pairs` has not finished here; run it again, or delete "
                f"{folder / UNFINISHED} to use the pairs made so far"
            )
        found = read_parts(folder)

        def members(name: str) -> list[parts.Part]:
            wanted = splits.split_named(name) or name.lower()
            return [part for part in found if wanted in (part.split, splits.ALL)]

        if not found:
            raise InputError(f"{folder}: holds no pairs")
        known = (part.split for part in found)
        name, chosen = splits.select(str(folder), members, known, split, use, otherwise=TRAIN)
        dataset = cls(folder, chosen, name)
        dataset.has_validation = bool(members(splits.VALIDATION))
        return dataset

    def image_ids(self) -> set[int]:
        """Identifies every part's stretch of its source, and for some parts the source's images.

        Parts from release 0.4.0 have no list of those, so some stored images are hashed too.
        """

        def of_stretch(part: parts.Part) -> int:
            if part.content.startswith("rooms:"):
                return image_ids.of_name(part.scene)
            held_out = part.settings.get("hold_out_frames")
            stretch = part.settings.get("frames"), held_out, held_out and part.split
            return image_ids.of_name(part.content, *stretch)

        def listed(part: parts.Part) -> set[int]:
            with contextlib.suppress(FileNotFoundError):
                return image_ids.decode((part.folder / parts.IMAGE_IDS).read_text())
            return set()

        def of_record(index: int) -> set[int]:
            with contextlib.suppress(InputError):  # Training names a damaged record.
                return set(map(image_ids.of_image, self[index][:2]))
            return set()

        some = image_ids.sample(self._parts, lambda part: part.content, _PARTS_IDENTIFIED)
        records = spread(range(len(self)), image_ids.MOST_RECORDS)
        found = *pools.for_each(listed, some), *pools.for_each(of_record, records)
        return set(map(of_stretch, self._parts)).union(*found)

    def shot_around(self, index: int) -> tuple[int, int]:
        """The first record of the unbroken run that has this one, and the first after it."""
        number = bisect.bisect_right(self._shots, index)
        return self._shots[number - 1], self._shots[number]

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: int | slice) -> Any:
        """A record, or a list of neighbours, which a bucket sends in one request."""
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        start, stop, _ = index.indices(len(self))
        try:
            return [self._parse(record) for record in self._shards.read(start, stop)]
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"{self.path}: record {start} is damaged or out of reach ({error})"
            ) from error
