"""Retrieval of the pairs that order does not give, and the rejection of look-alike places."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.csgraph
from scipy.spatial.transform import Rotation

from croco_jax import config
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import matchers, pair_retrieval, self_calibration, view_graph
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.matching import sift
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import PairMatcher
from croco_jax.utils.stage import Stage
from tests import walks

LENS = Lens(walks.CAMERA, (walks.SIZE, walks.SIZE))


def matched(pictures, folder):
    """Returns the sequential edges, the retrieved ones, and the matcher that verified them."""
    values = config.load("localize/sift_sfm")
    values.effort.turn_above = None
    settings = LocalizeSettings.model_validate(values.to_dict())
    images = [MatchImage.of(str(n), lambda p=p: p, LENS) for n, p in enumerate(pictures)]
    keypoints, links, ranking = (Stage(folder / name, "signature") for name in "abc")
    pairs = PairMatcher(
        matchers.build(settings, keypoints), settings.effort, settings.verification, 0
    )
    matcher = view_graph.SequentialMatcher(images, [""] * len(images), pairs, links, settings, {})
    graph, detect = matcher.match_all([]), matchers.sift_detector(settings, keypoints)
    return graph, pair_retrieval.PairRetrieval(matcher, detect, ranking).find(graph), matcher


def components(pairs, count):
    adjacency = scipy.sparse.coo_array((np.ones(len(pairs)), np.transpose([*pairs])), (count,) * 2)
    return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[0]


def rotation_errors(edges, poses):
    return [
        rigid.distance_and_angle(edge.second_from_first, poses[b] @ np.linalg.inv(poses[a]))[1]
        for (a, b), edge in edges.items()
    ]


def test_shuffled_photos_are_connected_and_a_second_run_repeats_no_work(tmp_path, monkeypatch):
    poses = [walks.pose(2 * n) for n in (0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11)]
    pictures = [walks.image(pose) for pose in poses]
    graph, found, _ = matched(pictures, tmp_path)
    assert graph.keys().isdisjoint(found)
    assert np.median([edge.inliers for edge in found.values()]) > 100
    assert components(graph | found, 12) == 1
    assert np.median(rotation_errors(found, poses)) < 1
    for name in ("nearest", "_detect_sift"):
        monkeypatch.setattr(sift, name, lambda *_: pytest.fail("It was computed again"))
    again = matched(pictures, tmp_path)[1]
    assert [(p, e.fingerprint) for p, e in again.items()] == [
        (p, e.fingerprint) for p, e in found.items()
    ]


@pytest.mark.long
def test_a_walk_that_returns_gets_a_few_loop_closures(tmp_path):
    poses = [walks.pose(step) for step in range(44)]  # A lap has 39 steps.
    graph, found, _ = matched(walks.views(44), tmp_path)
    assert any(later - earlier > 35 for earlier, later in found)
    assert len(found) < len(graph) / 8
    assert max(rotation_errors(found, poses)) < 2


def test_the_same_poster_in_two_rooms_does_not_join_them(tmp_path):
    pictures = [walks.image(walks.pose(n, room), room) for room in (0, 1) for n in range(4)]
    poster = np.random.default_rng(0).integers(256, size=(25, 25, 3)).repeat(4, 0).repeat(4, 1)
    pictures[0][60:160, 80:180] = pictures[7][90:190, 120:220] = poster
    _, found, matcher = matched(pictures, tmp_path)
    assert matcher.match_pair((0, 7)).inliers > 50
    assert not [pair for pair in found if pair[0] < 4 <= pair[1]]


def edge(poses, first, second, inliers):
    motion = poses[second] @ np.linalg.inv(poses[first])
    return view_graph.Edge(None, "", "", inliers, motion, 5.0, 1.0)


def test_a_loop_closure_that_contradicts_the_walk_s_rotation_is_dropped():
    poses = [walks.pose(step) for step in range(45)]
    graph = {(n, n + 1): edge(poses, n, n + 1, 100) for n in range(44)}
    graph[2, 41] = edge(poses, 2, 41, 60)
    # The opposite wall looks the same, and matches better than any true pair.
    graph[3, 23] = edge(poses, 3, 4, 900)
    kept = pair_retrieval.without_inconsistent_loops(graph, [(2, 41), (3, 23)])
    assert graph.keys() - kept.keys() == {(3, 23)}


def test_photos_in_no_order_are_calibrated_on_a_connected_part():
    place = np.random.default_rng(0).permutation(100)
    poses = [
        rigid.pose(Rotation.from_rotvec([0, 0.05 * n, 0]).as_matrix(), np.ones(3)) for n in place
    ]
    pairs = [(a, b) for b in range(100) for a in range(b) if abs(place[a] - place[b]) <= 2]
    graph = {pair: edge(poses, *pair, 200) for pair in pairs}
    chosen = np.sort(place[self_calibration.most_rotating_frames(graph, list(range(100)))])
    assert len(chosen) == 30
    assert np.diff(chosen).max() <= 2


@pytest.mark.long
def test_shuffled_photos_are_self_calibrated(cli, tmp_path):
    order = np.random.default_rng(0).permutation(34)
    source = walks.save(tmp_path / "photos", [walks.views(44)[n] for n in order])
    result = cli(
        "localize", *source, f"--out={tmp_path / 'out'}", "--config.effort.turn_above=None"
    )
    assert (result["sfm"], result["models"]) == (33, 1)
    assert result["intrinsics"][0] == pytest.approx(walks.CAMERA.fx, rel=0.02)
    estimated = walks.motions(tmp_path / "out")[1]
    assert walks.errors(estimated, [walks.pose(step) for step in order])[0].max() < 0.03


@pytest.mark.long
def test_shuffled_photos_refuse_a_wrong_focal_length(cli, tmp_path):
    order = np.random.default_rng(0).permutation(20)[:14]
    source = walks.save(tmp_path / "photos", [walks.views(44)[n] for n in order])
    intrinsics = ",".join(map(str, walks.CAMERA.zoomed(1.4)))
    arguments = "localize", *source, f"--out={tmp_path / 'out'}", f"--intrinsics={intrinsics}"
    assert "a focal length of about" in cli.refuses(*arguments)
