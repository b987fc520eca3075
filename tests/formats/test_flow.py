"""Reading optical flow and disparity files."""

import contextlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from croco_jax.errors import InputError
from croco_jax.formats import flow
from tests.geometry.strategies import rngs, sizes
from tests.labelled import write_map


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.parametrize("suffix", [".flo", ".pfm", ".npy"])
@given(sizes, rngs, st.integers(1, 200))
def test_a_flow_file_is_read_whole_or_not_at_all(folder, suffix, size, rng, cut):
    values = rng.normal(0, 99, (*size, 3 if suffix == ".pfm" else 2)).astype(np.float32)
    write_map(path := folder / f"flow{suffix}", values)
    np.testing.assert_array_equal(flow.read_flow(path), values[..., :2])
    whole = path.read_bytes()
    path.write_bytes(whole[:-cut])
    with pytest.raises(InputError, match=path.name):
        flow.read_flow(path)
    damaged = bytearray(whole)
    damaged[cut % 80 % len(whole)] = rng.integers(256)
    path.write_bytes(damaged)
    with contextlib.suppress(InputError):
        assert flow.read_flow(path).shape[-1] == 2


def test_flow_and_disparity_files_are_read_as_opencv_reads_them(real_data):
    flo = real_data / "MPI-Sintel/training/flow/alley_1/frame_0001.flo"
    np.testing.assert_array_equal(flow.read_flow(flo), cv2.readOpticalFlow(str(flo)))
    assert flow.encode_flo(flow.read_flow(flo)) == flo.read_bytes()
    pfm = real_data / "MiddEval3/trainingQ/Teddy/disp0GT.pfm"
    expected = cv2.imread(str(pfm), -1)
    scale = abs(float(pfm.read_bytes().split()[3]))  # OpenCV divides by it; Middlebury does not.
    known = np.isfinite(expected) & (expected > 0)
    np.testing.assert_allclose(
        flow.read_disparity(pfm)[..., 0], np.where(known, expected * scale, np.nan), 1e-5
    )


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"PIEH" + np.array([2**30, 2**30], "<i4").tobytes(),
        b"Pf\n999999999 9\n-1\n",
        b"PIEH\xff\xff\xff\xff\1\0\0\0",
    ],
)
@pytest.mark.parametrize("suffix", [".flo", ".pfm", ".png", ".npy"])
def test_a_damaged_flow_file_is_named(tmp_path, content, suffix):
    (path := tmp_path / f"odd{suffix}").write_bytes(content)
    with pytest.raises(InputError, match="odd"):
        flow.read_flow(path)
