"""Every fine-tuning task learns: on unseen examples it has under half the best constant's error.

The answers vary from example to example and from pixel to pixel, so a label that augmentation has
left out of line with its image, or a wrong sign in a loss, fails here. The scores are computed in
this file, from `Model.predict`. Depth Hints has its own test in `test_depth_hints.py`.
"""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import croco_jax
from croco_jax.data import frame_pairs
from tests.helpers import DISTANCE, flags, save, wall_image, write_seven_scenes
from tests.labelled import texture, write_map

pytestmark = pytest.mark.long

SIZE = (32, 32)
TRAINING, UNSEEN = range(200), range(1000, 1020)
COLOURS = np.array([[110, 110, 110], [220, 40, 40], [40, 200, 60]])  # The wall and two boxes.
DEPTHS = np.array([4.0, 1.0, 2.0])
NORMALS = np.array([[128, 128, 255], [255, 128, 128], [128, 0, 128]], np.uint8)


@pytest.fixture
def fine_tune(cli, tmp_path):
    def train(task, steps, changes=None):
        settings = {"data.path": tmp_path / "data", "steps": steps, "task.image_size": SIZE}
        settings |= {"task.color.recolor": False} | (changes or {})  # Here colour is the cue.
        if task != "segmentation":
            settings["task.short_side"] = SIZE[0]
        cli("train", f"--config={task}/tiny", f"--workdir={tmp_path / 'run'}", *flags(settings))
        return croco_jax.load(tmp_path / "run")

    return train


def shifted_pair(seed, along_rows):
    """Returns two crops of one texture, and the flow (u, v) from the first to the second."""
    rng, whole = np.random.default_rng(seed), texture(seed, (48, 48))
    u, v = (-rng.integers(1, 7), 0) if along_rows else rng.integers(-3, 4, 2)
    return whole[8:40, 8:40], whole[8 - v : 40 - v, 8 - u : 40 - u], np.float32([u, v])


def boxes(seed):
    """Returns an image of two boxes before a wall, and the index of each pixel's surface."""
    rng, surface = np.random.default_rng(seed), np.zeros(SIZE, np.uint8)
    for index in (2, 1):
        top, left = rng.integers(0, 17, 2)
        surface[top : top + 16, left : left + 16] = index
    return (COLOURS[surface] + rng.integers(-20, 20, (*SIZE, 3))).astype(np.uint8), surface


def share_of_constant_error(predicted, ground_truth):
    """Returns the mean absolute error over that of each pixel's median, the best constant."""
    predicted, ground_truth = np.asarray(predicted, float), np.asarray(ground_truth, float)
    constant = np.median(ground_truth, axis=0)
    return np.abs(predicted - ground_truth).mean() / np.abs(constant - ground_truth).mean()


def test_flow_learns(fine_tune, tmp_path):
    for n in TRAINING:
        first, second, flow = shifted_pair(n, along_rows=False)
        save(tmp_path / f"data/{n:05d}_img1.ppm", first)
        save(tmp_path / f"data/{n:05d}_img2.ppm", second)
        write_map(tmp_path / f"data/{n:05d}_flow.flo", np.full((*SIZE, 2), flow))
    model = fine_tune("flow", 700)
    first, second, flow = map(np.stack, zip(*(shifted_pair(n, False) for n in UNSEEN), strict=True))
    assert share_of_constant_error(model.predict(first, second)["flow"], flow[:, None, None]) < 0.5


def test_stereo_learns(fine_tune, tmp_path):
    for n in TRAINING:
        left, right, flow = shifted_pair(n, along_rows=True)
        save(tmp_path / f"data/{n}/im0.png", left)
        save(tmp_path / f"data/{n}/im1.png", right)
        write_map(tmp_path / f"data/{n}/disp0GT.pfm", np.full(SIZE, -flow[0]))
    model = fine_tune("stereo", 1500)
    left, right, flow = map(np.stack, zip(*(shifted_pair(n, True) for n in UNSEEN), strict=True))
    disparity = model.predict(left, right)["disparity"]
    assert share_of_constant_error(disparity, -flow[:, :1, None]) < 0.5


def test_depth_learns(fine_tune, tmp_path):
    for n in TRAINING:
        image, surface = boxes(n)
        save(tmp_path / f"data/room/rgb_{n:05d}.jpg", image)
        millimetres = (1000 * DEPTHS[surface]).astype(np.uint16)
        write_map(tmp_path / f"data/room/sync_depth_{n:05d}.png", millimetres)
    model = fine_tune("depth", 800)
    image, surface = map(np.stack, zip(*map(boxes, UNSEEN), strict=True))
    assert share_of_constant_error(model.predict(image)["depth"], DEPTHS[surface]) < 0.5


