"""Flow and pose pair frames by their co-visibility, at any frame rate."""

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.errors import InputError
from tests import walks
from tests.helpers import make_config, save, wall_overlap, write_seven_scenes


def opened(name, path, use="train", **changes):
    values = make_config(f"{name}/tiny", {f"task.{key}": value for key, value in changes.items()})
    return tasks.build(values, tasks.Compute()).open(f"{path}@all", use=use)


def positions(dataset):
    return np.array([dataset.positions(n) for n in range(len(dataset))])


@pytest.mark.parametrize("name", ["flow", "pose"])
@pytest.mark.parametrize("step", [0.05, 0.3])
def test_training_pairs_span_the_overlaps_that_are_allowed(tmp_path, name, step):
    xs = np.arange(30) * step
    pairs = positions(opened(name, write_seven_scenes(tmp_path, xs), min_overlap=0.6))
    overlaps = np.array([wall_overlap(baseline) for baseline in np.diff(xs[pairs])[:, 0]])
    assert 0.59 < overlaps.min() < 0.7 and overlaps.max() > 0.88
    assert set(pairs[:, 0]) == set(range(30))
    assert 0.35 < np.mean(pairs[:, 1] > pairs[:, 0]) < 0.65


def test_pairs_do_not_depend_on_the_order_of_reading_or_on_packing(cli, tmp_path):
    capture = walks.save_capture(tmp_path / "room", np.arange(10) * 0.7)
    cli("pack", capture, f"--out={tmp_path / 'packed'}")
    packed = opened("flow", tmp_path / "packed")
    backwards = [packed.positions(n) for n in reversed(range(len(packed)))]
    np.testing.assert_array_equal(backwards[::-1], positions(opened("flow", capture)))


def test_a_frame_without_a_partner_is_passed_over_and_a_capture_without_any_refused(tmp_path):
    lonely = write_seven_scenes(tmp_path / "a", [0, 0.2, 5, 10, 10.2])
    assert {tuple(p) for p in positions(opened("flow", lonely))} == {(0, 1), (1, 0), (3, 4), (4, 3)}
    with pytest.raises(InputError, match=r"Lower task\.min_overlap"):
        opened("flow", write_seven_scenes(tmp_path / "b", [0, 2, 4]))
    assert len(opened("flow", tmp_path / "b", frame_gap=1)) == 6


def test_a_distant_scene_has_pairs_too(tmp_path):
    """Its points are 40 cm apart, far more than the 5 cm within which `pairs` wants a neighbour."""
    write_seven_scenes(tmp_path, [0, 3.3, 6.6])
    for path in tmp_path.glob("*/*.depth.png"):
        save(path, np.full((96, 128), 40_000, np.uint16))
    assert len({tuple(pair) for pair in positions(opened("flow", tmp_path))}) >= 4


@pytest.mark.parametrize(("step", "gap"), [(0.03, 4), (0.3, 1)])
def test_scored_pairs_have_the_same_least_motion_at_any_frame_rate(tmp_path, step, gap):
    """4% of the image is 10.2 cm of the wall."""
    dataset = opened("flow", write_seven_scenes(tmp_path, np.arange(12) * step), "test")
    assert positions(dataset).tolist() == [[n, n + gap] for n in range(12 - gap)]


def test_the_published_pose_recipe_keeps_its_own_pairs():
    task = make_config("pose/seven_scenes_b16", {})["task"]
    assert (task["frame_gap"], task["neighbours"], task["protocol"]) == (10, 20, "localization")
