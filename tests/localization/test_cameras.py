"""A camera is what the pixels say: in `localize`, and in the models that predict metres."""

import functools
import struct

import cv2
import numpy as np
import PIL.Image
import pytest
from scipy.spatial.transform import Rotation

import croco_jax
from croco_jax import tasks
from croco_jax.data.labelled import Record
from croco_jax.errors import InputError
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera, Distortion, Lens
from tests import walks
from tests.helpers import make_config

COUNT, QUICK = 7, "--config.matcher.keypoints=1500"
# A camera that never rolls does not show the shape of its pixels.
ROLLS = Rotation.from_rotvec(np.outer(10 * np.sin(np.arange(COUNT)), [0, 0, 1]), degrees=True)
POSES = rigid.pose(ROLLS.as_matrix(), np.zeros(3)) @ [walks.pose(step) for step in range(COUNT)]
FOCAL, CENTRE = walks.CAMERA.fx, walks.CAMERA.cx


@pytest.fixture
def localize(cli, tmp_path):
    """Returns the command for some frames, with their ground truth."""

    def command(frames, *flags, **options):
        source = walks.save(tmp_path / "frames", frames, POSES, **options)
        return "localize", *source, f"--out={tmp_path / 'out'}", QUICK, *flags

    return command


@functools.cache
def views():
    return list(map(walks.image, POSES))


def zoomed(image, factor):
    matrix = cv2.getRotationMatrix2D((CENTRE, CENTRE), 0, factor)
    return cv2.warpAffine(image, matrix, image.shape[:2], flags=cv2.INTER_CUBIC)


def squeezed():
    return [cv2.resize(x, (240, 320), interpolation=cv2.INTER_AREA) for x in views()]


@functools.cache
def fisheye_frames():
    """Equidistant, with f = 200: 110 degrees across."""
    offsets = (sampling.pixel_grid((256, 384)) - (191.5, 127.5)) / 200
    angles = np.linalg.norm(offsets, axis=-1, keepdims=True)
    rays = np.concatenate([offsets * np.sin(angles) / angles, np.cos(angles)], axis=-1)
    return [walks.through_lens(pose, rays) for pose in POSES]


@pytest.mark.parametrize(
    ("intrinsics", "shown"),
    [
        ((4.2, 4.2, CENTRE, CENTRE), "in pixels"),
        ((35, 35, CENTRE, CENTRE), "millimetres"),
        ((1.5 * FOCAL, 1.5 * FOCAL, CENTRE, CENTRE), "a focal length of about"),
        ((FOCAL, FOCAL, 110, 110), "a centre near (1"),
        ((FOCAL, 1.3 * FOCAL, CENTRE, CENTRE), "not square"),
    ],
)
def test_intrinsics_that_the_matches_contradict_are_refused(cli, localize, intrinsics, shown):
    flag = f"--intrinsics={','.join(map(str, intrinsics))}"
    assert shown in cli.refuses(*localize(views(), flag))


@pytest.mark.parametrize(
    ("factors", "flags", "shown"),
    [
        ([1, 1, 1, 1, 1.4, 1.4, 1.4], [], "is zoomed"),
        ([1, 1, 1, 1, 1.4, 1.4, 1.4], [walks.INTRINSICS], "between 3.png and 4.png"),
        (1.05 ** np.arange(COUNT), [walks.INTRINSICS], "The camera zooms"),
    ],
)
def test_a_zoom_is_refused(cli, localize, factors, flags, shown):
    frames = list(map(zoomed, views(), factors))
    assert shown in cli.refuses(*localize(frames, *flags))


def test_stale_exif_is_overruled(cli, localize):
    exif = PIL.Image.Exif()
    exif.get_ifd(0x8769).update({0x920A: 18.0, 0xA20E: 3130.0, 0xA210: 2, 0xA002: 320})
    result = cli(*localize(views(), name="{}.jpg", exif=exif, quality=95))
    assert result["intrinsics"][0] == pytest.approx(FOCAL, rel=0.03)


