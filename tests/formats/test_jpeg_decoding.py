"""JPEG decoding at a reduced size, against Pillow."""

import io

import numpy as np
import PIL.Image
import PIL.ImageEnhance
import pytest

from croco_jax.formats import images


@pytest.mark.parametrize("at_least", [(224, 200), (112, 100), (100, 50), (20, 20)])
@pytest.mark.parametrize("oddity", ["none", "stray bytes", "grey"])
def test_stored_images_decode_as_with_pillow(photo, at_least, oddity):
    stored = images.encode_jpeg(photo[:, :203, 0] if oddity == "grey" else photo[:, :203])
    if oddity == "stray bytes":
        stored = stored.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    expected = PIL.Image.open(io.BytesIO(stored))
    expected.draft("RGB", at_least[::-1])
    np.testing.assert_array_equal(images.decode_jpeg(stored, at_least), expected.convert("RGB"))
