"""A packed dataset: `packed.json`, and for each kind a TFDS dataset with an index."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import files, pools
from croco_jax.data import shards
from croco_jax.data.labelled import stored
from croco_jax.data.labelled.collection import Collection, Entry
from croco_jax.errors import InputError
from croco_jax.geometry.cameras import Camera

FORMAT = 1
MARKER, INDEX, TFDS_NAME = "packed.json", "index.json", "croco_labelled"


def _row(entry: Entry) -> list[Any]:
    row: list[Any] = [entry.name, entry.splits, entry.group]
    if frame := entry.view:
        pose = None if frame.cam_from_world is None else frame.cam_from_world.tolist()
        row.append([frame.sequence, frame.index, frame.camera, pose])
    return row


def _posed(entry: Entry, sequence: str, number: int, camera: list[float], pose: Any) -> Entry:
    return entry.posed(sequence, number, Camera(*camera), None if pose is None else np.array(pose))


def write_index(
    folder: Path, collection: Collection, fields: stored.Fields, lengths: list[int], stamp: str
) -> None:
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


def read(root: Path, kind: str) -> Collection | None:
    marker, folder = files.read_json(root / MARKER), root / kind
    files.check_format(root / MARKER, marker, FORMAT)
    if kind not in marker["kinds"]:
        return None
    if not (folder / INDEX).exists():
        raise InputError(f"{folder}: `croco-jax pack` has not finished here; run it again")
    index = files.read_json(folder / INDEX)
    files.check_format(folder / INDEX, index, FORMAT)
    paths = [
        shards.path(folder, TFDS_NAME, n, len(index["shards"])) for n in range(len(index["shards"]))
    ]
    pools.for_each(shards.require, paths)
    records = stored.Records(dict(zip(map(str, paths), index["shards"], strict=True)))
    entries = []
    for n, (name, splits, group, *view) in enumerate(index["entries"]):
        entry = Entry(name, tuple(splits), stored.read, (records, index["fields"], n), group)
        entries.append(_posed(entry, *view[0]) if view else entry)
    found = Collection(kind, index["layout"], entries, index["fingerprint"], index["classes"])
    if camera := index.get("camera"):
        found = found._replace(camera=(Camera(*camera[0]), tuple(camera[1])))
    return found._replace(depth_scales=[1])