def test_segmentation_learns(fine_tune, tmp_path):
    for n in TRAINING:
        image, surface = boxes(n)
        save(tmp_path / f"data/images/training/{n}.jpg", image)
        write_map(tmp_path / f"data/annotations/training/{n}.png", surface + 1)
    model = fine_tune("segmentation", 300)
    image, surface = map(np.stack, zip(*map(boxes, UNSEEN), strict=True))
    one_hot = np.eye(151)
    labels = model.predict(image)["labels"]
    assert share_of_constant_error(one_hot[labels], one_hot[surface + 1]) < 0.5


def test_taskonomy_learns(fine_tune, tmp_path):
    for n in TRAINING:
        image, surface = boxes(n)
        save(tmp_path / f"data/rgb/house/point_{n}_view_0_domain_rgb.png", image)
        save(tmp_path / f"data/normal/house/point_{n}_view_0_domain_normal.png", NORMALS[surface])
    model = fine_tune("taskonomy", 800)
    image, surface = map(np.stack, zip(*map(boxes, UNSEEN), strict=True))
    assert share_of_constant_error(model.predict(image)["normal"], NORMALS[surface] / 255) < 0.5


def test_the_linear_probe_learns(fine_tune, finished_run, tmp_path):
    def tinted(seed):
        return (texture(seed, SIZE) // 2 + COLOURS[seed % 3] // 2).astype(np.uint8)

    for n in TRAINING:
        save(tmp_path / f"data/{n % 3}/{n}.png", tinted(n))
    model = fine_tune("probe", 100, {"init_from": finished_run})
    probabilities = model.predict(np.stack([tinted(n) for n in UNSEEN]))["probabilities"]
    assert np.mean(probabilities.argmax(axis=-1) == np.array(UNSEEN) % 3) > 0.8  # Chance is 1/3.


def test_pose_learns(fine_tune, tmp_path):
    """The camera slides along a wall, so the translation between two frames is all there is."""
    write_seven_scenes(tmp_path / "data", np.arange(60) * 0.03)
    model = fine_tune("pose", 500, {"task.turn": 0, "task.shared_turn": 0})
    rng = np.random.default_rng(0)
    starts, steps = rng.uniform(2.2, 2.8, 20), rng.uniform(-0.2, 0.2, 20)
    first, second = (np.stack([wall_image(x) for x in xs]) for xs in (starts, starts + steps))
    motion = model.predict(first, second)["second_from_first"]
    assert share_of_constant_error(motion[:, 0, 3], -steps) < 0.5


def test_pointmap_learns_and_evaluate_scores_the_pose_of_predict(fine_tune, cli, tmp_path):
    """The camera slides along a wall, so a flat wall is wrong only by the motion."""
    write_seven_scenes(tmp_path / "data", np.arange(40) * 0.1)
    small = {"task.image_size": (24, 32), "task.matches": 64, "model.decoder.depth": 1}
    model = fine_tune(
        "pointmap", 400, small | {"task.turn": 0, "task.shared_turn": 0, "task.mirror": 0}
    )
    rng = np.random.default_rng(0)
    starts, steps = rng.uniform(1, 2, 20), rng.uniform(-0.6, 0.6, 20)
    first, second = (np.stack([wall_image(x) for x in xs]) for xs in (starts, starts + steps))
    predicted = model.predict(first, second)
    scales = DISTANCE / np.median(predicted["depth"], axis=(1, 2))
    shifts = (predicted["second_points"] - predicted["points"])[..., 0].mean(axis=(1, 2))
    assert share_of_constant_error(scales * shifts, steps) < 0.5
    assert share_of_constant_error(scales * predicted["second_from_first"][:, 0, 3], -steps) < 0.5

    data = f"{tmp_path / 'data'}@0-15"
    result = cli("evaluate", tmp_path / "run", f"--data={data}", "--config.task.frame_gap=4")
    assert result["point_error"] < 0.5 * result["point_error_of_flat_wall"]
    assert result["median_translation_m"] < 0.5 * result["median_translation_m_of_no_motion"]
    assert result["median_translation_m_of_no_motion"] == pytest.approx(0.4)
    pairs = frame_pairs.pairs_by_number(model.task.open(data).frames, 4, training=False)
    examples = [model.task.evaluation_example(pairs, n) for n in range(len(pairs))]
    views = (np.stack([example[name] for example in examples]) for name in ("first", "second"))
    rotations = Rotation.from_matrix(model.predict(*views)["second_from_first"][:, :3, :3])
    expected = np.degrees(np.median(rotations.magnitude()))
    assert result["median_rotation_deg"] == pytest.approx(expected, abs=0.02)