def test_pixels_that_are_not_square_are_found(cli, localize):
    result = cli(*localize(squeezed()))
    assert result["intrinsics"][:2] == pytest.approx([0.75 * FOCAL, FOCAL], rel=0.05)
    assert result["mean_rotation_rad"] < 0.003


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--intrinsics=200,200,191.5,127.5"],
        ["--intrinsics=200,200,191.5,127.5", "--fisheye", "--distortion=0,0,0,0"],
    ],
)
def test_a_fisheye_gets_colmap_s_fisheye_model(cli, localize, flags):
    result = cli(*localize(fisheye_frames(), *flags))
    assert result["camera_model"] == "SIMPLE_RADIAL_FISHEYE" and result["sfm"] == COUNT - 1
    assert result["intrinsics"][0] == pytest.approx(200, rel=0.02)
    assert result["mean_rotation_rad"] < 0.002


def test_two_frames_that_turn_need_intrinsics(cli, tmp_path):
    source = walks.save(tmp_path / "frames", views()[:2])
    assert "Give --intrinsics" in cli.refuses("localize", *source, f"--out={tmp_path / 'out'}")


def rotated_video(path, upright):
    """Stores the frames on their side, with the tag that a phone writes."""
    frames = [np.rot90(frame)[..., ::-1].copy() for frame in upright]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    content = bytearray(path.read_bytes())
    start = content.rindex(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", 0, 0x10000, 0, -0x10000, 0)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("intrinsics", ["277,280,115,157", "280,277,162,115"])
def test_a_rotated_video_takes_intrinsics_as_stored_or_upright(tmp_path, intrinsics):
    from croco_jax.formats import images
    from croco_jax.localization.inputs import LocalizeInputs

    upright = [view[40:280] for view in views()[:2]]
    video = rotated_video(tmp_path / "portrait.mp4", upright)
    request = LocalizeInputs(video, intrinsics=list(map(float, intrinsics.split(","))))
    view = request.open(tmp_path / "frames").views[0]
    assert np.abs(images.read_image(view.files[0]) - upright[0].astype(int)).mean() < 8
    assert view.camera == (280, 277, 162, 115)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("fisheye", [False, True])
def test_a_rotated_lens_gives_the_rotated_rays_of_opencv_s_models(turns, fisheye):
    camera, terms = Camera(100, 110, 60, 35), np.array([-0.1, 0.02, 0.01, -0.005])
    points = np.random.default_rng(0).uniform([-0.5, -0.3, 1], [0.5, 0.3, 1], (9, 1, 3))
    module, still, size = cv2.fisheye if fisheye else cv2, np.zeros(3), (80, 120)
    pixels = module.projectPoints(points, still, still, camera.matrix, terms)[0][:, 0]
    lens = Lens(camera.rotated(turns, size), size, Distortion(tuple(terms), fisheye).rotated(turns))
    for _ in range(turns):
        pixels, size = np.stack([size[0] - 1 - pixels[:, 1], pixels[:, 0]], -1), size[::-1]
    expected = Rotation.from_euler("z", 90 * turns, degrees=True).apply(points[:, 0])[:, :2]
    np.testing.assert_allclose(lens.undistort(pixels), expected, atol=1e-6)


# A road 1.5 m below a camera that looks along it. Its brightness is its distance.
TRAINED = Camera(400, 400, 299.5, 20), (200, 600)


def road(camera, size):
    rows = np.indices(size)[0] - camera.cy
    depth = np.minimum(1.5 * camera.fy / rows.clip(1e-3), 20)
    return np.dstack([(depth * 12).round().astype(np.uint8)] * 3), depth


def by_height_in_the_image(task, name):
    """A network that has learnt where the training camera's horizon is, as real ones do."""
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


def test_intrinsics_are_refused_where_they_cannot_be_allowed_for():
    image = np.zeros((1, 200, 600, 3), np.uint8)
    with pytest.raises(InputError, match="does not know its training camera"):
        trained_task("depth", cameras=[]).infer(None, [image], (400, 400, 300, 100))
    with pytest.raises(InputError, match="too far from"):
        trained_task("depth").infer(None, [image], (9000, 9000, 300, 100))
    with pytest.raises(InputError, match="fill only"):
        trained_task("pose").infer(None, [image] * 2, (900, 900, 300, 100))


def test_pose_without_intrinsics_takes_the_training_camera_s():
    camera, image = Camera(250, 250, 159.5, 159.5), views()[0][None]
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
