"""Flow and pose pair frames by their co-visibility, at any frame rate, or by their numbers."""

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.data import frame_pairs
from croco_jax.errors import InputError
from tests import labelled, walks
from tests.helpers import (
    make_config,
    save,
    wall_overlap,
    write_scannet,
    write_seven_scenes,
    write_tum,
)
from tests.labelled import (
    warp_errors,
)


def opened(name, path, use="train", **changes):
    values = make_config(f"{name}/tiny", {f"task.{key}": value for key, value in changes.items()})
    return tasks.build(values, tasks.Compute()).open(f"{path}@all", use=use)


def positions(dataset):
    return np.array([dataset.positions(n) for n in range(len(dataset))])


@pytest.mark.parametrize("name", ["flow", "pose", "pointmap"])
@pytest.mark.parametrize("step", [0.05, 0.3])
def test_covisible_training_pairs_span_the_allowed_overlaps(tmp_path, name, step):
    xs = np.arange(30) * step
    pairs = positions(opened(name, write_seven_scenes(tmp_path, xs), min_overlap=0.6))
    overlaps = np.array([wall_overlap(baseline) for baseline in np.diff(xs[pairs])[:, 0]])
    assert 0.59 < overlaps.min() < 0.7 and overlaps.max() > 0.88
    assert set(pairs[:, 0]) == set(range(30))
    assert 0.35 < np.mean(pairs[:, 1] > pairs[:, 0]) < 0.65


def test_pointmaps_pair_views_between_which_the_camera_has_looked_away(tmp_path):
    xs = np.array([0, 5, 10, 0.3, 5.3, 10.3])
    pairs = positions(opened("pointmap", write_seven_scenes(tmp_path, xs), loop_closures=True))
    assert set(map(tuple, pairs)) == {(n, (n + 3) % 6) for n in range(6)}


def test_covisible_pairs_do_not_depend_on_the_order_of_reading_or_on_packing(cli, tmp_path):
    capture = walks.save_capture(tmp_path / "room", np.arange(10) * 0.7)
    cli("pack", capture, f"--out={tmp_path / 'packed'}")
    packed = opened("flow", tmp_path / "packed")
    backwards = [packed.positions(n) for n in reversed(range(len(packed)))]
    np.testing.assert_array_equal(backwards[::-1], positions(opened("flow", capture)))


def test_a_frame_without_a_covisible_partner_is_skipped_and_a_capture_without_any_refused(tmp_path):
    lonely = write_seven_scenes(tmp_path / "a", [0, 0.2, 5, 10, 10.2])
    assert {tuple(p) for p in positions(opened("flow", lonely))} == {(0, 1), (1, 0), (3, 4), (4, 3)}
    with pytest.raises(InputError, match=r"Lower task\.min_overlap"):
        opened("flow", write_seven_scenes(tmp_path / "b", [0, 2, 4]))
    assert len(opened("flow", tmp_path / "b", frame_gap=1)) == 6


def test_covisible_pairs_can_be_resized_and_grouped_by_scene(tmp_path):
    for name in ("a", "b"):
        write_seven_scenes(tmp_path / name, [0, 0.2, 0.4])
    pairs = opened("flow", tmp_path)
    small, scenes = pairs.at_size(24), pairs.by_scene()
    assert small[0].load()["first"].shape == (24, 32, 3)
    np.testing.assert_array_equal(positions(small), positions(pairs))
    assert set(positions(scenes["a"]).flat) == {0, 1, 2}
    assert set(positions(scenes["b"]).flat) == {3, 4, 5}


def test_a_distant_scene_has_covisible_pairs_too(tmp_path):
    """The scene's points are 40 cm apart, far more than the 5 cm tolerance of `pairs`."""
    write_seven_scenes(tmp_path, [0, 3.3, 6.6])
    for path in tmp_path.glob("*/*.depth.png"):
        save(path, np.full((96, 128), 40_000, np.uint16))
    assert len({tuple(pair) for pair in positions(opened("flow", tmp_path))}) >= 4


@pytest.mark.parametrize(("step", "gap"), [(0.03, 4), (0.3, 1)])
def test_evaluation_pairs_have_the_same_minimum_motion_at_any_frame_rate(tmp_path, step, gap):
    """4% of the image is 10.2 cm of the wall."""
    dataset = opened("flow", write_seven_scenes(tmp_path, np.arange(12) * step), "test")
    assert positions(dataset).tolist() == [[n, n + gap] for n in range(12 - gap)]


def test_the_published_pose_recipe_keeps_its_own_pairs():
    task = make_config("pose/seven_scenes_b16", {})["task"]
    assert (task["frame_gap"], task["neighbours"], task["protocol"]) == (10, 20, "localization")


def test_the_real_capture_gives_flow_and_holds_out_its_last_fifth(real_data):
    numbers = {
        split: [
            e.view.index for e in labelled.opened(real_data / "7scenes", "depth", split).entries
        ]
        for split in ("train", "test")
    }
    assert numbers == {"train": list(range(0, 800, 5)), "test": list(range(800, 1000, 5))}
    pairs = frame_pairs.pairs_by_number(
        labelled.opened(real_data / "7scenes", "depth", "800-995"), 10, False
    )
    assert len(pairs) == 38
    warped, plain = np.mean(
        [warp_errors(frame_pairs.with_flow(r.load())) for r in pairs[::6]], axis=0
    )
    assert warped < 0.55 * plain


@pytest.mark.parametrize("write", [write_seven_scenes, write_scannet, write_tum])
def test_every_capture_gives_the_flow_of_its_wall(tmp_path, write):
    pairs = frame_pairs.pairs_by_number(
        labelled.opened(write(tmp_path, [0, 0.1, 0.2]), "depth"), 2, False
    )
    [sample] = [frame_pairs.with_flow(record.load()) for record in pairs[:]]
    pixels = 0.2 * 100 / 2 * sample["first"].shape[1] / 128
    np.testing.assert_allclose(np.nanmean(sample["flow"], axis=(0, 1)), [-pixels, 0], atol=0.02)
