"""Pair datasets for pre-training: their stored format, and reading them.

A dataset is a folder with `dataset.json` and `parts/`. Each part is a TFDS dataset of its own, made
from one source, with the manifest `part.json` and the table `pairs.csv`. `PairDataset` reads all
parts as one sequence, and `StridedPairs` adds the frame-stride curriculum for raw video.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from croco_jax.data import image_ids, records, splits
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TRAIN
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.formats import tables
from croco_jax.utils import files, host

_log = logging.getLogger(__name__)

FORMAT = 1
MARKER, PARTS, UNFINISHED = "dataset.json", "parts", "unfinished"  # In a dataset's folder.
MANIFEST, TABLE, IMAGE_IDS = "part.json", "pairs.csv", "image_ids.txt"  # In a part's folder.
CSV_HEADER = "first,second,overlap\n"
REMEDY = "run the `croco-jax pairs` command that made it again, or copy it again"
_TFDS_NAME = "croco_pairs"
_RECORDS_PER_READ = 256
_MAX_PARTS_WITH_IDS = 64  # The stored image ids of at most this many parts are read.


class PairRecord(NamedTuple):
    """One stored pair of images.

    Attributes:
        first: The first image, as JPEG.
        second: The second image, as JPEG.
        scene: The name of the scene that both show.
        first_name: The first image's name in its source.
        second_name: The second image's name in its source.
        first_index: The first image's frame number.
        second_index: The second image's frame number.
        overlap: Their co-visibility from 0 to 1, or NaN if it is unknown.
    """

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
    """Returns the TFDS features of a `PairRecord`."""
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
    """Returns `record` as a serialised TFDS example."""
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


class Part(NamedTuple):
    """One part of a pair dataset: its folder, and the content of its manifest `part.json`.

    Attributes:
        folder: The part's folder.
        scene: The name of the scene that it was made from.
        shards: The number of records in each shard.
        digest: A hash of the stored images, in order.
        content: A hash of the source, which does not depend on its location.
        signature: A hash of everything that the part was made from.
        settings: The settings that it was made with.
        counts: Statistics for the summary, such as how many pairs were dropped and why.
        shots: For consecutive frames, the number of records in each unbroken run.
        identity: The source's `identity`. Release 0.4.0 did not store it.
        hold_out_scenes: The fraction of held-out scenes that decided its split. Release 0.4.0 did
            not store it.
        checksums: The checksum of each of its other files, by name. Release 0.4.0 stored none.
    """

    folder: Path
    scene: str
    shards: list[pydantic.NonNegativeInt]
    digest: str
    content: str
    signature: str
    settings: dict[str, Any]
    counts: Mapping[str, int] = {}
    shots: Sequence[pydantic.PositiveInt] = ()
    identity: str = ""
    hold_out_scenes: float | None = None
    checksums: Mapping[str, str] = {}

    @property
    def split(self) -> str:
        """Returns the name of the split that all the part's pairs are in."""
        return self.settings.get("split", TRAIN)

    @classmethod
    def read(cls, folder: Path) -> "Part":
        """Reads the manifest of the part in `folder`.

        Raises:
            FileNotFoundError: If there is none.
            DamagedFileError: If it fails its checksum, or does not describe a part.
        """
        path = folder / MANIFEST
        stored = files.read_record(path, REMEDY)
        if isinstance(version := stored.pop("format", None), int):
            files.check_format(path, {"format": version}, FORMAT)
        try:
            part = _PART_TYPE.validate_python(stored | {"folder": Path()})
            if not isinstance(version, int):
                problem = "format: Field required"
            elif not isinstance(part.split, str):
                problem = "settings.split: Input should be a valid string"
            elif part.shots and sum(part.shots) != sum(part.shards):
                problem = "shots: Their sum should be that of shards"
            else:
                return part._replace(folder=folder)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise DamagedFileError(f"{path}: is damaged ({problem}); {REMEDY}")

    def shard_lengths(self) -> dict[Path, int]:
        """Returns the number of records in each shard, by the shard's path."""
        count = len(self.shards)
        return {shard_path(self.folder, n, count): size for n, size in enumerate(self.shards)}

    def read_file(self, name: str) -> bytes:
        """Returns the content of the part's small file `name`, or raises a `DamagedFileError`."""
        if name in self.checksums:
            records.require_intact(self.folder, {name: self.checksums[name]}, REMEDY)
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError as error:
            raise DamagedFileError(f"{self.folder / name}: is missing; {REMEDY}") from error

    def image_ids(self) -> set[int]:
        """Returns the stored ids of source images, if any, or raises a `DamagedFileError`."""
        path = self.folder / IMAGE_IDS
        if not (IMAGE_IDS in self.checksums if self.checksums else path.exists()):
            return set()
        content = self.read_file(IMAGE_IDS)
        try:
            return image_ids.decode(content.decode())
        except ValueError as error:
            raise DamagedFileError(f"{path}: is damaged ({error}); {REMEDY}") from error

    def verify(self) -> None:
        """Raises a `DamagedFileError` if one of the part's files is damaged or missing."""
        if self.checksums:
            records.require_intact(self.folder, self.checksums, REMEDY)
        else:
            _verify_by_reading(self)


