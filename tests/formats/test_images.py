"""Reading images and depth maps."""

import io

import numpy as np
import PIL.Image
import pillow_heif
import pytest

from croco_jax.data.readers import photos
from croco_jax.formats import images
from tests import walks
from tests.helpers import assert_trees_equal, save, wall_image
from tests.labelled import samples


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


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_dark_frame_is_scaled_as_its_sequence_is(tmp_path, bits):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    frames = [ramp // 20, ramp * 0, ramp]
    for n, frame in enumerate(frames):
        save(tmp_path / f"ir_{n}.png", frame << (bits - 8))
        save(tmp_path / f"depth_{n}.png", np.full((16, 16), 60_000, np.uint16))
    for n, frame in enumerate(frames):
        for read in (images.read_image, images.read_photo):
            np.testing.assert_array_equal(read(tmp_path / f"ir_{n}.png")[..., 0], frame)


def test_a_lone_twelve_bit_photo_is_not_darkened_by_its_depth_map_or_by_pillow(tmp_path):
    grey = wall_image(0)[..., 0]
    save(path := tmp_path / "photo.png", grey.astype(np.uint16) << 4)
    save(tmp_path / "depth.png", np.full((16, 16), 60_000, np.uint16))
    with PIL.Image.open(path) as opened:
        for source in (path, opened):
            np.testing.assert_array_equal(images.read_photo(source)[..., 0], grey)


def test_a_dark_image_that_was_stretched_to_sixteen_bits_stays_dark(tmp_path):
    dark = np.arange(12, dtype=np.uint16).reshape(3, 4)
    save(tmp_path / "a.png", dark * 257)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png")[..., 0], dark)


def save_heic(path, stored, orientation=1):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    exif.get_ifd(0x8769)[0xA405] = 26  # The 35 mm equivalent focal length.
    heif = pillow_heif.from_pillow(PIL.Image.fromarray(stored))
    heif.save(path, quality=90, exif=exif.tobytes(), enc_params={"preset": "ultrafast"})


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_a_heic_photo_is_upright_once_and_has_its_focal_length(tmp_path, orientation, turns):
    stored = walks.views(1)[0][:96, :144].copy()
    save_heic(path := tmp_path / "a.HEIC", stored, orientation)
    upright = np.rot90(stored, -turns)
    for read in (images.read_image, images.read_photo):
        assert np.abs(read(path).astype(int) - upright).mean() < 6
    assert images.read_size(path) == upright.shape[:2]
    assert images.read_exif(path) == (pytest.approx(26 * 144 / 36), 0)
    assert images.read_decoder_turns(path) == turns


def test_a_damaged_heic_photo_is_unreadable(tmp_path):
    save_heic(path := tmp_path / "a.heic", wall_image(0))
    content = path.read_bytes()
    for length in (0, 100, len(content) - 200):
        path.write_bytes(content[:length])
        with pytest.raises(images.UnreadableImageError, match=r"a\.heic"):
            images.read_image(path)


def test_heic_photos_give_pairs_and_a_converted_one_counts_once(cli, tmp_path):
    for n, view in enumerate(walks.views(3)):
        save_heic(tmp_path / f"IMG_{n}.HEIC", view)
    save(tmp_path / "IMG_1.jpg", walks.views(3)[1])
    names = [path.name for _, path in photos.numbered(tmp_path)]
    assert names == ["IMG_0.HEIC", "IMG_1.jpg", "IMG_2.HEIC"]
    assert cli("pairs", tmp_path, f"--out={tmp_path / 'out'}", "--min_overlap=0.3")["pairs"] >= 2


def test_twelve_bit_images_are_packed_as_they_are_read(cli, tmp_path):
    for n, name in enumerate(("cats", "dogs")):
        save(tmp_path / f"pets/{name}/0.png", wall_image(n)[..., 0].astype(np.uint16) << 4)
    cli("pack", tmp_path / "pets", f"--out={tmp_path / 'pack'}")
    in_folder, packed = (samples(tmp_path / name, "classes") for name in ("pets", "pack"))
    assert_trees_equal(packed, in_folder)
