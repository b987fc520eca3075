"""COLMAP's models, whole and damaged."""

import signal
import struct
import subprocess
import sys

import numpy as np
import pycolmap
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import colmap_files
from tests import damage

NAMES = ("cameras", "rigs", "frames", "images", "points3D")


@pytest.fixture(scope="module")
def model():
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=2, num_cameras_per_rig=3, num_frames_per_rig=2, num_points3D=20
    )
    return pycolmap.synthesize_dataset(options)


def refusal(folder):
    with pytest.raises(InputError, match="damaged COLMAP model") as error:
        colmap_files.read_model(folder)
    return str(error.value)


def test_a_model_with_rigs_reads_back(model, tmp_path):
    colmap_files.write_model(model, tmp_path / "0")
    model.write_text(tmp_path)
    for folder in (tmp_path / "0", tmp_path):
        assert colmap_files.read_model(folder).summary() == model.summary()


@pytest.mark.parametrize("camera_model", list(pycolmap.CameraModelId.__members__)[1:])
def test_every_camera_model_reads_in_a_model_from_before_rigs(tmp_path, camera_model):
    camera = pycolmap.Camera.create_from_model_name(1, camera_model, 9, 16, 16)
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(camera)
    image = pycolmap.Image(name="a.jpg", camera_id=1, image_id=1)
    model.add_image_with_trivial_frame(image, pycolmap.Rigid3d())
    model.write(tmp_path)
    (tmp_path / "rigs.bin").unlink()
    (tmp_path / "frames.bin").unlink()
    assert colmap_files.read_model(tmp_path).camera(1).model_name == camera_model


@pytest.mark.parametrize("name", NAMES)
def test_a_binary_file_that_is_cut_anywhere_is_named_and_never_reaches_colmap(
    model, tmp_path, monkeypatch, name
):
    model.write(tmp_path)
    monkeypatch.delattr(pycolmap, "Reconstruction")
    whole = (path := tmp_path / f"{name}.bin").read_bytes()
    for length in {*range(min(100, len(whole))), *range(0, len(whole), 37), len(whole) - 1}:
        path.write_bytes(whole[:length])
        assert refusal(tmp_path).startswith(f"{path}: ")


@pytest.mark.parametrize("suffix", [".bin", ".txt"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_damaged_file_is_named_unless_the_model_is_still_plausible(
    model, tmp_path, kind, name, suffix
):
    (model.write_binary if suffix == ".bin" else model.write_text)(tmp_path)
    whole, messages = (path := tmp_path / f"{name}{suffix}").read_bytes(), []
    for seed in range(20):
        path.write_bytes(whole)
        damage.apply(kind, path, seed)
        try:
            read = colmap_files.read_model(tmp_path)
        except InputError as error:
            messages.append(str(error))
        else:
            assert read.num_points3D() == model.num_points3D()
            assert read.num_reg_images() == model.num_reg_images()
    assert all(path.name in message for message in messages)
    assert messages or kind == "flipped"


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize(("name", "offset"), [("points3D", 16), ("frames", 16), ("frames", 48)])
def test_an_impossible_position_or_rotation_is_refused(model, tmp_path, name, offset, value):
    model.write(tmp_path)
    with (tmp_path / f"{name}.bin").open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<d", value))
    assert f"{name}.bin" in refusal(tmp_path)


def test_sigterm_prints_no_stack_trace_once_colmap_is_loaded():
    script = (
        "import signal; from croco_jax.formats import colmap_files; "
        "colmap_files.configure_logging(); signal.raise_signal(signal.SIGTERM)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (run.returncode, run.stderr) == (-signal.SIGTERM, b"")