_PART_TYPE = pydantic.TypeAdapter(Part)


def _verify_by_reading(part: Part) -> None:
    """Checks a part that has no checksums against its records, which have their own."""
    digests, rows = [], []
    for path, length in part.shard_lengths().items():
        reader, digest = (
            records.ExampleReader({str(path): length}, str(path), REMEDY),
            hashlib.sha256(),
        )
        for start in range(0, length, _RECORDS_PER_READ):
            for record in map(_parse, reader.read(start, min(length, start + _RECORDS_PER_READ))):
                digest.update(record.first + record.second)
                rows.append(_row(record))
        digests.append(digest.hexdigest())
    if files.digest(digests) != part.digest:
        raise DamagedFileError(f"{part.folder}: its records do not match {MANIFEST}; {REMEDY}")
    table = part.read_file(TABLE).decode(errors="replace").removeprefix(CSV_HEADER)
    listed = list(tables.decode_csv(table))
    if len(listed) != len(rows) or not all(map(_same_row, listed, rows)):
        raise DamagedFileError(f"{part.folder / TABLE}: does not match the records; {REMEDY}")
    for name in records.TFDS_METADATA:
        files.checked(part.folder / name, _json_or_none(part.read_file(name)), REMEDY)
    part.image_ids()


def _json_or_none(content: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(content)
    return None


def _row(record: PairRecord) -> list[str]:
    """Returns the row of `pairs.csv` for `record`."""
    overlap = "" if math.isnan(record.overlap) else f"{record.overlap:.4f}"
    return [*map(tables.escape_formula, (record.first_name, record.second_name)), overlap]


def _same_row(listed: list[str], row: list[str]) -> bool:
    """Compares a row of `pairs.csv` with that of a stored record, whose overlap is float32."""
    with contextlib.suppress(ValueError):
        first, second, overlap = listed
        names = [tables.escape_formula(first), tables.escape_formula(second)]
        return names == row[:2] and abs(float(overlap or -1) - float(row[2] or -1)) < 2e-4
    return False


class WrittenShard(NamedTuple):
    """The summary of a shard that has been written.

    Attributes:
        length: The number of records.
        digest: A hash of the images, in order.
        table: The shard's rows of `pairs.csv`.
        counts: The shard's contribution to `Part.counts`.
    """

    length: int
    digest: str
    table: str
    counts: Mapping[str, int] = {}


def shard_path(folder: Path, index: int, count: int) -> Path:
    """Returns the path of shard `index` of `count`, in a part's `folder`."""
    return records.shard_path(folder, _TFDS_NAME, index, count)


def _with_printable_names(record: PairRecord) -> PairRecord:
    """Replaces the bytes of file names that are not UTF-8, which TFDS's text cannot hold."""
    scene, first, second = map(files.printable, record[2:5])
    return record._replace(scene=scene, first_name=first, second_name=second)


def write_shard(path: Path, pairs: Iterable[PairRecord]) -> WrittenShard:
    """Writes `pairs` to the shard `path`, and returns its summary."""
    digest, rows = hashlib.sha256(), []

    def serialized() -> Iterator[bytes]:
        for record in map(_with_printable_names, pairs):
            digest.update(record.first + record.second)
            rows.append(_row(record))
            yield serialize(record)

    records.write_shard(path, serialized())
    return WrittenShard(len(rows), digest.hexdigest(), tables.encode_csv(rows).decode())


def write_part_metadata(
    part: Part, written: list[WrittenShard], image_id: Callable[[str], int] | None
) -> Part:
    """Writes the files that make a folder of shards a TFDS dataset and a part, the manifest last.

    Args:
        part: The part, whose folder holds the shards.
        written: The summary of each shard, in order.
        image_id: Returns the id of a source image, given its name. If None, no ids are stored.

    Returns:
        The part with its checksums.
    """
    description = "Co-visible image pairs. Read the images with SkipDecoding: they are JPEG."
    records.write_tfds_metadata(
        part.folder, _TFDS_NAME, FORMAT, features(), description, part.shards
    )
    files.write_atomically(part.folder / TABLE, CSV_HEADER + "".join(s.table for s in written))
    if image_id:
        rows = (row for shard in written for row in tables.decode_csv(shard.table))
        subset = image_ids.sample(
            {name for row in rows for name in row[:2]}, str, image_ids.MAX_FILES
        )
        files.write_atomically(part.folder / IMAGE_IDS, image_ids.encode(map(image_id, subset)))
    part = with_checksums(part)
    write_manifest(part)
    return part


def with_checksums(part: Part) -> Part:
    """Returns `part` with the checksums that its files have at present."""
    names = [*(path.name for path in part.shard_lengths()), *records.TFDS_METADATA, TABLE]
    names += [IMAGE_IDS] if (part.folder / IMAGE_IDS).exists() else []
    return part._replace(checksums={name: files.checksum(part.folder / name) for name in names})


def write_manifest(part: Part) -> None:
    """Writes the `part.json` of `part`."""
    stored = {field: value for field, value in part._asdict().items() if field != "folder"}
    files.write_record(part.folder / MANIFEST, {"format": FORMAT, **stored})


def shots_of(table: str) -> list[int]:
    """Returns the length of each unbroken run of consecutive frames in a `table` of pairs.

    The table has rows of `pairs.csv`. Within a run, each pair starts where the previous one ended.
    """
    lengths, previous = [], None
    for first, second, _ in tables.decode_csv(table):
        if first != previous:
            lengths.append(0)
        lengths[-1] += 1
        previous = second
    return lengths


def part_name(place: str) -> str:
    """Returns the folder name of the training part of the source at `place`."""
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(place.rpartition("#")[0] or place).name)
    return f"{slug[:60]}-{files.digest(place)[:8]}"


