"""The format of a packed dataset, which `croco-jax pack` writes.

The folder holds `packed.json` and, for each kind of example, a TFDS dataset with an `index.json`
that lists the entries and the checksums of the other files. Packing is lossless: JPEG and PNG
images keep their bytes, and labels are compressed with zlib. `packed_footage.py` has the entries of
stereo footage.
"""

import functools
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic

from croco_jax.data.records import ExampleReader, require_shard, shard_path
from croco_jax.data.samples import KINDS, VIEWS, Collection, Entry, Raw, Sample, decode_sample
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files, host

Fields = dict[str, tuple[str, list[int | None]]]  # The dtype and shape of each field of a sample.

FORMAT = 1
MARKER, INDEX, TFDS_NAME = "packed.json", "index.json", "croco_labelled"
FOOTAGE = "footage"  # The kind of stereo footage, which has no labels.
ALL_KINDS = (*KINDS, FOOTAGE)
REMEDY = "run the same `croco-jax pack` command again"
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"


class _JsonFile(pydantic.BaseModel):
    """The content of one of a packed dataset's JSON files."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file `path`, and raises `DamagedFileError` if it is missing or damaged."""
        if not path.exists():
            raise DamagedFileError(f"{path}: is missing; {REMEDY}")
        stored = files.read_record(path, REMEDY)
        if isinstance(stored.setdefault("format", None), int) and stored["format"] > FORMAT:
            files.check_format(path, stored, FORMAT)
        try:
            return cls.model_validate(stored)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"][:1]))
            raise DamagedFileError(
                f"{path}: is damaged ({key}: {first['msg']}); {REMEDY}"
            ) from error

    def write(self, path: Path) -> None:
        """Writes the file `path`, with a checksum."""
        files.write_atomically(path, json.dumps(files.with_checksum(self.model_dump())))


class Marker(_JsonFile):
    """The content of `packed.json`: the `kinds` of example whose packing has begun."""

    kinds: list[str]


class Index(_JsonFile):
    """What the `index.json` of every kind of example holds.

    Attributes:
        layout: The name of the source's layout.
        fingerprint: A hash of the source's content, by which other data is told apart.
        stamp: A hash of the source files, by which packing again can tell that nothing has changed.
        shards: The number of records in each shard.
        checksums: The `files.checksum` of each other file of the kind. Release 0.4.0 stored none.
    """

    layout: str
    fingerprint: str
    stamp: str
    shards: list[pydantic.PositiveInt]
    checksums: dict[str, str] = {}

    def shard_paths(self, folder: Path) -> list[Path]:
        """Returns the paths of the shards, given the kind's `folder`."""
        return [shard_path(folder, TFDS_NAME, n, len(self.shards)) for n in range(len(self.shards))]

    def open_records(self, folder: Path) -> ExampleReader:
        """Returns the records of the shards in `folder`, and refuses it if one is missing."""
        paths = self.shard_paths(folder)
        host.map_in_threads(functools.partial(require_shard, remedy=REMEDY), paths)
        lengths = dict(zip(map(str, paths), self.shards, strict=True))
        return ExampleReader(lengths, str(folder), REMEDY)


_Row = tuple[str, tuple[str, ...], str]  # An entry's name, splits and group.
# With the sequence, frame number, intrinsics and pose of its view.
_PosedRow = tuple[str, tuple[str, ...], str, tuple[str, int, Camera, list[list[float]] | None]]


class LabelledIndex(Index):
    """The index of a labelled kind: a `Collection`, with the `fields` of its samples."""

    classes: list[str]
    camera: tuple[Camera, tuple[int, int]] | None = None
    fields: Fields
    entries: list[_Row | _PosedRow]

    @pydantic.model_validator(mode="after")
    def _has_an_entry_for_each_record(self) -> Self:
        if len(self.entries) != sum(self.shards):
            raise ValueError("its entries are not as many as its records")
        return self


def kinds_in(root: Path, more: Sequence[str] = ()) -> list[str]:
    """Returns the kinds, of ours and `more`, that have shards, whatever `packed.json` says."""
    kinds = list(dict.fromkeys([*ALL_KINDS, *more]))

    def has_shards(kind: str) -> bool:
        folder = root / kind
        if not folder.is_dir() or not any((folder / n).exists() for n in (INDEX, "features.json")):
            return False  # Listing a folder of images would take long.
        return any(path.name.startswith(TFDS_NAME) for path in folder.iterdir())

    found = host.map_in_threads(has_shards, kinds)
    return [kind for kind, is_there in zip(kinds, found, strict=True) if is_there]


