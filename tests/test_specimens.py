"""Specimens of format version 1 and of runs of release 0.4.0, which every release must open.

Never make an archive in `specimens/` again: add one for a new format.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import croco_jax
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.stereo_dataset import StereoDataset
from croco_jax.formats import images
from croco_jax.utils import files
from tests import labelled
from tests.helpers import assert_trees_equal, losses, wall_image, wall_overlap


@pytest.fixture(autouse=True)
def _format_1(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("specimens") / "format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_pairs():
    records = PairDataset.open("pairs")[:]
    assert sorted(sorted((r.first_index, r.second_index)) for r in records) == [
        [0, 1],
        [0, 2],
        [1, 2],
    ]
    for record in records:
        assert (record.scene, record.first_name) == (
            "wall",
            f"seq-01/frame-{record.first_index:06d}.color.png",
        )
        apart = 0.1 * (record.first_index - record.second_index)
        assert record.overlap == pytest.approx(wall_overlap(apart), abs=0.01)
        stored, whole = images.read_image(record.second), wall_image(0.1 * record.second_index)
        assert stored.shape == (16, 21, 3)
        np.testing.assert_allclose(stored.mean(axis=(0, 1)), whole.mean(axis=(0, 1)), atol=2)


def test_a_checkpoint_and_its_export_are_the_same_model(cli):
    assert_trees_equal(*(croco_jax.load(name).variables for name in ("run", "model.safetensors")))
    assert cli("evaluate", "run", "--data=pairs")["loss"] == pytest.approx(1.110652, rel=1e-4)


def test_a_run_resumes_with_its_optimiser(cli):
    Path("own.py").write_text(
        f"def get_config(): return {files.read_json(Path('run/config.json'))}"
    )
    result = cli("train", "--config=own.py", "--workdir=run", "--config.steps=3")
    assert "Resuming at step 2" in cli.stderr
    assert result["loss"] == pytest.approx(1.091250, rel=1e-4)
    assert cli("evaluate", "run", "--data=pairs")["loss"] == pytest.approx(1.109373, rel=1e-5)


def test_hints(cli):
    footage = StereoDataset("footage", None, "train", (32, 64), False, "hints")
    for frame in footage.frames:
        hint = footage.hint(frame)
        assert np.mean(hint > 0) > 0.7 and np.median(hint[hint > 0]) == pytest.approx(4, abs=0.01)
    assert cli("hints", "footage", "--out=hints")["made"] == 0


def test_a_packed_dataset():
    [sample] = labelled.samples("packed", "flow")
    np.testing.assert_array_equal(sample["flow"], np.full((40, 48, 2), (1, 0)))
    np.testing.assert_array_equal(sample["second"], np.roll(sample["first"], 1, axis=1))


@pytest.fixture
def commands_of_0_4_0(tmp_path, monkeypatch):
    """Unpacks two runs that were stopped at step 2 of 4, and returns their flags and losses."""
    with tarfile.open(Path(__file__).with_name("specimens") / "runs_of_0_4_0.tar.xz") as archive:
        archive.extractall(tmp_path / "0.4.0", filter="data")
    monkeypatch.chdir(tmp_path / "0.4.0")
    return files.read_json(Path("commands.json"))


@pytest.mark.parametrize("run", ["pretrain", "flow"])
def test_a_run_of_0_4_0_resumes_with_the_same_command(commands_of_0_4_0, cli, run):
    """One validated on its training pairs. The other paired frames by their numbers, and had the
    decoder's depth that it asked for replaced."""
    stored = commands_of_0_4_0[run]
    result = cli("train", f"--workdir={run}", *stored["flags"])
    assert "Resuming at step 2" in cli.stderr
    assert list(losses(Path(run)).values()) == pytest.approx(
        list(stored["losses"].values()), rel=1e-4
    )
    assert not {"validation/loss", "best_step"} & result.keys()
    assert cli("train", f"--workdir={run}", *stored["flags"])["step"] == 4
    assert "seed" in cli.refuses("train", f"--workdir={run}", *stored["flags"], "--config.seed=1")


def test_a_dataset_of_0_4_0_stays_the_same_and_is_known_to_be_trained_on(commands_of_0_4_0, cli):
    before = PairDataset.open("pairs").fingerprint
    assert cli("evaluate", "pretrain", "--data=pairs")["trained_on"] is True
    Path("wall").rename("renamed")
    assert cli("pairs", "renamed", "--out=pairs", "--size=16", "--max_pairs=8")["pairs"] == 8
    assert PairDataset.open("pairs").fingerprint == before
