"""OpenCV's FileStorage files, against OpenCV's own writer and reader."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import file_storage

PATH = Path("stereo.yml")
MATRIX = "!!opencv-matrix\n   rows: 1\n   cols: 2\n   dt: d\n   data: [ 60.5, 1e-3 ]\n"


@pytest.mark.parametrize("binary", [0, cv2.FILE_STORAGE_BASE64])
@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_matrices_read_as_in_opencv_and_maps_are_left_out(suffix, binary):
    rng = np.random.default_rng(0)
    matrices = {
        "K": rng.normal(size=(3, 3)) * 1e-5,
        "D": rng.normal(size=5),
        "single": rng.normal(size=(3, 4)).astype(np.float32),
        "one": np.full((1, 1), -np.pi * 1e-100),
        "channels": rng.integers(0, 255, (2, 1, 3), np.uint8),
        "infinite": np.array([[np.inf, -np.inf, np.nan]]),
    }
    writer = cv2.FileStorage(
        f".{suffix}", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY | binary
    )
    others = {"width": 640, "date": "Ann's rig: C:\\", "map": rng.normal(size=(48, 64, 2))}
    writer.writeComment("A comment")
    for key, value in (others | matrices | {"empty": np.zeros((0, 0))}).items():
        writer.write(key, value)
    text = writer.releaseAndGetString()

    arrays = file_storage.read_arrays(PATH, text)

    assert arrays.pop("width") == 640
    assert arrays.keys() == matrices.keys()
    reader = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, reader.getNode(key).mat().astype(float), strict=True)


@pytest.mark.parametrize(
    "text",
    [
        f"T: {MATRIX}",
        f"%YAML:1.0\nT: {MATRIX}".replace(": ", ":").replace("\n", "\r\n"),
        f"%YAML:1.0\n---\nT: {MATRIX}".replace("   ", "\t"),
        f"%YAML:1.0\n---\nname: rig\n...\n---\nT: {MATRIX}",
    ],
)
def test_a_file_that_was_edited_or_appended_to_reads_the_same(text):
    assert file_storage.read_arrays(PATH, text)["T"].tolist() == [[60.5, 0.001]]


@pytest.mark.parametrize(
    "text",
    [
        f"%YAML:1.1e999{MATRIX}P]v-matrix\n   rows: 3\n",  # OpenCV's parser never ends on this.
        f"T: {MATRIX}".replace("dt: d", "dt: 9d"),
        f"T: {MATRIX}".replace("rows: 1", "rows: 1e999"),
        f"T: {MATRIX}".replace("rows: 1", "rows: 100"),
        f"T: {MATRIX}".replace("rows: 1", "rows: -1"),
        f"T: {MATRIX}".replace("60.5", "6O.5"),
        "T: " + "[" * 2000,
        "<opencv_storage><T></opencv_storage>",
    ],
    ids=range(8),
)
def test_a_typo_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"stereo\.yml"):
        file_storage.read_arrays(PATH, text)
