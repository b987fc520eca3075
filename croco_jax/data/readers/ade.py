"""The reader of ADE20k: `images/<split>/<name>.jpg` and `annotations/<split>/<name>.png`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import Collection, Entry, Raw
from croco_jax.errors import InputError
from croco_jax.formats import images, tables

_HEADING = ["idx", "ratio", "train", "val", "name"]
_ROW = re.compile(r'"?(\d+)(?:[" \t;,]+\d[\d.,eE\xa0-]*){3}[" \t;,]+([^"\t]+).*')


def _read_labels(path: Path) -> np.ndarray:
    labels = images.read_values(path)
    if labels.ndim != 2 or labels.max() > 255:
        raise InputError(f"{path}: must have one channel, with a class up to 255 in each pixel")
    return labels.astype(np.uint8)


def read_example(image: Path, labels: Path) -> Raw:
    """Returns the sample of an image and its map of classes."""
    return {"first": image, "labels": functools.partial(_read_labels, labels)}


def _by_heading(path: Path) -> dict[int, str]:
    """Returns class names by number from a table with other columns than the published one."""
    rows = [row.fields for row in tables.read_cells(path)]
    for heading in ([cell.lower() for cell in cells if cell] for cells in rows):
        if {"idx", "name"} <= set(heading) and heading != _HEADING:
            number, name = heading.index("idx"), heading.index("name")
            complete = (cells for cells in rows if len(cells) > max(number, name))
            return {
                int(cells[number]): cells[name] for cells in complete if cells[number].isdecimal()
            }
    return {}


def _class_names(path: Path) -> list[str]:
    """Reads the class names in `objectInfo150.txt`, taking the first of several synonyms."""
    names = _by_heading(path) or {
        int(m[1]): m[2] for _, line in tables.read_lines(path) if (m := _ROW.fullmatch(line))
    }
    if not names or sorted(names) != list(range(1, len(names) + 1)):
        raise InputError(f"{path}: needs rows 'Idx Ratio Train Val Name', numbered from 1")
    return [re.split("[,;]", names[number])[0].strip() for number in sorted(names)]


def read(folder: Folder) -> Iterator[Collection]:
    """Yields the segmentation examples in `folder` as one collection, if there are any."""
    entries = [
        Entry(
            m[0],
            (),
            read_example,
            (folder.image(f"{m['top']}images/{m[2]}"), folder.root / m[0]),
        )
        for m in folder.matches(r"annotations/(.+)\.png")
    ]
    listed = next(folder.matches(r"objectinfo\d*\.txt"), None)
    classes = _class_names(folder.root / listed[0]) if listed else ()
    yield from folder.collect("segmentation", "ADE20k", folder.split_by_folder(entries), classes)
