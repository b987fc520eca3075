"""Reading images and depth maps."""

import io

import numpy as np
import PIL.Image
import pytest

from croco_jax.formats import images
from tests.helpers import save, wall_image


def test_both_marks_of_missing_depth_are_holes(tmp_path):
    save(tmp_path / "d.png", np.array([[0, 1500, 65535]], np.uint16))
    assert images.read_depth(tmp_path / "d.png", 1000).tolist() == [[0, 1.5, 0]]


def test_grey_alpha_and_sixteen_bit_images_become_rgb(tmp_path):
    grey = wall_image(0)[..., 0]
    for stored in (grey, grey.astype(np.uint16) * 257, np.dstack([grey] * 3 + [grey * 0 + 255])):
        save(tmp_path / "a.png", stored)
        np.testing.assert_array_equal(images.read_image(tmp_path / "a.png"), np.dstack([grey] * 3))


def test_a_truncated_jpeg_is_an_error(tmp_path):
    PIL.Image.fromarray(wall_image(0)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-400])
    with pytest.raises(images.UnreadableImageError, match=r"a\.jpg.*truncated"):
        images.read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("at_least", [(224, 200), (112, 100), (100, 50), (20, 20)])
@pytest.mark.parametrize("oddity", ["none", "stray bytes", "grey"])
def test_stored_images_decode_as_with_pillow(photo, at_least, oddity):
    stored = images.encode_jpeg(photo[:, :203, 0] if oddity == "grey" else photo[:, :203])
    if oddity == "stray bytes":
        stored = stored.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    expected = PIL.Image.open(io.BytesIO(stored))
    expected.draft("RGB", at_least[::-1])
    np.testing.assert_array_equal(images.decode_jpeg(stored, at_least), expected.convert("RGB"))