def is_packed(root: Path) -> bool:
    """Tells whether the folder `root` is a packed dataset, even one that has lost `packed.json`."""
    return (root / MARKER).is_file() or bool(kinds_in(root))


def has_kind(root: Path, kind: str) -> bool:
    """Tells whether the packed dataset `root` has `kind`, and refuses it if that is unfinished."""
    if kind not in Marker.read(root / MARKER).kinds:
        return False
    if not (root / kind / INDEX).exists():
        raise InputError(
            f"{root / kind / INDEX}: is missing, so `croco-jax pack` has not finished here; run it "
            "again"
        )
    return True


def fields_of(sample: Sample) -> Fields:
    """Returns the dtype and shape of each field of `sample`, with None for height and width."""
    return {
        name: (array.dtype.name, [None, None, *array.shape[2:]] if array.ndim else [])
        for name, array in sample.items()
    }


def features(fields: Fields) -> Any:
    """Returns the TFDS features of samples with these `fields`, plus a "name"."""
    import tensorflow_datasets as tfds

    def feature(name: str, dtype: str, shape: list[int | None]) -> Any:
        if name in VIEWS:
            return tfds.features.Image(shape=(None, None, 3))
        return tfds.features.Tensor(
            shape=tuple(shape), dtype=np.dtype(dtype).type, encoding="zlib" if shape else "none"
        )

    maps = {name: feature(name, *form) for name, form in fields.items()}
    return tfds.features.FeaturesDict({"name": tfds.features.Text(), **maps})


def serialize(features: Any, name: str, raw: Raw) -> bytes:
    """Returns the sample `raw`, called `name`, as a serialised TFDS example with `features`."""
    example: dict[str, Any] = decode_sample(name, raw)
    for view in example.keys() & VIEWS:
        original = raw[view].read_bytes() if isinstance(raw[view], Path) else raw[view]
        keeps_bytes = isinstance(original, bytes) and original.startswith((_JPEG, _PNG))
        if keeps_bytes and original.startswith(_PNG) and original[24:26] == b"\x10\0":
            keeps_bytes = False  # It is 16-bit grey, whose scale only its folder tells.
        example[view] = original if keeps_bytes else images.encode_png(example[view])
    return features.serialize_example({"name": files.printable(name), **example})


def _inflate(content: bytes, dtype: str, shape: list[int]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(content), dtype).reshape(shape)


def read_sample(records: ExampleReader, fields: Fields, index: int) -> Raw:
    """Reads the sample with these `fields` at `index` in `records`, without decoding it."""
    stored, raw = records[index], {}
    for name, (dtype, shape) in fields.items():
        if name in VIEWS:
            raw[name] = stored[name].bytes_list.value[0]
        elif shape:
            content, sides = stored[f"{name}/value"].bytes_list, stored[f"{name}/shape"].int64_list
            raw[name] = functools.partial(_inflate, content.value[0], dtype, list(sides.value))
        else:
            raw[name] = np.int64(stored[name].int64_list.value[0])
    return raw


def _row(entry: Entry) -> list[Any]:
    row: list[Any] = [entry.name, entry.splits, entry.group]
    if frame := entry.view:
        pose = None if frame.cam_from_world is None else frame.cam_from_world.tolist()
        row.append([frame.sequence, frame.index, frame.camera, pose])
    return row


def _posed(entry: Entry, sequence: str, number: int, camera: Camera, pose: Any) -> Entry:
    return entry.posed(sequence, number, camera, None if pose is None else np.array(pose))


def describe(collection: Collection, fields: Fields) -> dict[str, Any]:
    """Returns what `LabelledIndex` adds to `Index`, for a `collection` with these `fields`."""
    return {
        "classes": list(collection.classes),
        "camera": collection.camera,
        "fields": fields,
        "entries": [_row(entry) for entry in collection.entries],
    }


def read_collection(root: Path, kind: str) -> Collection | None:
    """Returns the examples of `kind` in the packed dataset `root`, or None if it has none."""
    if not has_kind(root, kind):
        return None
    index = LabelledIndex.read(root / kind / INDEX)
    records, entries = index.open_records(root / kind), []
    for n, row in enumerate(index.entries):
        entry = Entry(row[0], row[1], read_sample, (records, index.fields, n), row[2])
        entries.append(_posed(entry, *row[3]) if len(row) == 4 else entry)
    collection = Collection(kind, index.layout, entries, index.fingerprint, index.classes)
    return collection._replace(camera=index.camera, depth_scales=[1])
