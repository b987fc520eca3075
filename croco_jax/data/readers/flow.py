"""The reader of optical flow datasets, in their publishers' layouts.

To add a layout, write a function that yields the entries of a `Folder`, and list it in `_LAYOUTS`.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import Collection, Entry, Raw
from croco_jax.data.splits import TRAIN, VALIDATION, split_in
from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.formats.flow import read_flow

_SINTEL_VALIDATION = ("temple_2", "temple_3")  # The scenes that CroCo-Flow holds out.


def read_example(first: Path, second: Path, flow: Path) -> Raw:
    """Returns the sample of two images and their flow file."""
    return {
        "first": first,
        "second": second,
        "flow": functools.partial(read_flow, flow),
    }


def _entry(
    folder: Folder,
    label: str,
    first: str,
    second: str,
    splits: tuple[str, ...] = (TRAIN,),
    group: str = "",
) -> Entry:
    """Returns the entry of one flow example.

    Args:
        folder: The dataset's folder.
        label: The flow file's name in `folder`.
        first: The first image's name, without its suffix.
        second: The second image's name, without its suffix.
        splits: Every split name that selects the example.
        group: A subset for which results are also reported, such as Sintel's pass.
    """
    source = folder.image(first), folder.image(second), folder.root / label
    return Entry(f"{label}#{group}" if group else label, splits, read_example, source, group)


def _autoflow(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(r"forward\.flo"):
        yield _entry(folder, m[0], m["top"] + "im0", m["top"] + "im1")


def _sintel(folder: Folder) -> Iterator[Entry]:
    labels = list(folder.matches(r"flow/([^/]+)/frame_(\d+)\.flo"))
    if not labels:
        return
    for rendering in folder.renderings("{}"):
        for m in labels:
            split = VALIDATION if m[2].lower() in _SINTEL_VALIDATION else TRAIN
            first, second = (
                f"{m['top']}{rendering}/{m[2]}/frame_{int(m[3]) + n:04d}" for n in (0, 1)
            )
            yield _entry(folder, m[0], first, second, (split, rendering), rendering)


def _chairs_splits(path: Path) -> list[str]:
    rows = tables.read_rows(path, 1, "1 for training or 2 for validation")
    if wrong := next((row for row in rows if row.numbers(1)[0] not in (1, 2)), None):
        raise InputError(f"{wrong.place}: must be 1 for training or 2 for validation")
    return [TRAIN if row.numbers(1) == [1] else VALIDATION for row in rows]


def _chairs(folder: Folder) -> Iterator[Entry]:
    read_splits = functools.cache(_chairs_splits)
    for m in folder.matches(r"(\d+)_flow\.flo"):
        listed = folder.nearest(m["top"], "flyingchairs_train_val.txt", "chairs_split.txt")
        splits = read_splits(listed) if listed else []
        if listed and not 1 <= int(m[2]) <= len(splits):
            raise InputError(f"{listed}: has no row for {m[0]}")
        stem = m["top"] + m[2]
        split = splits[int(m[2]) - 1] if listed else TRAIN
        yield _entry(folder, m[0], f"{stem}_img1", f"{stem}_img2", (split,))


def _things(folder: Folder) -> Iterator[Entry]:
    pattern = r"optical_flow/(.+)/into_(future|past)/left/opticalflowinto[a-z]+_(\d+)_l\.pfm"
    labels = list(folder.matches(pattern))
    if not labels:
        return
    for rendering in folder.renderings("frames_{}pass(?:_webp)?"):
        for m in labels:
            step = 1 if m[3].lower() == "future" else -1
            clips = [f"{m['top']}frames_{rendering}pass{end}/{m[2]}/left" for end in ("", "_webp")]
            first, second = (
                folder.image(*(f"{clip}/{int(m[4]) + n:04d}" for clip in clips)) for n in (0, step)
            )
            if second or not first:  # The ends of a clip have flow into frames that are not given.
                source = first, second, folder.root / m[0]
                splits = split_in(m[2]) or TRAIN, rendering
                yield Entry(f"{m[0]}#{rendering}", splits, read_example, source, rendering)


def _kitti(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(r"flow_occ/(\d+)_10\.png"):
        first, second = (
            folder.image(
                *(f"{m['top']}{c}/{m[2]}_{n}" for c in ("image_2", "colored_0", "image_0"))
            )
            for n in (10, 11)
        )
        yield Entry(m[0], (TRAIN,), read_example, (first, second, folder.root / m[0]))


def _tartanair(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(r"flow/(\d+)_(\d+)_flow\.npy"):
        yield _entry(
            folder, m[0], f"{m['top']}image_left/{m[2]}_left", f"{m['top']}image_left/{m[3]}_left"
        )


_LAYOUTS = {
    "AutoFlow": _autoflow,
    "Sintel": _sintel,
    "FlyingChairs": _chairs,
    "FlyingThings3D": _things,
    "KITTI": _kitti,
    "TartanAir": _tartanair,
}
NAMES = tuple(_LAYOUTS)


def read(folder: Folder) -> Iterator[Collection]:
    """Yields a collection for each flow layout that `folder` holds."""
    for layout, find in _LAYOUTS.items():
        yield from folder.collect("flow", layout, list(find(folder)))
