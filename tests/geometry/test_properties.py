"""What holds for any geometry, any map in a file, and any value of a flag."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from croco_jax import config
from croco_jax.data import pipeline
from croco_jax.errors import InputError
from croco_jax.formats import flow, trajectories
from croco_jax.geometry import procrustes, reprojection, rigid, sampling
from croco_jax.geometry.cameras import Camera, Distortion, Lens
from croco_jax.weights import croco
from tests import absurd
from tests.labelled import write_map


def vectors(reach, length=3):
    return st.lists(st.floats(-reach, reach, width=32), min_size=length, max_size=length).map(
        np.array
    )


def motions(radians=4, metres=64):
    rotations = vectors(radians).map(lambda vector: Rotation.from_rotvec(vector).as_matrix())
    return st.builds(rigid.pose, rotations, vectors(metres))


cameras = st.builds(Camera, *[st.floats(20, 200)] * 2, *[st.floats(0, 16)] * 2)
sizes = st.tuples(st.integers(2, 40), st.integers(2, 40))
rngs = st.integers(0, 999).map(np.random.default_rng)


@given(motions(), motions(), motions())
def test_separation_is_symmetric_and_the_same_in_any_world(a, b, world):
    expected = rigid.distance_and_angle(a, b)
    np.testing.assert_allclose(rigid.distance_and_angle(b @ world, a @ world), expected, atol=1e-6)
    assert rigid.is_rigid(a @ b) and not rigid.is_rigid(a @ np.diag([1, 1, -1, 1]))


@given(cameras, sizes, sizes, rngs)
def test_a_resized_camera_sees_a_point_where_the_resized_image_has_it(camera, old, new, rng):
    seen = sampling.resize_map(camera.unproject(np.ones(old, np.float32)), new)
    at = camera.after(sampling.resize_matrix(old, new)).project(seen * rng.uniform(1, 9, (*new, 1)))
    source = sampling.apply_homography(sampling.resize_matrix(new, old), sampling.pixel_grid(new))
    inside = ((source >= 0) & (source <= np.subtract(old[::-1], 1))).all(axis=-1)
    np.testing.assert_allclose(at[inside], sampling.pixel_grid(new)[inside], atol=2e-3)


@given(cameras, motions(0.25, 0.25), rngs)
def test_the_flow_of_a_still_scene_is_opencvs_on_the_host_and_in_jax(camera, motion, rng):
    depth = rng.uniform(2, 9, (6, 8)).astype(np.float32)
    points, turn = camera.unproject(depth).reshape(-1, 3), cv2.Rodrigues(motion[:3, :3])[0]
    expected = cv2.projectPoints(points, turn, motion[:3, 3].copy(), camera.matrix, None)[0]
    flow = sampling.rigid_flow(depth, camera, camera, motion)
    traced = reprojection.project(depth[None], np.array([camera]), motion[None, :3])
    for found in (flow + sampling.pixel_grid((6, 8)), np.stack(traced, axis=-1)):
        np.testing.assert_allclose(found.ravel(), expected.ravel(), atol=1e-2)


@given(cameras, vectors(0.125, 2), rngs)
def test_undistorting_undoes_opencvs_distortion(camera, terms, rng):
    rays, distortion = rng.uniform(-0.5, 0.5, (9, 2)), (*terms, 0.001, -0.002)
    points, still = np.pad(rays, ((0, 0), (0, 1)), constant_values=1), np.zeros(3)
    pixels = cv2.projectPoints(points, still, still, camera.matrix, np.array(distortion))[0][:, 0]
    np.testing.assert_allclose(
        Lens(camera, (32, 32), Distortion(distortion)).undistort(pixels), rays, atol=1e-4
    )


@given(motions(), vectors(2))
def test_the_nearest_rotation_ignores_a_stretch(motion, exponents):
    found = procrustes.nearest_rotation(motion[:3, :3] * 2**exponents)
    np.testing.assert_allclose(found, motion[:3, :3], atol=1e-4)


@given(vectors(2, 6))
def test_a_motion_vector_is_scipys_and_so_is_its_inverse(vector):
    expected = rigid.pose(Rotation.from_rotvec(vector[:3]).as_matrix(), vector[3:])
    for invert, matrix in ((False, expected), (True, np.linalg.inv(expected))):
        np.testing.assert_allclose(
            reprojection.pose_from_axis_angle(vector[None], invert)[0], matrix[:3], atol=1e-5
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(st.lists(motions(), min_size=2, max_size=4))
def test_written_trajectories_are_read_back(folder, poses):
    poses = np.array(poses)
    poses[0, 0, 3] += 200  # Poses that never move are a blank submission.
    times = np.arange(len(poses), dtype=float)
    (folder / "tum").write_text(trajectories.encode_tum(times, poses, ""))
    entries = [
        trajectories.ChallengeRow(f"{time}.jpg", "1", str(time), time, None) for time in times
    ]
    (folder / "csv").write_bytes(trajectories.encode_submission(entries, poses))
    table = [entry.cam_from_world for entry in trajectories.read_challenge_table(folder / "csv")]
    for found in (trajectories.read_tum_poses(folder / "tum", times), table):
        np.testing.assert_allclose(np.linalg.inv(found), poses, atol=1e-5)


@pytest.mark.parametrize("suffix", [".flo", ".pfm", ".npy"])
@given(sizes, rngs, st.integers(1, 200))
def test_a_map_is_read_whole_or_not_at_all(folder, suffix, size, rng, cut):
    values = rng.normal(0, 99, (*size, 3 if suffix == ".pfm" else 2)).astype(np.float32)
    write_map(path := folder / f"flow{suffix}", values)
    np.testing.assert_array_equal(flow.read_flow(path), values[..., :2])
    whole = path.read_bytes()
    path.write_bytes(whole[:-cut])
    with pytest.raises(InputError, match=path.name):
        flow.read_flow(path)
    spoilt = bytearray(whole)
    spoilt[cut % 80 % len(whole)] = rng.integers(256)
    path.write_bytes(spoilt)
    with contextlib.suppress(InputError):
        assert flow.read_flow(path).shape[-1] == 2


def test_absurd_headers_are_refused_under_a_memory_cap(tmp_path):
    program = [sys.executable, "-m", "tests.absurd", tmp_path]
    outcomes = json.loads(subprocess.check_output(program, cwd=Path(__file__).parents[2]))
    assert outcomes == dict.fromkeys(absurd.FILES, "refused")


LITERALS = st.one_of(
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.tuples(st.integers(), st.integers()),
    st.text().filter(lambda text: text != "None"),
)
JUNK = st.text("()[]{},:'\"=*-.1e aN\\\0", max_size=12)


@given(LITERALS, JUNK)
def test_a_flag_gives_its_value_or_a_message(value, junk):
    old = {"section": {"key": type(value)()}}
    assert config.overridden(old, [f"--config.section.key={value}"]) == {"section": {"key": value}}
    with contextlib.suppress(InputError):
        new = config.overridden(old, [f"--config.section.key={junk}"])["section"]["key"]
        assert new is None or isinstance(new, type(value))


@given(st.dictionaries(st.sampled_from(list(croco.DEFAULTS)), LITERALS), JUNK)
def test_a_stored_constructor_call_gives_its_keywords_or_a_message(keywords, junk):
    call = f"CroCoNet({', '.join(f'{key}={value!r}' for key, value in keywords.items())})"
    assert croco._parse_call(Path(), call) == keywords
    with contextlib.suppress(InputError):
        assert isinstance(croco._parse_call(Path(), f"CroCoNet(a={junk})"), dict)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "é b/c", "gs://b/1", "rooms:3"]), st.none() | st.floats(1e-3, 1e3)
        )
    )
)
def test_datasets_and_their_weights_are_parted(entries):
    text = ", ".join(path if weight is None else f"{path}:{weight}" for path, weight in entries)
    assert pipeline.split_paths(text, "data.path") == entries
