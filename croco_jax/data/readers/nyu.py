"""The reader of NYU Depth v2: the labelled `.mat` file, prepared folders, and raw recordings.

It also reads any other `rgb/` and `depth/` folders, whose unit `depth-units.txt` states.
"""

import functools
import logging
import math
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import Collection, Entry, Raw, depth_label
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TEST, TRAIN, split_named
from croco_jax.errors import InputError
from croco_jax.formats import flow, images, tables
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import host

_log = logging.getLogger(__name__)

UNITS_FILE = "depth-units.txt"
_MAT = r"nyu_depth[^/]*labeled\.mat"
_PREPARED_UNITS = 6553.6  # Stored units per metre in the prepared folders.
_SIZE = (480, 640)
_CAMERA = Camera(518.8579, 519.46961, 325.58245, 253.73617)
_MAX_VALUES = 2**25  # In one image of a `.mat` file.
# Metres. Millimetres that are read in the prepared folders' unit put a room at about 0.4.
_MIN_MEDIAN_DEPTH = 1.0


def _read_mat(path: Path, index: int) -> Raw:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            maps = (file[name] for name in ("images", "depths", "rawDepths") if name in file)
            if any(math.prod(stack.shape[1:]) > _MAX_VALUES for stack in maps):
                raise InputError(f"{path}: claims images far larger than NYUv2's 640x480")
            image, depth = file["images"][index].T, file["depths"][index].T
            # `depths` is filled in where the sensor measured nothing.
            measured = file["rawDepths"][index].T > 0 if "rawDepths" in file else True
    except (OSError, KeyError, IndexError) as error:
        raise InputError(f"{path}: image {index + 1} cannot be read ({error})") from error
    return {"first": np.ascontiguousarray(image), "depth": depth_label(depth * measured)}


