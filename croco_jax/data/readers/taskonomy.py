"""The reader of Taskonomy: `<target>/<building>/point_<p>_view_<v>_domain_<target>.png`."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import Collection, Entry, Raw
from croco_jax.data.splits import TEST, TRAIN, VALIDATION
from croco_jax.errors import InputError
from croco_jax.formats import images, tables

_log = logging.getLogger(__name__)

CHANNELS_OF_8_BIT = {"principal_curvature": 2, "normal": 3, "reshading": 1}
# For each split, the name of its list, and how many of the first rows the paper takes.
_LISTS = {TRAIN: ("train", 800), VALIDATION: ("val", 200), TEST: ("test", None)}

_View = tuple[str, int, int]  # Building, point, view.


def _read_target(path: Path, target: str) -> np.ndarray:
    if target in CHANNELS_OF_8_BIT:
        return images.read_image(path)[..., : CHANNELS_OF_8_BIT[target]]
    return images.read_16_bit(path)[..., None]


def _read_valid(image: Path, mask: Path | str, depth: Path | str) -> np.ndarray:
    if isinstance(mask, Path):
        return (images.read_image(mask)[..., 0] == 255).astype(np.uint8)
    if isinstance(depth, Path):
        return (images.read_16_bit(depth) < 65535).astype(np.uint8)
    return np.ones(images.read_size(image), np.uint8)


def _read(image: Path, label: Path, target: str, mask: Path | str, depth: Path | str) -> Raw:
    return {
        "first": image,
        "target": functools.partial(_read_target, label, target),
        "valid": functools.partial(_read_valid, image, mask, depth),
    }


def _is_view(row: tables.Row) -> bool:
    return len(row.fields) == 3 and all(cell.isdecimal() for cell in row.fields[1:])


def _read_list(path: Path) -> list[_View]:
    rows = tables.skip_titles(tables.read_cells(path, or_words=True), _is_view)
    if wrong := next((row for row in rows if not _is_view(row)), None):
        raise InputError(f"{wrong.place}: is not 'building,point,view'")
    if not rows:
        raise InputError(f"{path}: has no rows of 'building,point,view'")
    return [(building.lower(), int(point), int(view)) for _, (building, point, view) in rows]


def _listed_splits(folder: Folder) -> dict[_View, str]:
    splits: dict[_View, str] = {}
    for split, (word, count) in _LISTS.items():
        for m in folder.matches(rf"tiny_{word}\.csv"):
            splits |= dict.fromkeys(_read_list(folder.root / m[0])[:count], split)
    return splits


def _splits_by_building(views: list[_View]) -> dict[_View, str]:
    """Holds out the last tenth of the buildings for testing, and the one before for validation."""
    buildings = sorted({building for building, _, _ in views}, reverse=True)
    tenth = max(1, len(buildings) // 10) if len(buildings) > 2 else 0
    held_out = dict(zip(buildings, [TEST] * tenth + [VALIDATION] * tenth, strict=False))
    return {view: held_out.get(view[0], TRAIN) for view in views}


def read(folder: Folder, target: str) -> Iterator[Collection]:
    """Yields the examples in `folder` of one `target`, such as "normal", if there are any."""
    labels = list(folder.matches(rf"{target}/(.+/)?(point_(\d+)_view_(\d+)_domain_){target}\.png"))
    views = [
        ((m[2] or m["top"]).rstrip("/").rpartition("/")[2].lower(), int(m[4]), int(m[5]))
        for m in labels
    ]
    splits = (_listed_splits(folder) or _splits_by_building(views)) if labels else {}
    if absent := splits.keys() - set(views):
        _log.warning(
            f"{folder.root}: lacks the {target} of {len(absent)} of the {len(splits)} listed "
            "views, so its splits are not the published ones"
        )
    entries = []
    for m, view in zip(labels, views, strict=True):
        stem = (m[2] or "") + m[3]
        image, mask, depth = (
            folder.image(*(f"{m['top']}{kind}/{stem}{name}" for name in (kind, "depth_zbuffer")))
            for kind in ("rgb", "mask_valid", "depth_zbuffer")
        )
        source = image, folder.root / m[0], target, mask or "", depth or ""
        entries.append(Entry(m[0], (splits.get(view, "unused"),), _read, source))
    yield from folder.collect(target, "Taskonomy", entries)
