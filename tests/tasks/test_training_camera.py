"""Models that predict metres, on images from another camera than their training camera."""

import numpy as np
import PIL.Image
import pytest

import croco_jax
from croco_jax import tasks
from croco_jax.data.labelled import Record
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from tests import walks
from tests.helpers import make_config

# A road 1.5 m below a camera that looks along it. Its brightness is its distance.
TRAINED = Camera(400, 400, 299.5, 20), (200, 600)


def road(camera, size):
    rows = np.indices(size)[0] - camera.cy
    depth = np.minimum(1.5 * camera.fy / rows.clip(1e-3), 20)
    return np.dstack([(depth * 12).round().astype(np.uint8)] * 3), depth


def by_height_in_the_image(task, name):
    """Stands in for a network that has learnt where its training camera's horizon is."""
    camera = TRAINED[0].after(sampling.resize_matrix(TRAINED[1], task.size))
    depth = road(camera, task.size)[1]
    values = depth if name == "depth" else task.metres() / depth
    return lambda batch: {name: np.tile(values, (len(batch["first"]), 1, 1)).astype(np.float32)}


def trained_task(name, **changes):
    values = make_config(f"{name}/tiny", {})
    values["task"] |= {"cameras": [(*TRAINED[0], *TRAINED[1])]} | changes
    return tasks.build(values, tasks.Compute())


@pytest.mark.parametrize(
    ("name", "changes", "output"),
    [
        ("depth_hints", {"unit": 5.0, "focal": 2 / 3, "image_size": (96, 192)}, "inverse_depth"),
        ("depth", {"image_size": (96, 288), "short_side": 96}, "depth"),
    ],
)
@pytest.mark.parametrize(
    ("camera", "size"),
    [
        TRAINED,
        (Camera(400, 400, 133, 60), (240, 267)),  # Nearly a 4:3 crop.
        (Camera(1200, 1200, 449.5, 150), (600, 900)),  # A longer lens.
        (Camera(200, 200, 299.5, 35), (125, 600)),  # A wider one, which takes tiles.
    ],
)
def test_another_camera_gets_the_road_s_true_depth(name, changes, output, camera, size):
    task, (image, expected) = trained_task(name, **changes), road(camera, size)
    intrinsics = None if camera == TRAINED[0] else list(camera)
    found = task.infer(by_height_in_the_image(task, output), [image[None]], intrinsics)["depth"][0]
    seen = (expected > 3.5) & (expected < 10)  # The training camera sees nothing nearer.
    np.testing.assert_allclose(found[seen], expected[seen], rtol=0.04)


def test_without_a_training_camera_intrinsics_give_points_and_the_same_depth():
    task, image = trained_task("depth", cameras=[]), np.zeros((1, 48, 64, 3), np.uint8)

    def predict(batch):
        return {"depth": np.full(batch["first"].shape[:3], 2, np.float32)}

    found = task.infer(predict, [image], (50, 40, 32, 24))
    np.testing.assert_array_equal(found["depth"], task.infer(predict, [image])["depth"])
    np.testing.assert_allclose(found["points"][0, 4, 57], [1, -1, 2], rtol=1e-5)


def test_intrinsics_are_refused_where_they_cannot_be_allowed_for():
    image = np.zeros((1, 200, 600, 3), np.uint8)
    with pytest.raises(InputError, match="too far from"):
        trained_task("depth").infer(None, [image], (9000, 9000, 300, 100))
    with pytest.raises(InputError, match="fill only"):
        trained_task("pose").infer(None, [image] * 2, (900, 900, 300, 100))


def test_pose_without_intrinsics_takes_the_training_camera_s():
    camera, image = Camera(250, 250, 159.5, 159.5), walks.views(1)[0][None]
    task = trained_task("pose", cameras=[(*camera, 320, 320)])
    seen = [task.infer(dict, [image] * 2, given)["first"] for given in (None, list(camera))]
    np.testing.assert_array_equal(*seen)
    with pytest.raises(InputError, match="give the intrinsics"):
        trained_task("pose", cameras=[]).infer(dict, [image] * 2)


def test_depth_is_scored_on_another_camera_s_images_as_the_training_camera_sees_them():
    task = trained_task("depth", image_size=(96, 288), short_side=96)
    camera, size = Camera(1200, 1200, 449.5, 150), (600, 900)
    image, depth = road(camera, size)
    sample = {"first": image, "depth": depth[..., None].astype("f4"), "camera": np.array(camera)}
    found = task.example(Record("", "", (), lambda: sample), None)["depth"][..., 0]
    expected = by_height_in_the_image(task, "depth")({"first": [0]})["depth"][0]
    assert 0.2 < np.isfinite(found).mean() < 0.5
    np.testing.assert_allclose(found[found > 0], expected[found > 0], rtol=0.02)


def test_predict_takes_a_photo_s_35_mm_focal_length_and_turns_given_intrinsics(
    finished_run, tmp_path
):
    model, exif = croco_jax.load(finished_run), PIL.Image.Exif()
    exif[0x112] = 6
    exif.get_ifd(0x8769).update({0x920A: 18.0, 0xA20E: 2500.0, 0xA210: 3, 0xA002: 6000})
    PIL.Image.new("RGB", (72, 48)).save(photo := tmp_path / "a.jpg", exif=exif)
    assert model.intrinsics_of(photo, None) is None  # A resize may have outdated those tags.
    for given in ((50, 51, 36, 22), (51, 50, 25, 36)):
        assert model.intrinsics_of(photo, given) == pytest.approx((51, 50, 25, 36))
    exif.get_ifd(0x8769)[0xA405] = 26
    PIL.Image.new("RGB", (72, 48)).save(photo, exif=exif)
    assert model.intrinsics_of(photo, None) == pytest.approx([52, 52, 23.5, 35.5])
