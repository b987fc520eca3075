"""The format of a packed dataset, which `croco-jax pack` writes.

The folder holds `packed.json` and, for each kind of example, a TFDS dataset with an `index.json`
that lists the entries. Packing is lossless: JPEG and PNG images keep their bytes, and labels are
compressed with zlib.
"""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.data.records import ExampleReader, require_shard, shard_path
from croco_jax.data.samples import VIEWS, Collection, Entry, Raw, Sample, decode_sample
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files, host

Fields = dict[str, tuple[str, list[int | None]]]  # The dtype and shape of each field of a sample.

FORMAT = 1
MARKER, INDEX, TFDS_NAME = "packed.json", "index.json", "croco_labelled"
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"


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
        example[view] = original if keeps_bytes else images.encode_png(example[view])
    return features.serialize_example({"name": name, **example})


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


def _posed(entry: Entry, sequence: str, number: int, camera: list[float], pose: Any) -> Entry:
    return entry.posed(sequence, number, Camera(*camera), None if pose is None else np.array(pose))


def write_index(
    folder: Path, collection: Collection, fields: Fields, lengths: list[int], stamp: str
) -> None:
    """Writes the `index.json` of one kind of example.

    Args:
        folder: The folder of that kind's shards.
        collection: The examples, in the order of the records.
        fields: The dtype and shape of each field.
        lengths: The number of records in each shard.
        stamp: A hash of the source files, by which packing again can tell that nothing has changed.
    """
    index = {
        "format": FORMAT,
        "layout": collection.layout,
        "fingerprint": collection.fingerprint,
        "stamp": stamp,
        "classes": list(collection.classes),
        "camera": collection.camera,
        "fields": fields,
        "shards": lengths,
        "entries": [_row(entry) for entry in collection.entries],
    }
    files.write_atomically(folder / INDEX, json.dumps(index))


def read_collection(root: Path, kind: str) -> Collection | None:
    """Returns the examples of `kind` in the packed dataset `root`, or None if it has none."""
    marker, folder = files.read_json(root / MARKER), root / kind
    files.check_format(root / MARKER, marker, FORMAT)
    if kind not in marker["kinds"]:
        return None
    if not (folder / INDEX).exists():
        raise InputError(f"{folder}: `croco-jax pack` has not finished here; run it again")
    index = files.read_json(folder / INDEX)
    files.check_format(folder / INDEX, index, FORMAT)
    paths = [
        shard_path(folder, TFDS_NAME, n, len(index["shards"])) for n in range(len(index["shards"]))
    ]
    host.map_in_threads(require_shard, paths)
    records = ExampleReader(dict(zip(map(str, paths), index["shards"], strict=True)), str(folder))
    entries = []
    for n, (name, splits, group, *view) in enumerate(index["entries"]):
        entry = Entry(name, tuple(splits), read_sample, (records, index["fields"], n), group)
        entries.append(_posed(entry, *view[0]) if view else entry)
    collection = Collection(kind, index["layout"], entries, index["fingerprint"], index["classes"])
    if camera := index.get("camera"):
        collection = collection._replace(camera=(Camera(*camera[0]), tuple(camera[1])))
    return collection._replace(depth_scales=[1])