def survey_parts(folder: Path) -> tuple[list[Part], dict[Path, DamagedFileError]]:
    """Reads the manifests of all parts of the dataset in `folder`.

    Returns:
        The parts, in an order that does not depend on their sources' paths; and for each folder
        whose manifest is damaged or missing, the error that says so.
    """
    entries = files.list_folder(folder / PARTS) if (folder / PARTS).is_dir() else []
    found = dict(zip(entries, host.map_in_threads(read_part, entries), strict=True))
    parts = (part for part in found.values() if isinstance(part, Part))
    errors = {entry: e for entry, e in found.items() if isinstance(e, DamagedFileError)}
    return sorted(parts, key=lambda part: (part.scene, part.digest)), errors


def read_part(entry: Path) -> Part | DamagedFileError | None:
    """Returns the part in the folder `entry`, its manifest's error, or None if it is no folder."""
    try:
        return Part.read(entry)
    except DamagedFileError as error:
        return error
    except (FileNotFoundError, NotADirectoryError):
        if not entry.is_dir():
            return None
        return DamagedFileError(f"{entry}: has no {MANIFEST}; {REMEDY}, or delete that folder")


def read_parts(folder: Path) -> list[Part]:
    """Returns the parts of the dataset in `folder`, in order. A damaged manifest is an error."""
    parts, errors = survey_parts(folder)
    if errors:
        raise next(iter(errors.values()))
    return parts


