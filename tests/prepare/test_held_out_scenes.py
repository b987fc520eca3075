"""A scene keeps its split, however it is copied, linked or renamed."""

import os
import shutil

import numpy as np

from croco_jax.data import splits
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.utils import files
from tests.helpers import write_seven_scenes

XS = 3 + 0.05 * np.arange(12)


def test_a_copied_linked_or_renamed_source_is_stored_once_and_keeps_its_split(cli, tmp_path):
    wall, out = write_seven_scenes(tmp_path / "in/wall", XS[:4]), tmp_path / "out"
    shutil.copytree(wall, tmp_path / "in/with links", copy_function=os.symlink)
    command = "pairs", tmp_path / "in", f"--out={out}", "--hold_out_scenes=0.5"
    assert cli(*command)["scenes"] == 1
    [before] = read_parts(out)
    shutil.rmtree(tmp_path / "in/with links")
    names = (f"wall {n}" for n in range(99))
    wall.rename(
        wall.with_name(next(n for n in names if splits.split_scene(n, 0.5) != before.split))
    )
    for again in (command, command[:3]):
        assert cli(*again)["scenes"] == 1
        assert [(p.split, p.digest) for p in read_parts(out)] == [(before.split, before.digest)]
    cli(*command[:3], "--hold_out_scenes=0")
    assert len(PairDataset.open(out, "train")) == 6


def test_numbered_clips_are_scenes_and_a_scene_s_cameras_and_models_are_not():
    def held_out(form):
        return [splits.split_scene(form.format(n), 0.5) for n in range(1, 10)]

    assert len(set(held_out("/clips/{}.mp4"))) == len(set(held_out("/clips/{}"))) == 2
    assert len(set(held_out("/project/sparse/{}"))) == 1
    assert len(set(held_out("/place{}/0/images"))) == 2
    assert held_out("/drive{}/left") == held_out("/drive{}/right") == held_out("/drive{}")


def test_a_scene_that_0_4_0_held_out_stays_so_when_it_is_renamed(cli, tmp_path):
    wall, out = write_seven_scenes(tmp_path / "in/wall", XS[:3]), f"--out={tmp_path / 'out'}"
    cli("pairs", tmp_path / "in", out, "--hold_out_scenes=0.99")
    [manifest] = tmp_path.glob("out/parts/*-validation/part.json")
    stored = files.read_json(manifest)
    since_0_4_0 = {"identity", "hold_out_scenes", "checksums", "checksum"}
    files.write_json(manifest, {k: stored[k] for k in stored.keys() - since_0_4_0})
    wall.rename(wall.with_name("renamed"))
    result = cli("pairs", tmp_path / "in", out)
    assert result["validation_pairs"] == result["pairs"] == 3