def _mat_entries(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(_MAT):
        if not (path := folder.find(m["top"] + "splits.mat")):
            raise InputError(f"{folder.root / m[0]}: needs the publisher's splits.mat beside it")
        try:
            stored = scipy.io.loadmat(path)
            splits = {split: stored[f"{split}Ndxs"].ravel().tolist() for split in (TRAIN, TEST)}
        except (scipy.io.matlab.MatReadError, KeyError, ValueError, OSError, IndexError) as error:
            raise InputError(f"{path}: has no trainNdxs and testNdxs ({error!r})") from error
        for split, numbers in splits.items():
            for n in map(int, numbers):
                yield Entry(f"{m[0]}#{n}", (split,), _read_mat, (folder.root / m[0], n - 1))


def _read_depth(path: Path, units: float, mask: Path | None) -> np.ndarray:
    is_array = path.suffix.lower() == ".npy"
    depth = flow.read_npy(path)[..., 0] if is_array else images.read_depth(path, units)
    if mask:
        valid = np.atleast_3d(images.read_values(mask))[..., 0] > 0
        if valid.shape != depth.shape:
            raise InputError(f"{mask}: differs in size from {path}")
        depth = depth * valid
    return depth_label(depth)


def _read(image: Path, depth: Path, units: float, mask: Path | None = None) -> Raw:
    return {"first": image, "depth": functools.partial(_read_depth, depth, units, mask)}


def _read_units(path: Path) -> float:
    units = tables.read_matrix(path, ((1, 1),)).item()
    if not 0 < units < np.inf:
        raise InputError(f"{path}: must hold the depth maps' units in a metre, such as 1000")
    return units


def _require_nyu(folder: Folder, top: str, maps: list[Path], masked: bool) -> None:
    """Refuses depth maps without a stated unit, unless they are evidently NYUv2's.

    They are if the folders' names say so, or if they have NYUv2's size and masks.
    """
    above = [folder.root.parent.name] if split_named(folder.root.name) else []
    names = [*above, folder.root.name, *top.split("/")]
    named = any(name.lower().startswith("nyu") for name in names)
    advice = (
        f"Write the units in a metre, such as 1000 for millimetres, in {folder.root / UNITS_FILE}"
    )
    if not named and not (masked and images.read_depth_size(maps[0]) == _SIZE):
        images.read_depth_size(maps[0])  # Raises for 8-bit maps, the worse mistake.
        raise InputError(f"{folder.root}: the unit of its depth maps is unknown. {advice}")
    depths = [images.read_depth(path, _PREPARED_UNITS) for path in evenly_spaced(maps, 16)]
    valid = np.concatenate([depth[depth > 0] for depth in depths])
    if valid.size and np.median(valid) < _MIN_MEDIAN_DEPTH:
        raise InputError(
            f"{folder.root}: at NYUv2's {_PREPARED_UNITS} units a metre, its median depth would be "
            f"{np.median(valid):.2f} m. {advice}"
        )


def _prepared_entries(folder: Folder, capture_folders: Container[Path]) -> list[Entry]:
    entries, read_units = [], functools.cache(_read_units)
    assumed: dict[str, list[Path]] = {}
    tops = {m["top"] for m in folder.matches(r"rgb/.+")}
    for m in folder.matches(r"depth/(.+)\.(?:png|npy)"):
        depth, stated = folder.root / m[0], folder.nearest(m["top"], UNITS_FILE)
        if m["top"] in tops and depth.parent not in capture_folders:
            image = folder.image(f"{m['top']}rgb/{m[2]}")
            mask = folder.image(*(f"{m['top']}{name}/{m[2]}" for name in ("mask_valid", "mask")))
            source = image, depth, read_units(stated) if stated else _PREPARED_UNITS
            entries.append(Entry(m[0], (), _read, (*source, mask) if mask else source))
            if depth.suffix.lower() == ".png" and not stated:
                assumed.setdefault(m["top"], []).append(depth)
    masked = {m["top"] for m in folder.matches(r"mask_valid/.+")} if assumed else set()
    for top, maps in assumed.items():
        _require_nyu(folder, top, maps, top in masked)
    return folder.split_by_folder(entries)


def _recording_entries(folder: Folder) -> list[Entry]:
    entries, read_units = [], functools.cache(_read_units)
    for m in folder.matches(r"sync_depth_(\d+)\.png"):
        image, stated = folder.image(f"{m['top']}rgb_{m[2]}"), folder.nearest(m["top"], UNITS_FILE)
        source = image, folder.root / m[0], read_units(stated) if stated else 1000
        entries.append(Entry(m[0], (), _read, source))
    return folder.split_by_folder(entries)


def read_mat(folder: Folder) -> Iterator[Collection]:
    """Yields the examples of the labelled `.mat` file in `folder`, in the published splits."""
    for collection in folder.collect("depth", "NYUv2", list(_mat_entries(folder))):
        yield collection._replace(depth_scales=[1], camera=(_CAMERA, _SIZE))


def read(folder: Folder, capture_folders: Container[Path]) -> Iterator[Collection]:
    """Yields the depth examples in `folder`, in only one form, since all show the same rooms.

    `capture_folders` belong to posed RGB-D captures, and are skipped.
    """
    forms = {
        "prepared folders": _prepared_entries(folder, capture_folders),
        ".mat file": list(folder.matches(_MAT)),
        "recordings": _recording_entries(folder),
    }
    chosen, *others = [name for name, examples in forms.items() if examples] or ["recordings"]
    if others:
        _log.warning(f"{folder.root}: using NYUv2's {chosen}, and not its {' or '.join(others)}")
    if chosen == ".mat file":
        yield from read_mat(folder)
        return
    entries: Any = forms[chosen]
    host.map_in_threads(
        images.read_depth_size, (e.source[1] for e in entries if e.name.lower().endswith(".png"))
    )
    scales = {e.source[2] if e.name.lower().endswith(".png") else 1 for e in entries}
    stated = any(folder.matches(re.escape(UNITS_FILE))) or folder.nearest("", UNITS_FILE)
    is_nyu = chosen == "recordings" or (scales == {_PREPARED_UNITS} and not stated)
    for collection in folder.collect(
        "depth", "NYUv2" if is_nyu else "rgb and depth folders", entries
    ):
        full_size = is_nyu and images.read_depth_size(collection.entries[0].source[1]) == _SIZE
        yield collection._replace(
            depth_scales=list(scales), camera=(_CAMERA, _SIZE) if full_size else None
        )