class PairDataset:
    """One split of a pair dataset, as a sequence of `PairRecord`s.

    Any thread may read it, and it can be sent to loader processes.

    Args:
        folder: The dataset's folder, on disk or in a bucket.
        parts: The parts to read, in order.
        split: The name of the split that they form.

    Attributes:
        fingerprint: A hash of the images in their order, which does not depend on their location.
        methods: The values of `pairs --method` that the parts were made with.
    """

    def __init__(self, folder: Path, parts: list[Part], split: str = splits.ALL):
        lengths = {path: n for part in parts for path, n in part.shard_lengths().items() if n}
        if not lengths:
            raise InputError(f"{folder}: holds no pairs")
        host.map_in_threads(functools.partial(records.require_shard, remedy=REMEDY), lengths)
        self.path, self.split, self._parts, self.has_validation = str(folder), split, parts, False
        self._shards = records.ExampleReader(
            {str(p): n for p, n in lengths.items()}, self.path, REMEDY
        )
        self.fingerprint = files.digest([part.digest for part in parts])
        self.methods = {part.settings.get("method", "mined") for part in parts}
        runs = (length for part in parts for length in part.shots or [sum(part.shards)])
        self._shots = [0, *itertools.accumulate(runs)]

    @classmethod
    def open(cls, path: str | Path, split: str | None = None, use: str = TRAIN) -> "PairDataset":
        """Opens `split` of the dataset at `path`, or else the default split for `use`."""
        folder = files.any_path(path)
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder")
        if not (folder / MARKER).is_file():
            raise InputError(
                f"{folder}: is not a pair dataset (it has no {MARKER}); make one with "
                "`croco-jax pairs SOURCE --out=DIR`"
            )
        files.check_format(folder / MARKER, files.read_record(folder / MARKER, REMEDY), FORMAT)
        if (folder / UNFINISHED).exists():
            raise InputError(
                f"{folder}: `croco-jax pairs` has not finished here; run it again, or delete "
                f"{folder / UNFINISHED} to use the pairs made so far"
            )
        parts = read_parts(folder)

        def members(name: str) -> list[Part]:
            wanted = splits.split_named(name) or name.lower()
            return [part for part in parts if wanted in (part.split, splits.ALL)]

        if not parts:
            raise InputError(f"{folder}: holds no pairs")
        known = (part.split for part in parts)
        name, chosen = splits.select(str(folder), members, known, split, use, otherwise=TRAIN)
        dataset = cls(folder, chosen, name)
        dataset.has_validation = bool(members(splits.VALIDATION))
        return dataset

    def image_ids(self) -> set[int]:
        """Returns ids of each part's range of source frames, and of a sample of source images.

        Parts from release 0.4.0 have no list of source images, so some stored images are hashed
        too.
        """

        def range_id(part: Part) -> int:
            if part.content.startswith("rooms:"):
                return image_ids.name_id(part.scene)
            held_out = part.settings.get("hold_out_frames")
            frame_range = part.settings.get("frames"), held_out, held_out and part.split
            return image_ids.name_id(part.content, *frame_range)

        def stored_ids(part: Part) -> set[int]:
            try:
                return part.image_ids()
            except DamagedFileError as error:  # The other ids still tell most overlaps.
                _log.warning(f"Left out {error}")
                return set()

        def record_ids(index: int) -> set[int]:
            with contextlib.suppress(DamagedFileError):  # Training reports a damaged record.
                return set(map(image_ids.image_id, self[index][:2]))
            return set()

        parts = image_ids.sample(self._parts, lambda part: part.content, _MAX_PARTS_WITH_IDS)
        indices = evenly_spaced(range(len(self)), image_ids.MAX_RECORDS)
        ids = *host.map_in_threads(stored_ids, parts), *host.map_in_threads(record_ids, indices)
        return set(map(range_id, self._parts)).union(*ids)

    def shot_around(self, index: int) -> tuple[int, int]:
        """Returns the start and the exclusive end of the unbroken run that holds record `index`."""
        number = bisect.bisect_right(self._shots, index)
        return self._shots[number - 1], self._shots[number]

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: int | slice) -> Any:
        """Returns a record or, for a slice, a list of them, which a bucket sends in one request."""
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        start, stop, _ = index.indices(len(self))
        return list(map(_parse, self._shards.read(start, stop)))


class StrideCurriculum(NamedTuple):
    """A schedule for the longest gap between the two frames of a pair, which starts at 1.

    Attributes:
        every: The number of steps after which the gap grows.
        growth: The number of frames by which it grows.
        max_gap: Its limit in frames, or None.
    """

    every: int
    growth: int
    max_gap: int | None

    def longest(self, step: int) -> int:
        """Returns the longest gap, in frames, at training step `step`."""
        gap = 1 + step // self.every * self.growth
        return min(gap, self.max_gap or gap)


class StridedPairs:
    """A dataset of consecutive video frames, paired at gaps that grow during training.

    Args:
        dataset: Pairs of consecutive frames, made with `pairs --method=consecutive`.
        curriculum: The schedule of the longest gap.
        path: Names the dataset in error messages.
    """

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
        """Returns a pair that starts at record `index`, with a gap that `rng` draws uniformly.

        The gap is at most the curriculum's at `step`. A pair never crosses a cut: near the end of a
        shot, it starts earlier.
        """
        start, stop = self._dataset.shot_around(index)
        gap = 1 + int(rng.integers(min(self._curriculum.longest(step), stop - start)))
        index = min(index, stop - gap)
        first = self._dataset[index]
        last = self._dataset[index + gap - 1] if gap > 1 else first
        return first._replace(
            second=last.second, second_name=last.second_name, second_index=last.second_index
        )
