"""Images with a class: a folder for each, or a prepared TFDS dataset."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import files
from croco_jax.data.labelled import stored
from croco_jax.data.labelled.collection import (
    TRAIN,
    Collection,
    Entry,
    Raw,
    fingerprint,
    split_named,
    spread,
)
from croco_jax.data.readers.folder import IMAGE, Folder
from croco_jax.errors import InputError

TFDS_INFO = "dataset_info.json"


def _read(root: Path, name: str, number: int) -> Raw:
    return {"first": root / name, "class": np.int64(number)}


def read(folder: Folder) -> Iterator[Collection]:
    """`<class>/...` or `<split>/<class>/...`."""
    found = []
    for m in folder.matches(f"[^/]+{IMAGE}"):
        above = m["top"].split("/")[:-1]
        split = split_named(above[0]) if above else None
        if len(above) > bool(split):  # ImageNet's test images have no class.
            found.append((m[0], split, above[bool(split)]))
    if any(split for _, split, _ in found):
        found = [(name, split, label) for name, split, label in found if split]
    classes = sorted({label for _, _, label in found})
    numbers = {label: number for number, label in enumerate(classes)}
    # ImageNet has a million of these, so they share what they can.
    splits = {split: (split or TRAIN,) for _, split, _ in found}
    entries = [
        Entry(n, splits[s], _read, (folder.root, n, numbers[label])) for n, s, label in found
    ]
    if entries:
        digest = fingerprint(entries, (folder.root / entry.name for entry in spread(entries, 500)))
        yield Collection("classes", "a folder a class", entries, digest, classes)


def _read_record(records: stored.Records, image: str, label: str, index: int) -> Raw:
    fields = records[index]
    return {
        "first": fields[image].bytes_list.value[0],
        "class": np.int64(fields[label].int64_list.value[0]),
    }


def tfds_folder(name: str) -> Path | None:
    """Where TFDS has prepared the dataset of this name. It downloads nothing."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        return None
    from tensorflow_datasets.core import read_only_builder, registered

    try:
        return files.any_path(str(read_only_builder.builder_from_files(name).data_path))
    except (registered.DatasetNotFoundError, ValueError):
        return None


def read_tfds(path: Path) -> Collection:
    import tensorflow_datasets as tfds

    info: Any = tfds.builder_from_directory(str(path)).info
    if getattr(info.file_format, "value", None) != "array_record":
        raise InputError(f"{path}: prepare it with `tfds build --file_format=array_record`")
    image, label = info.supervised_keys or ("image", "label")
    kinds = {image: tfds.features.Image, label: tfds.features.ClassLabel}
    if not all(
        key in info.features and isinstance(info.features[key], k) for key, k in kinds.items()
    ):
        raise InputError(f"{path}: has no image '{image}' with a class '{label}'")
    entries = []
    for name, split in info.splits.items():
        lengths = dict(zip(map(str, split.filepaths), split.shard_lengths, strict=True))
        records, splits = stored.Records(lengths), (split_named(name) or name.lower(),)
        if split.num_examples and _read_record(records, image, label, 0)["class"] >= 0:
            entries += [
                Entry(f"{name}#{n}", splits, _read_record, (records, image, label, n))
                for n in range(split.num_examples)
            ]
    digest = files.digest([info.full_name, {n: s.num_examples for n, s in info.splits.items()}])
    return Collection("classes", f"TFDS {info.name}", entries, digest, info.features[label].names)
