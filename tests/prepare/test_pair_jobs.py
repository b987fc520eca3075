"""Pair datasets made by several commands, their splits, and the stride curriculum."""

import collections
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from croco_jax import config, tasks
from croco_jax.data import pipeline
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.errors import InputError
from croco_jax.prepare.pairs import parts
from croco_jax.prepare.pairs.from_mesh import MeshSource
from croco_jax.prepare.pairs.from_rgbd import RoomSource
from croco_jax.prepare.pairs.plan import PairSettings
from croco_jax.utils import output_folder
from tests import walks
from tests.helpers import command, write_seven_scenes

ROOMS = "rooms:3", "--max_pairs=2", "--size=32"


def test_shards_side_by_side_make_the_dataset_that_one_command_makes(cli, tmp_path):
    shard = [
        ("pairs", *ROOMS, f"--out={tmp_path / 'a'}", f"--shard_index={n}", "--shard_count=4")
        for n in range(4)
    ]
    assert cli(*shard[3]) == {"pairs": 0, "complete": False}
    assert cli(*shard[0]) == {"pairs": 2, "complete": False}
    with pytest.raises(InputError, match="has not finished"):
        PairDataset.open(tmp_path / "a")
    running = [subprocess.Popen(command(*one), stdout=subprocess.PIPE) for one in shard[1:3]]
    results = [json.loads(process.communicate()[0]) for process in running]
    assert [result["pairs"] for result in results if result["complete"]][:1] == [6]

    made = {path: path.stat().st_mtime_ns for path in tmp_path.glob("a/parts/*/*")}
    assert cli("pairs", "rooms:3-3", *ROOMS[1:], f"--out={tmp_path / 'a'}")["pairs"] == 8
    assert made == {path: path.stat().st_mtime_ns for path in made}
    for room in range(4):
        cli("pairs", f"rooms:{room}-{room}", *ROOMS[1:], f"--out={tmp_path / 'b'}")
    assert (
        PairDataset.open(tmp_path / "a").fingerprint == PairDataset.open(tmp_path / "b").fingerprint
    )
    assert (tmp_path / "a" / "pairs.csv").read_text() == (tmp_path / "b" / "pairs.csv").read_text()


def test_a_shard_trusts_no_receipt_from_before_another_command_and_drops_nothing(cli, tmp_path):
    write_seven_scenes(tmp_path / "wall", [0.05 * n for n in range(12)])
    plain = "pairs", tmp_path / "wall", f"--out={tmp_path / 'out'}"
    shards = [
        (*plain, "--hold_out_frames=0.3", f"--shard_index={n}", "--shard_count=2") for n in (0, 1)
    ]
    assert [cli(*shard)["complete"] for shard in shards] == [False, True]
    pairs = cli(*plain, "--hold_out_frames=0")["pairs"]
    assert not cli(*shards[1])["complete"]
    assert "0 frames" in cli.refuses(*shards[0], "--frames=500-600")
    assert [sum(part.shards) for part in read_parts(tmp_path / "out") if part.split == "train"] == [
        pairs
    ]


def test_shards_share_a_bucket(cli, gs):
    flags = "rooms:2", *ROOMS[1:], f"--out={gs}", "--shard_count=2"
    assert [cli("pairs", *flags, f"--shard_index={n}")["complete"] for n in (1, 0)] == [False, True]
    assert len(PairDataset.open(gs)) == 4


@pytest.mark.parametrize(
    ("held", "flags"),
    [
        (None, ["--shard_index=0", "--shard_count=2"]),
        ((0, 2), []),
        ((0, 2), ["--shard_index=0", "--shard_count=2"]),
    ],
)
def test_commands_that_would_collide_are_refused(cli, tmp_path, held, flags):
    with output_folder.held(tmp_path, "dataset.json", [], held):
        assert "another croco-jax command" in cli.refuses(
            "pairs", *ROOMS, f"--out={tmp_path}", *flags
        )


@pytest.mark.parametrize("flags", [["--shard_index=1"], ["--shard_index=2", "--shard_count=2"]])
def test_impossible_shards(cli, tmp_path, flags):
    assert "go together" in cli.refuses("pairs", *ROOMS, f"--out={tmp_path}", *flags)


def test_a_scene_s_split_does_not_depend_on_the_others():
    def held_out(rooms):
        orders = parts.part_specs(
            {str(n): RoomSource(n) for n in rooms}, PairSettings(hold_out_scenes=0.2)
        )
        return {source.number for source, _, own in orders if own.split == "validation"}

    assert 170 < len(held_out(range(1000))) < 230
    meshes = [MeshSource("mesh.ply", Path(f"/replica/room_{n}/mesh.ply")) for n in range(100)]
    orders = parts.part_specs(
        {mesh.place: mesh for mesh in meshes}, PairSettings(hold_out_scenes=0.5)
    )
    assert 35 < sum(own.split == "validation" for *_, own in orders) < 65
    assert held_out(range(500, 600)) == held_out(range(1000)) & set(range(500, 600))


def test_held_out_frames_are_a_stretch_apart_and_leave_when_no_longer_held_out(
    cli, tmp_path, finished_run
):
    write_seven_scenes(tmp_path / "wall", [0.05 * n for n in range(12)])
    arguments = "pairs", tmp_path / "wall", f"--out={tmp_path / 'out'}"
    result = cli(*arguments, "--hold_out_frames=0.25")

    def frames(split):
        found = PairDataset.open(tmp_path / "out", split)[:]
        return {index for record in found for index in (record.first_index, record.second_index)}

    assert (frames("train"), frames("validation")) == (set(range(8)), {9, 10, 11})
    assert (result["validation_pairs"], result["scenes"]) == (3, 1)
    assert cli("evaluate", finished_run, f"--data={tmp_path / 'out'}")["examples"] == 3
    assert cli(*arguments) == result
    assert "validation_pairs" not in cli(*arguments, "--hold_out_frames=0")
    assert frames("train") == set(range(12))
    assert "no frames" in cli.refuses(
        "pairs", *ROOMS, f"--out={tmp_path / 'b'}", "--hold_out_frames=0.1"
    )


def test_the_gap_of_raw_pairs_grows_and_crosses_no_cut(cli, tmp_path, pairs):
    frames = [walks.image(walks.pose(step / 4, room), room) for room in (0, 1) for step in range(9)]
    path = walks.save_video(tmp_path / "raw.avi", frames)
    assert (
        cli("pairs", path, f"--out={tmp_path / 'out'}", "--method=consecutive", "--size=32")[
            "pairs"
        ]
        == 16
    )
    keys = "stride_every=10", "stride_growth=2", "stride_most=4"
    task = tasks.build(
        config.resolve("pretrain/tiny", [f"--config.task.{key}" for key in keys]), tasks.Compute()
    )
    mixture = pipeline.Mixture.open(str(tmp_path / "out"), task.open, "data.path")

    def ends(steps):
        stream = pipeline.Stream(
            mixture, lambda r, _: (r.first_index, r.second_index), 32, 0, steps
        )
        return np.array(list(stream.examples(np.arange(32))))

    found = ends(range(40))
    assert ((found[:, 0] < 9) == (found[:, 1] < 9)).all()
    for gaps, longest in zip(np.diff(found).reshape(4, -1), (1, 3, 4, 4), strict=True):
        counts = collections.Counter(gaps.tolist())
        assert sorted(counts) == list(range(1, longest + 1))
        assert min(counts.values()) > 0.7 * len(gaps) / longest
    np.testing.assert_array_equal(ends(range(25, 40)), found[25 * 32 :])
    with pytest.raises(InputError, match="--method=consecutive"):
        task.open(str(pairs))
