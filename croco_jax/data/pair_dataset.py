"""One stored pair, and its form as a TFDS example.

One part of a pair dataset: a TFDS dataset of its own, made from one source.

Reading a pair dataset: all the parts in its folder, as one sequence.

The frame-stride curriculum: pairs from raw video, whose gap may grow as training goes on.
"""

import bisect
import contextlib
import csv
import functools
import hashlib
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data import image_ids, records, splits
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.utils import files, host


class PairRecord(NamedTuple):
    """Two JPEG images with their origin. The overlap is NaN where it is not known."""

    first: bytes
    second: bytes
    scene: str
    first_name: str
    second_name: str
    first_index: int
    second_index: int
    overlap: float


@functools.cache
def features() -> Any:
    import tensorflow_datasets as tfds

    image = functools.partial(tfds.features.Image, shape=(None, None, 3), encoding_format="jpeg")
    return tfds.features.FeaturesDict(
        {
            "first": image(),
            "second": image(),
            "scene": tfds.features.Text(),
            "first_name": tfds.features.Text(),
            "second_name": tfds.features.Text(),
            "first_index": np.int64,
            "second_index": np.int64,
            "overlap": np.float32,
        }
    )


def serialize(record: PairRecord) -> bytes:
    return features().serialize_example(record._asdict())


def _parse(fields: Any) -> PairRecord:
    """Undoes `serialize`, given the example's feature map."""
    first, second, *texts = (fields[name].bytes_list.value[0] for name in PairRecord._fields[:5])
    scene, first_name, second_name = map(bytes.decode, texts)
    return PairRecord(
        first,
        second,
        scene,
        first_name,
        second_name,
        fields["first_index"].int64_list.value[0],
        fields["second_index"].int64_list.value[0],
        fields["overlap"].float_list.value[0],
    )


FORMAT = 1
MANIFEST, IMAGE_IDS = "part.json", "image_ids.txt"
CSV_HEADER = "first,second,overlap\n"
_NAME = "croco_pairs"


class Part(NamedTuple):
    """A folder and its `part.json`.

    Attributes:
        shards: The number of records in each file.
        digest: A hash of the images, in order.
        content: A hash of the source, wherever it lies.
        signature: A hash of everything that the part was made from.
        counts: Of what was dropped or is worth knowing.
        shots: Of consecutive frames: the number of records in each unbroken run.
        identity: `Source.identity`. Release 0.4.0 did not store this and the next.
        hold_out_scenes: The share that decided its split.
    """

    folder: Path
    scene: str
    shards: list[int]
    digest: str
    content: str
    signature: str
    settings: dict[str, Any]
    counts: Mapping[str, int] = {}
    shots: Sequence[int] = ()
    identity: str = ""
    hold_out_scenes: float | None = None

    @property
    def split(self) -> str:
        return self.settings.get("split", TRAIN)

    @classmethod
    def read(cls, folder: Path) -> "Part":
        stored = files.read_json(folder / MANIFEST)
        files.check_format(folder / MANIFEST, stored, FORMAT)
        return cls(folder, **{field: stored[field] for field in cls._fields[1:] if field in stored})


class WrittenShard(NamedTuple):
    length: int
    digest: str
    table: str  # Its rows of pairs.csv.
    counts: Mapping[str, int] = {}


def shard_path(folder: Path, index: int, count: int) -> Path:
    return records.shard_path(folder, _NAME, index, count)


def write_shard(path: Path, pairs: Iterable[PairRecord]) -> WrittenShard:
    digest, rows = hashlib.sha256(), []

    def serialized() -> Iterator[bytes]:
        for record in pairs:
            digest.update(record.first + record.second)
            overlap = "" if math.isnan(record.overlap) else f"{record.overlap:.4f}"
            rows.append(
                [
                    tables.escape_formula(record.first_name),
                    tables.escape_formula(record.second_name),
                    overlap,
                ]
            )
            yield serialize(record)

    records.write_shard(path, serialized())
    return WrittenShard(len(rows), digest.hexdigest(), tables.encode_csv(rows).decode())


def write_part_metadata(
    part: Part, written: list[WrittenShard], image_id: Callable[[str], int] | None
) -> None:
    """Writes what makes a folder of shards a TFDS dataset and a part."""
    description = "Co-visible image pairs. Read the images with SkipDecoding: they are JPEG."
    records.write_tfds_metadata(part.folder, _NAME, FORMAT, features(), description, part.shards)
    files.write_atomically(
        part.folder / "pairs.csv", CSV_HEADER + "".join(s.table for s in written)
    )
    if image_id:
        rows = (row for shard in written for row in csv.reader(io.StringIO(shard.table)))
        some = image_ids.sample(
            {name for row in rows for name in row[:2]}, str, image_ids.MOST_FILES
        )
        files.write_atomically(part.folder / IMAGE_IDS, image_ids.encode(map(image_id, some)))
    write_manifest(part)


def write_manifest(part: Part) -> None:
    stored = {field: value for field, value in part._asdict().items() if field != "folder"}
    files.write_json(part.folder / MANIFEST, {"format": FORMAT, **stored})


