"""The output files of `croco-jax predict` for one image or pair."""

import fnmatch
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import flow, images, point_clouds
from croco_jax.inference import reconstruction
from croco_jax.tasks import clouds
from croco_jax.utils import output_folder

MARKER = ".croco-jax-predict"


def write(
    out: Path, outputs: dict[str, np.ndarray], inputs: Sequence[Path], *views: images.Image
) -> dict[str, Any]:
    """Writes one prediction: images as PNG, points as PLY, and other arrays as `.npy`.

    Flow is also written as `.flo`. Points that come with their cameras are written as
    `cameras.json` and as a COLMAP project too.

    Args:
        out: The output folder.
        outputs: The named results, without a batch axis.
        inputs: The input files, which no result may replace.
        *views: The input images, which colour the points.

    Returns:
        The written paths under "files", and each result that is a single number.
    """
    contents = dict(_as_file(name, array) for name, array in outputs.items() if array.ndim)
    stale: set[str] = set()
    if {"points", "intrinsics", "metric"} <= outputs.keys():
        contents |= reconstruction.encode(outputs, inputs, views)
        if reconstruction.SECOND_IMAGE in (earlier := output_folder.published(out)):
            stale = {reconstruction.SECOND_IMAGE, *fnmatch.filter(earlier, "second_*.npy")}
    elif contents.pop("points.npy", None):
        contents["points.ply"] = point_clouds.encode_ply(*clouds.cloud_of(outputs, views))
    if "flow" in outputs:
        contents["flow.flo"] = flow.encode_flo(outputs["flow"])
    for path in inputs:
        if path.resolve() in {(out / name).resolve() for name in contents}:
            raise InputError(f"{path}: a result would replace it; choose another --out")
    with output_folder.held(out, MARKER, contents):
        (out / MARKER).touch()
        output_folder.publish(out, contents, replaces=stale or None)
    numbers = {name: array.item() for name, array in outputs.items() if not array.ndim}
    return {"files": [str(out / name) for name in contents], **numbers}


def _as_file(name: str, array: np.ndarray) -> tuple[str, bytes]:
    if array.dtype == np.uint8 and array.ndim == 3:
        return f"{name}.png", images.encode_png(array)
    return f"{name}.npy", encode_npy(array)


def encode_npy(array: np.ndarray) -> bytes:
    """Returns the bytes of `array` as a `.npy` file."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
