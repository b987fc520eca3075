"""The reader of classification datasets: one folder per class, or a prepared TFDS dataset."""

import collections
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.data.readers.folder import IMAGE, Folder
from croco_jax.data.records import ExampleReader
from croco_jax.data.samples import Collection, Entry, Raw, collection_of_files
from croco_jax.data.splits import TRAIN, VALIDATION, split_named
from croco_jax.errors import InputError
from croco_jax.utils import files

_log = logging.getLogger(__name__)

TFDS_INFO = "dataset_info.json"


def _read(root: Path, name: str, number: int) -> Raw:
    return {"first": root / name, "class": np.int64(number)}


def _files_of(entry: Entry) -> list[Path]:
    return [entry.source[0] / entry.name]


def _images_by_class(folder: Folder) -> dict[tuple[str, str], list[str]]:
    """Groups the images by split and class. The class is "" outside any class's folder."""
    names = [m[0] for m in folder.matches(f"[^/]+{IMAGE}")]
    tops = {split_named(name.partition("/")[0]) for name in names if "/" in name}
    has_splits = TRAIN in tops or None not in tops  # Otherwise "test" is one class among others.
    groups = collections.defaultdict(list)
    for name in names:
        above = name.split("/")[:-1]
        split = split_named(above.pop(0)) if has_splits and above else TRAIN
        label = above[0] if split and above else ""
        groups[split or TRAIN, label].append(name)
    return groups


def read(folder: Folder) -> Iterator[Collection]:
    """Yields the images in `folder`, laid out as `<class>/...` or `<split>/<class>/...`."""
    groups = _images_by_class(folder)
    trained, held_out = ({c for s, c in groups if s == split} for split in (TRAIN, VALIDATION))
    if trained - {""} and held_out and not (held_out & trained) - {""}:
        raise InputError(
            f"{folder.root}: its validation images are not in folders of the training classes; "
            "sort them so, or give the training folder alone"
        )
    if unlabelled := [name for (_, label), names in groups.items() if not label for name in names]:
        _log.warning(
            f"{folder.root}: left out {len(unlabelled)} images of no class, such as {unlabelled[0]}"
        )
    classes = sorted({label for _, label in groups} - {""})
    numbers, entries = {label: number for number, label in enumerate(classes)}, []
    for (split, label), names in groups.items():
        splits = (split,)  # ImageNet has a million entries, so they share what they can.
        entries += [
            Entry(n, splits, _read, (folder.root, n, numbers[label])) for n in names if label
        ]
    if entries:
        yield collection_of_files("classes", "a folder a class", entries, classes, _files_of)


def _read_record(records: ExampleReader, image: str, label: str, index: int) -> Raw:
    fields = records[index]
    return {
        "first": fields[image].bytes_list.value[0],
        "class": np.int64(fields[label].int64_list.value[0]),
    }


def tfds_folder(name: str) -> Path | None:
    """Returns the folder in which TFDS has prepared the dataset `name`, and downloads nothing."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        return None
    from tensorflow_datasets.core import read_only_builder, registered

    try:
        return files.any_path(str(read_only_builder.builder_from_files(name).data_path))
    except (registered.DatasetNotFoundError, ValueError):
        return None


def read_tfds(path: Path) -> Collection:
    """Returns the examples of the TFDS dataset in `path`, without splits that have no labels."""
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
        records, splits = ExampleReader(lengths, str(path)), (split_named(name) or name.lower(),)
        if split.num_examples and _read_record(records, image, label, 0)["class"] >= 0:
            entries += [
                Entry(f"{name}#{n}", splits, _read_record, (records, image, label, n))
                for n in range(split.num_examples)
            ]
    digest = files.digest([info.full_name, {n: s.num_examples for n, s in info.splits.items()}])
    return Collection("classes", f"TFDS {info.name}", entries, digest, info.features[label].names)