def shots_of(table: str) -> list[int]:
    """The lengths of the runs of rows in which each pair starts where the last one ended."""
    lengths, last = [], None
    for first, second, _ in csv.reader(io.StringIO(table)):
        lengths += [0] * (first != last)
        lengths[-1], last = lengths[-1] + 1, second
    return lengths


MARKER, PARTS, UNFINISHED = "dataset.json", "parts", "unfinished"


_PARTS_IDENTIFIED = 64  # Whose images' ids are read.


def part_name(place: str) -> str:
    """Returns the name of a source's training part."""
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(place.rpartition("#")[0] or place).name)
    return f"{slug[:60]}-{files.digest(place)[:8]}"


def read_parts(folder: Path, whole: bool = True) -> list[Part]:
    """Returns them in an order that does not depend on where the sources lay.

    Unless they must be `whole`, a part that lacks its `part.json` is passed over.
    """
    entries = files.list_folder(folder / PARTS) if (folder / PARTS).is_dir() else []
    found = filter(None, host.map_in_threads(functools.partial(_part_in, whole), entries))
    return sorted(found, key=lambda part: (part.scene, part.digest))


def _part_in(whole: bool, entry: Path) -> Part | None:
    try:
        return Part.read(entry)
    except (FileNotFoundError, NotADirectoryError):
        # A stray file, or a part whose upload `pairs` did not finish.
        if not whole or not entry.is_dir() or (entry.parents[1] / UNFINISHED).exists():
            return None
        raise InputError(
            f"{entry}: has no {MANIFEST}; copy it again, or delete that folder"
        ) from None


class PairDataset:
    """Random access to records, from any thread. It can be sent to worker processes.

    Attributes:
        fingerprint: Equal for datasets of the same images in the same order, wherever they lie.
        methods: By which its parts were made.
    """

    def __init__(self, folder: Path, found: list[Part], split: str = splits.ALL):
        lengths = {
            shard_path(part.folder, index, len(part.shards)): length
            for part in found
            for index, length in enumerate(part.shards)
            if length
        }
        if not lengths:
            raise InputError(f"{folder}: holds no pairs")
        host.map_in_threads(records.require_shard, lengths)
        self.path, self.split, self._parts, self.has_validation = str(folder), split, found, False
        self._shards = records.ExampleReader({str(p): n for p, n in lengths.items()}, self.path)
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
        files.check_format(folder / MARKER, files.read_json(folder / MARKER), FORMAT)
        if (folder / UNFINISHED).exists():
            raise InputError(
                f"{folder}: `croco-jax pairs` has not finished here; run it again, or delete "
                f"{folder / UNFINISHED} to use the pairs made so far"
            )
        found = read_parts(folder)

        def members(name: str) -> list[Part]:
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

        def of_stretch(part: Part) -> int:
            if part.content.startswith("rooms:"):
                return image_ids.name_id(part.scene)
            held_out = part.settings.get("hold_out_frames")
            stretch = part.settings.get("frames"), held_out, held_out and part.split
            return image_ids.name_id(part.content, *stretch)

        def listed(part: Part) -> set[int]:
            with contextlib.suppress(FileNotFoundError):
                return image_ids.decode((part.folder / IMAGE_IDS).read_text())
            return set()

        def of_record(index: int) -> set[int]:
            with contextlib.suppress(InputError):  # Training names a damaged record.
                return set(map(image_ids.image_id, self[index][:2]))
            return set()

        some = image_ids.sample(self._parts, lambda part: part.content, _PARTS_IDENTIFIED)
        records = evenly_spaced(range(len(self)), image_ids.MOST_RECORDS)
        found = *host.map_in_threads(listed, some), *host.map_in_threads(of_record, records)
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
        return list(map(_parse, self._shards.read(start, stop)))


class StrideCurriculum(NamedTuple):
    """The longest gap starts at 1, and grows by `growth` after each `every` steps, to `most`."""

    every: int
    growth: int
    most: int | None

    def longest(self, step: int) -> int:
        gap = 1 + step // self.every * self.growth
        return min(gap, self.most or gap)


class StridedPairs:
    """A dataset of consecutive frames, whose records are decided by the step that reads them."""

    def __init__(self, dataset: PairDataset, curriculum: StrideCurriculum, path: str):
        if dataset.methods != {"consecutive"}:
            raise InputError(
                f"{path}: task.stride_every needs every frame of the footage; make the dataset "
                "with `croco-jax pairs --method=consecutive`"
            )
        self._dataset, self._curriculum, self.fingerprint = dataset, curriculum, dataset.fingerprint
        self.path, self.split, self.image_ids = dataset.path, dataset.split, dataset.image_ids
        self.has_validation = dataset.has_validation

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int | slice) -> Any:
        return self._dataset[index]

    def at_step(self, index: int, step: int, rng: np.random.Generator) -> PairRecord:
        """From record `index` on, as far as its shot allows, with a gap that is uniform."""
        start, stop = self._dataset.shot_around(index)
        gap = 1 + int(rng.integers(min(self._curriculum.longest(step), stop - start)))
        index = min(index, stop - gap)
        first = self._dataset[index]
        last = self._dataset[index + gap - 1] if gap > 1 else first
        return first._replace(
            second=last.second, second_name=last.second_name, second_index=last.second_index
        )
