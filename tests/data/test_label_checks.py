"""Mistakes in depth and poses are refused before the first step."""

import shutil

import numpy as np
import PIL.Image
import pytest

from tests.helpers import save
from tests.labelled import opened, texture, write_map

OPENGL = np.diag([1, -1, -1, 1])


def in_millimetres(pose):
    pose[:3, 3] *= 1000
    return pose


@pytest.fixture
def kitchen(real_data, tmp_path):
    (copy := tmp_path / "kitchen").mkdir()
    for number in range(0, 200, 10):
        for file in real_data.glob(f"7scenes/redkitchen/seq-01/frame-{number:06d}.*"):
            shutil.copyfile(file, copy / file.name)
    return copy


@pytest.mark.parametrize(
    ("kind", "change", "shown"),
    [
        ("pose", np.linalg.inv, "inverted"),
        ("pose", lambda pose: pose @ OPENGL, "OpenGL"),
        ("pose", in_millimetres, "factor of 1000"),
        ("depth", lambda depth: depth.clip(0, 13000) * 5, "factor of 5"),
        ("depth", lambda depth: (depth // 20).astype(np.uint8), "16-bit"),
        ("depth", lambda depth: (depth // 20).clip(0, 255), "8 bits"),
        ("depth", lambda depth: (depth // 20).clip(0, 255) * 257, "8 bits"),
        ("depth", lambda depth: depth // 1000, "other units"),
    ],
)
def test_a_spoilt_capture_is_refused(kitchen, cli, tmp_path, kind, change, shown):
    assert len(opened(kitchen, "depth")) == 20
    for file in kitchen.glob(f"*.{kind}.*"):
        save(file, change(np.loadtxt(file) if kind == "pose" else np.asarray(PIL.Image.open(file))))
    run = tmp_path / "run"
    assert shown in cli.refuses(
        "train", "--config=pose/tiny", f"--workdir={run}", f"--config.data.path={kitchen}"
    )
    assert not run.exists()


def test_millimetres_are_not_taken_for_metres(cli, tmp_path):
    save(tmp_path / "rgb/a.png", texture(0))
    write_map(tmp_path / "depth/a.npy", np.full((40, 48), 2500.0))
    train = "train", f"--workdir={tmp_path / 'run'}", f"--config.data.path={tmp_path}"
    assert "millimetres" in cli.refuses(*train, "--config=depth/tiny")

    write_map(tmp_path / "depth/a.npy", np.full((40, 48), 2.5))
    assert "no poses" in cli.refuses(*train, "--config=flow/tiny")
    assert "Middlebury" in cli.refuses(*train, "--config=stereo/tiny")
    write_map(tmp_path / "depth/a.npy", np.full((20, 24), 2.5))
    assert "differ in size" in cli.refuses(*train, "--config=depth/tiny")
