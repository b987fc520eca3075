"""The examples, loss and metrics of the pointmap task, on views of a slanted plane."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax import tasks
from croco_jax.data.labelled import Record
from croco_jax.errors import InputError
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera
from croco_jax.metrics import pooling
from croco_jax.tasks.pointmap import examples
from tests.helpers import make_config, write_seven_scenes

NORMAL, OFFSET = np.array([0.3, -0.2, 1.0]), 2.0  # The plane, in the first camera's frame.
MOTION = rigid.pose(
    Rotation.from_rotvec([2, -6, 3], degrees=True).as_matrix(), np.array([0.3, -0.1, 0.1])
)
# A landscape view whose principal point is off centre, and a portrait one with oblong pixels.
CAMERAS = (Camera(260, 260, 170, 110), (240, 320)), (Camera(210, 230, 100, 150), (300, 200))
AUGMENTED = {"max_zoom": 1.3, "turn": 4, "shared_turn": 8, "mirror": 0.5, "upside_down": 0.5}


def task_of(model=None, **settings):
    changes = {f"task.{key}": value for key, value in settings.items()} | (model or {})
    return tasks.build(make_config("pointmap/tiny", changes), tasks.Compute())


def view(camera, size, cam_from_first):
    """Returns an image whose red and green encode x and y on the plane, and its depth."""
    pose = np.linalg.inv(cam_from_first)
    rays = camera.unproject(np.ones(size)) @ pose[:3, :3].T
    depth = (OFFSET - NORMAL @ pose[:3, 3]) / (rays @ NORMAL)
    points = pose[:3, 3] + rays * depth[..., None]
    image = (128 + 50 * points * (1, 1, 0)).round().clip(0, 255).astype(np.uint8)
    return image, depth[..., None].astype(np.float32), np.array(camera)


def position(image):
    """Returns the point that each pixel's colour encodes."""
    xy = (image[..., :2] - 128.0) / 50
    return np.concatenate([xy, (OFFSET - xy @ NORMAL[:2])[..., None]], axis=-1)


def record(**changes):
    sample = dict(zip(("first", "depth", "camera"), view(*CAMERAS[0], np.eye(4)), strict=True))
    names = "second", "second_depth", "second_camera"
    sample |= dict(zip(names, view(*CAMERAS[1], MOTION), strict=True))
    return Record("a", "", (), lambda: sample | {"second_from_first": MOTION} | changes)


def stacked(*rows):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)


@pytest.mark.parametrize("seed", range(6))
def test_augmented_ground_truth_is_the_scene_that_the_images_show(seed):
    task = task_of(**AUGMENTED, image_size=(96, 128), monocular=float(seed == 5))
    example = task.training_example(record(), np.random.default_rng(seed))
    points = np.concatenate(examples.true_points(stacked(example)))
    shown = position(np.stack([example["first"], example["second"]]))
    known = np.isfinite(points).all(axis=-1)
    assert known.mean() > 0.6
    # The virtual camera's frame is the real one's after a rotation or a reflection.
    u, _, vt = np.linalg.svd(points[known].T @ shown[known])
    assert np.linalg.norm(points[known] @ u @ vt - shown[known], axis=-1).mean() < 0.012
    assert np.allclose(example["second_from_first"][:3, 3], 0) == (seed == 5)


def test_evaluation_takes_the_largest_upright_crop_about_the_principal_point():
    example = task_of(image_size=(96, 128)).evaluation_example([record()], 0)
    # The nearest edges are 110.5 pixels above one principal point, and 99.5 right of the other.
    focals = max(48 / 110.5, 64 / 149.5) * 260, 64 / 99.5 * 210
    for name, focal in zip(("camera", "second_camera"), focals, strict=True):
        np.testing.assert_allclose(example[name], (focal, focal, 63.5, 47.5), rtol=1e-5)
    assert np.isfinite(example["second_depth"]).mean() > 0.99
    np.testing.assert_allclose(example["second_from_first"], MOTION, atol=1e-6)


@pytest.mark.parametrize(("count", "negatives"), [(200, 0.5), (64, 0), (10**6, 0.5)])
def test_matches_show_one_point_and_negatives_have_no_match(count, negatives):
    task = task_of(image_size=(48, 64), matches=count, negatives=negatives)
    example = task.evaluation_example([record()], 0)
    points = [np.asarray(x[0]) for x in examples.true_points(stacked(example))]
    first, second = (
        view_points[example[name][:, 1], example[name][:, 0]]
        for view_points, name in zip(points, ("pixels", "second_pixels"), strict=True)
    )
    is_match, distances = example["is_match"], np.linalg.norm(first - second, axis=-1)
    assert distances[is_match].max() < 0.04  # About one pixel.
    for name in ("pixels", "second_pixels"):
        assert len(np.unique(example[name], axis=0)) == min(count, 48 * 64)
    if count < 1000:
        assert is_match.sum() == count * (1 - negatives)
    if negatives:
        assert np.nanmedian(distances[~is_match]) > 0.5


