"""The reader of stereo datasets with ground-truth disparity, in their publishers' layouts."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import Collection, Entry, Raw
from croco_jax.data.splits import TRAIN, split_in
from croco_jax.formats import flow, images

_SIZES = {"q": "quarter", "h": "half", "f": "full"}
_FULL_WIDTH = 1300  # The approximate full width of Middlebury 2005 and 2006, in pixels.


def read_example(left: Path, right: Path, label: Path, units_per_pixel: float = 256) -> Raw:
    """Returns the sample of two images and their disparity, which a PNG holds in these units."""
    disparity = functools.partial(flow.read_disparity, label, units_per_pixel)
    return {"first": left, "second": right, "disparity": disparity}


def _read_2005(left: Path, right: Path, label: Path) -> Raw:
    """Reads Middlebury 2005-6, whose smaller sizes store disparity in full-size pixels."""
    values = np.atleast_3d(images.read_values(label))[..., :1].astype(np.float32)
    scale = max(1, round(_FULL_WIDTH / values.shape[1]))
    return {
        "first": left,
        "second": right,
        "disparity": np.where(values > 0, values / scale, np.nan),
    }


def _middlebury(folder: Folder) -> Iterator[Entry]:
    """Lists Middlebury, and ETH3D, whose ground truth is in a parallel folder ending in `_gt`."""
    for m in folder.matches(r"disp0(?:gt)?\.pfm"):
        scenes = m["top"], re.sub(r"(?i)_gt/(?=[^/]+/$)", "/", m["top"])
        left, right = (folder.image(*(scene + view for scene in scenes)) for view in ("im0", "im1"))
        size = re.search(r"(?:^|/)training([qhf])/", m["top"].lower())
        group = _SIZES[size[1]] if size else ""
        splits = (TRAIN, group) if group else (TRAIN,)
        yield Entry(m[0], splits, read_example, (left, right, folder.root / m[0]), group)


def _middlebury_2005(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(r"disp1\.png"):
        lights = [""] + [f"illum{i}/exp{e}/" for i in (1, 2, 3) for e in (0, 1, 2)]
        for light in [x for x in lights if folder.image(f"{m['top']}{x}view1")] or [""]:
            left, right = (folder.image(f"{m['top']}{light}view{n}") for n in (1, 5))
            yield Entry(f"{m[0]}#{light}", (TRAIN,), _read_2005, (left, right, folder.root / m[0]))


def _scene_flow(folder: Folder) -> Iterator[Entry]:
    labels = list(folder.matches(r"disparity/(.+)/left/(\d+)\.pfm"))
    if not labels:
        return
    for rendering in folder.renderings("frames_{}pass(?:_webp)?"):
        for m in labels:
            clips = [f"{m['top']}frames_{rendering}pass{end}/{m[2]}" for end in ("", "_webp")]
            left, right = (
                folder.image(*(f"{clip}/{side}/{m[3]}" for clip in clips))
                for side in ("left", "right")
            )
            source, splits = (left, right, folder.root / m[0]), (split_in(m[2]) or TRAIN, rendering)
            yield Entry(f"{m[0]}#{rendering}", splits, read_example, source, rendering)


def _kitti(folder: Folder) -> Iterator[Entry]:
    cameras = ("image_2", "colored_0", "image_0"), ("image_3", "colored_1", "image_1")
    for m in folder.matches(r"disp_occ(?:_0)?/(\d+_10)\.png"):
        left, right = (folder.image(*(f"{m['top']}{c}/{m[2]}" for c in side)) for side in cameras)
        yield Entry(m[0], (TRAIN,), read_example, (left, right, folder.root / m[0]))


def _crestereo(folder: Folder) -> Iterator[Entry]:
    for m in folder.matches(r"([^/]+)_left\.disp\.png"):
        left, right = (folder.image(f"{m['top']}{m[2]}_{side}") for side in ("left", "right"))
        yield Entry(m[0], (TRAIN,), read_example, (left, right, folder.root / m[0], 32))


_LAYOUTS = {
    "Middlebury or ETH3D": _middlebury,
    "Middlebury 2005-6": _middlebury_2005,
    "SceneFlow": _scene_flow,
    "KITTI": _kitti,
    "CREStereo": _crestereo,
}
NAMES = tuple(_LAYOUTS)


def read(folder: Folder) -> Iterator[Collection]:
    """Yields a collection for each stereo layout that `folder` holds."""
    for layout, find in _LAYOUTS.items():
        yield from folder.collect("stereo", layout, list(find(folder)))
