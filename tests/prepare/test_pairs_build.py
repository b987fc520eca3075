"""Building a pair dataset: flags, the output folder, resuming, shards and held-out splits."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.errors import InputError
from croco_jax.prepare.pairs import parts
from croco_jax.prepare.pairs.from_mesh import MeshSource, RoomSource
from croco_jax.prepare.pairs.plan import PairSettings
from croco_jax.utils import output_folder
from tests.helpers import command, kill_when, write_seven_scenes

ROOMS = "rooms:3", "--max_pairs=2", "--size=32"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["nowhere"], "no such folder"),
        (["rooms:0"], "rooms:COUNT"),
        (["rooms:99999999999999999999"], "rooms:COUNT"),
        (["rooms:1", "--min_overlap=50"], "--min_overlap=50"),
        (["rooms:1", "--max_pairs=0"], "--max_pairs=0"),
        (["rooms:1", "--frames=0-9"], "applies to a capture"),
        (["rooms:1", "--max-pairs=3"], "unrecognised"),
    ],
)
def test_bad_flags_are_named(tmp_path, cli, arguments, shown):
    assert shown in cli.refuses("pairs", *arguments, f"--out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_users_own_files_are_not_overwritten(tmp_path, cli):
    (tmp_path / "pairs.csv").write_text("mine")
    assert "did not write" in cli.refuses("pairs", "rooms:1", f"--out={tmp_path}")
    assert (tmp_path / "pairs.csv").read_text() == "mine"
    (bad := tmp_path / "bad.mp4").write_text("no video")
    cli.refuses("pairs", bad, out := f"--out={tmp_path / 'out'}")
    (tmp_path / "out" / "pairs.csv").write_text("mine")
    assert "did not write" in cli.refuses("pairs", "rooms:1", out, "--max_pairs=1", "--size=16")
    (tmp_path / "dataset.json").write_text("[1]")
    assert "not written by croco-jax" in cli.refuses("pairs", "rooms:1", f"--out={tmp_path}")


@pytest.mark.long
def test_a_killed_run_is_not_mistaken_for_a_dataset_and_resumes(tmp_path, cli):
    arguments = ("pairs", "rooms:8", "--max_pairs=5", "--size=32")
    out = tmp_path / "killed"
    kill_when(command(*arguments, f"--out={out}"), lambda: any(out.glob("parts/*")))
    with pytest.raises(InputError, match="has not finished"):
        PairDataset.open(out)
    done = {path: path.stat().st_mtime_ns for path in out.glob("parts/*/part.json")}
    assert len(done) > 0
    subprocess.run(command(*arguments, f"--out={out}"), check=True)
    assert {path: path.stat().st_mtime_ns for path in done} == done
    cli(*arguments, f"--out={tmp_path / 'straight'}")
    assert PairDataset.open(out).fingerprint == PairDataset.open(tmp_path / "straight").fingerprint
    assert len(PairDataset.open(out)) == 40


def test_a_damaged_or_newer_dataset_is_named(pairs, tmp_path):
    copy = shutil.copytree(pairs, tmp_path / "copy")
    [shard] = copy.rglob("*array_record*")
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(InputError, match="record 3 is damaged"):
        PairDataset.open(copy)[3]
    shard.unlink()
    with pytest.raises(InputError, match="is missing from the dataset"):
        PairDataset.open(copy)
    (copy / "dataset.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format version 2"):
        PairDataset.open(copy)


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
    assert len({path.parent for path in made}) == 3
    assert cli("pairs", "rooms:3-3", *ROOMS[1:], f"--out={tmp_path / 'a'}")["pairs"] == 8
    assert made == {path: path.stat().st_mtime_ns for path in made}
    for room in range(4):
        cli("pairs", f"rooms:{room}-{room}", *ROOMS[1:], f"--out={tmp_path / 'b'}")
    assert (
        PairDataset.open(tmp_path / "a").fingerprint == PairDataset.open(tmp_path / "b").fingerprint
    )
    assert (tmp_path / "a" / "pairs.csv").read_text() == (tmp_path / "b" / "pairs.csv").read_text()


def test_a_shard_ignores_shards_that_finished_before_another_command_and_drops_nothing(
    cli, tmp_path
):
    write_seven_scenes(tmp_path / "wall", [0.05 * n for n in range(12)])
    plain = "pairs", tmp_path / "wall", f"--out={tmp_path / 'out'}"
    shards = [
        (*plain, "--hold_out_frames=0.3", f"--shard_index={n}", "--shard_count=2") for n in (0, 1)
    ]
    assert [cli(*shard)["complete"] for shard in shards] == [False, True]
    pairs = cli(*plain, "--hold_out_frames=0")["pairs"]
    assert not cli(*shards[1])["complete"]
    assert ": 0 frames have a pose within --frames" in cli.refuses(*shards[0], "--frames=500-600")
    [training] = [part for part in read_parts(tmp_path / "out") if part.split == "train"]
    assert sum(training.shards) == pairs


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
            "pairs", *ROOMS, f"--out={tmp_path}", *flags, code=1
        )


@pytest.mark.parametrize("flags", [["--shard_index=1"], ["--shard_index=2", "--shard_count=2"]])
def test_impossible_shard_flags_are_refused(cli, tmp_path, flags):
    assert "go together" in cli.refuses("pairs", *ROOMS, f"--out={tmp_path}", *flags)


def test_a_scenes_split_does_not_depend_on_the_others():
    def held_out(rooms):
        specs = parts.part_specs(
            {str(n): RoomSource(n) for n in rooms}, PairSettings(hold_out_scenes=0.2)
        )
        return {spec.source.number for spec in specs if spec.settings.split == "validation"}

    assert 170 < len(held_out(range(1000))) < 230
    meshes = [MeshSource("mesh.ply", Path(f"/replica/room_{n}/mesh.ply")) for n in range(100)]
    specs = parts.part_specs(
        {mesh.place: mesh for mesh in meshes}, PairSettings(hold_out_scenes=0.5)
    )
    assert 35 < sum(spec.settings.split == "validation" for spec in specs) < 65
    assert held_out(range(500, 600)) == held_out(range(1000)) & set(range(500, 600))


def test_held_out_frames_follow_a_gap_and_return_to_training_on_request(
    cli, tmp_path, finished_run
):
    write_seven_scenes(tmp_path / "wall", [0.05 * n for n in range(12)])
    arguments = "pairs", tmp_path / "wall", f"--out={tmp_path / 'out'}"
    result = cli(*arguments, "--hold_out_frames=0.25")

    def frames(split):
        records = PairDataset.open(tmp_path / "out", split)[:]
        return {index for record in records for index in (record.first_index, record.second_index)}

    assert (frames("train"), frames("validation")) == (set(range(8)), {9, 10, 11})
    assert (result["validation_pairs"], result["scenes"]) == (3, 1)
    assert cli("evaluate", finished_run, f"--data={tmp_path / 'out'}")["examples"] == 3
    assert cli(*arguments) == result
    assert "validation_pairs" not in cli(*arguments, "--hold_out_frames=0")
    assert frames("train") == set(range(12))
    assert "no frames" in cli.refuses(
        "pairs", *ROOMS, f"--out={tmp_path / 'b'}", "--hold_out_frames=0.1"
    )