def test_each_training_size_has_a_maker_whose_examples_are_like_its_blank():
    sizes = (24, 32), (16, 32), (32, 24)
    makers = task_of(image_size=sizes[0], other_sizes=sizes, matches=600).example_makers()
    for maker, size in zip(makers, sizes, strict=True):
        example = maker.training_example(record(), np.random.default_rng(0))
        assert example["second_depth"].shape == size
        made, blank = (jax.tree.map(jax.typeof, x) for x in (example, maker.blank_example()))
        assert made == blank
    with pytest.raises(InputError, match=r"task\.other_sizes"):
        task_of(other_sizes=((30, 48),))


def test_swapped_ground_truth_is_that_of_the_pair_in_the_other_order():
    task, sample = task_of(), record().load()
    reverse = {"second_from_first": np.linalg.inv(MOTION)}
    for one, other in (("first", "second"), ("depth", "second_depth"), ("camera", "second_camera")):
        reverse |= {one: sample[other], other: sample[one]}
    forward, backward = (task.evaluation_example([r], 0) for r in (record(), record(**reverse)))
    swapped = examples.swapped(jax.device_put(stacked(forward)))
    np.testing.assert_allclose(
        examples.true_points(swapped), examples.true_points(stacked(backward)), atol=1e-5
    )
    np.testing.assert_array_equal(swapped["pixels"][0], forward["second_pixels"])


@pytest.mark.long
def test_the_swapped_loss_is_that_of_both_orders_and_a_pair_without_depth_adds_nothing():
    small = {"model.decoder.depth": 1}
    both, single = (task_of(small, image_size=(16, 24), swap=swap) for swap in (True, False))
    holes = {"depth": np.full((240, 320, 1), np.nan), "second_depth": np.zeros((300, 200, 1))}
    pair, empty = (both.evaluation_example([r], 0) for r in (record(), record(**holes)))
    reverse = jax.tree.map(lambda x: x[0], examples.swapped(jax.device_put(stacked(pair))))
    reverse |= {"first": pair["second"], "second": pair["first"]}
    key = jax.random.key(0)
    variables = jax.jit(both.init)(key)
    (loss, _), gradients = jax.jit(jax.value_and_grad(both.loss, has_aux=True))(
        variables, stacked(pair, empty), key
    )
    expected, _ = jax.jit(single.loss)(variables, stacked(pair, reverse), key)
    assert loss == pytest.approx(float(expected), rel=1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


def test_the_metrics_and_the_flat_wall_follow_their_definitions():
    task, rng = task_of(metric=True), np.random.default_rng(0)
    example = task.evaluation_example([record()], 0)
    example["depth"][:10] = np.nan
    cameras = [Camera(*example[name]) for name in ("camera", "second_camera")]
    second = rigid.transform(np.linalg.inv(MOTION), cameras[1].unproject(example["second_depth"]))
    truth = np.stack([cameras[0].unproject(example["depth"]), second])
    known = np.isfinite(truth).all(axis=-1)
    predicted = 3 * np.nan_to_num(truth, nan=50) + rng.normal(0, 0.8, truth.shape)
    raw = {"points": predicted[:1], "second_points": predicted[1:]}
    ours = pooling.pooled(jax.jit(task.scores)(raw, stacked(example)))

    wall = np.stack([camera.unproject(np.full(task.size, 7.0)) for camera in cameras])
    true_depth = example["depth"][known[0]]
    for suffix, points in {"": predicted, "_of_flat_wall": wall}.items():
        a, b = (x[known] / np.linalg.norm(x[known], axis=-1).mean() for x in (points, truth))
        ratio = points[0, known[0], 2] / true_depth
        ratio *= np.median(true_depth) / np.median(points[0, known[0], 2])
        expected = {
            "point_error": np.linalg.norm(a - b, axis=-1).mean(),
            "abs_rel": np.abs(ratio - 1).mean(),
            "delta1": np.mean(np.abs(np.log(ratio)) < np.log(1.25)),
        }
        assert {name: ours[name + suffix] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert ours["metric_abs_rel"] == pytest.approx(2, abs=0.05)


def test_a_pack_and_a_manifest_give_the_examples_of_their_capture(cli, tmp_path):
    capture = write_seven_scenes(tmp_path / "capture", np.arange(10) * 0.1)
    cli("pack", capture, f"--out={tmp_path / 'pack'}")
    rows = [
        f"{stem}.color.png,{stem}.depth.png,1000,{stem}.pose.txt,100,100,63.5,47.5"
        for stem in (f"capture/seq-01/frame-{n:06d}" for n in range(10))
    ]
    (tmp_path / "m.csv").write_text("\n".join(["image,depth,depth_scale,pose,fx,fy,cx,cy", *rows]))
    task = task_of()
    expected, *others = (
        task.training_example(task.open(str(tmp_path / name))[9], np.random.default_rng(0))
        for name in ("capture", "pack", "m.csv")
    )
    assert expected["is_match"].all()
    for other in others:
        for name in ("depth", "second_depth", "second_camera", "second_from_first", "pixels"):
            np.testing.assert_allclose(other[name], expected[name], atol=1e-5)
