"""Running `pairs` again restores a damaged dataset, and finishes one that a failure has stopped."""

import os
import shutil
import subprocess

import numpy as np
import psutil
import pytest

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.errors import DamagedFileError
from croco_jax.formats import tables, visualization
from croco_jax.prepare.pairs import build
from croco_jax.utils import files, host
from tests import bucket, damage, walks
from tests.helpers import command, copy_folder, save, wait_until, write_seven_scenes


@pytest.fixture(autouse=True)
def _quick_histogram(monkeypatch):
    monkeypatch.setattr(visualization, "histogram_png", lambda values, *_: values.tobytes())


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walls")
    return [write_seven_scenes(folder / f"wall{n}", [n, n + 0.1, n + 0.2]) for n in (0, 1)]


def stored_files(out):
    return [
        *(path for path in files.list_folder(out) if path.name != "parts"),
        *(path for part in files.list_folder(out / "parts") for path in files.list_folder(part)),
    ]


def contents(out):
    return {str(path.relative_to(out)): path.read_bytes() for path in stored_files(out)}


def spoil(kind, path):
    return path.unlink() if kind == "missing" else damage.apply(kind, path)


def as_of_0_4_0(out):
    for manifest in out.glob("parts/*/part.json"):
        stored = files.read_record(manifest)
        later = {"identity", "hold_out_scenes", "checksums"}
        files.write_json(manifest, {key: stored[key] for key in stored.keys() - later})


@pytest.mark.parametrize(
    ("kind", "in_bucket"),
    [
        ("flipped", False),
        *(pytest.param(k, False, marks=pytest.mark.long) for k in ("emptied", "truncated")),
        *(pytest.param("missing", b, marks=pytest.mark.long) for b in (False, True)),
        pytest.param("flipped", True, marks=pytest.mark.long),
    ],
)
def test_a_rerun_restores_every_file(cli, walls, tmp_path, gs, kind, in_bucket):
    out = files.any_path(gs if in_bucket else tmp_path / "out")
    arguments = "pairs", walls[0], f"--out={out}"
    result, whole = cli(*arguments), contents(out)
    assert len(whole) == 10
    for path in [*stored_files(out), out / ".croco-jax-files"]:
        spoil(kind, path)
        assert cli(*arguments) == result
        assert contents(out) == whole, path


def test_a_rerun_downloads_no_shard_in_order_to_verify_it(cli, walls, tmp_path, gs, storage):
    cli("pairs", walls[0], f"--out={tmp_path}")
    as_of_0_4_0(tmp_path)
    copy_folder(tmp_path, gs)

    def requests_of_a_rerun():
        before = bucket.downloads(storage)
        cli("pairs", walls[0], f"--out={gs}")
        assert "again" not in cli.stderr
        after = bucket.downloads(storage).items()
        return sum(n - before.get(name, 0) for name, n in after if "array_record" in name)

    # The first reads the part, to give it checksums. Any reads three pairs for the contact sheet.
    assert requests_of_a_rerun() > requests_of_a_rerun() <= 1 + 3


def test_a_part_of_0_4_0_is_remade_only_if_it_is_damaged(cli, walls, tmp_path):
    arguments = "pairs", walls[0], f"--out={tmp_path}"
    cli(*arguments)
    whole = contents(tmp_path)
    for name in ("*array_record*", "pairs.csv", "features.json"):
        as_of_0_4_0(tmp_path)
        old = contents(tmp_path)
        cli(*arguments)
        assert contents(tmp_path) == old
        damage.apply("truncated", *tmp_path.glob(f"parts/*/{name}"))
        cli(*arguments)
        assert contents(tmp_path) == whole


@pytest.mark.parametrize("name", ["part.json", "*array_record*"])
def test_a_damaged_part_without_its_source_is_named_and_kept(cli, walls, tmp_path, name):
    cli("pairs", walls[0], f"--out={tmp_path}")
    damage.apply("flipped", path := next(tmp_path.glob(f"parts/*/{name}")))
    message = cli.refuses("pairs", walls[1], f"--out={tmp_path}")
    assert str(path) in message and "Give those sources" in message
    assert path.exists() and not (tmp_path / "unfinished").exists()
    assert cli("pairs", *walls, f"--out={tmp_path}")["pairs"] == 6


@pytest.mark.parametrize(
    "change",
    [
        {"shards": None},
        {"format": None},
        {"shards": "21"},
        {"shards": [-1]},
        {"scene": 5},
        {"settings": []},
        {"settings": {"split": []}},
        {"counts": {"cuts": "many"}},
        {"shots": [5]},
    ],
)
def test_a_manifest_with_a_missing_key_or_a_wrong_type_is_named(pairs, tmp_path, change):
    [manifest] = shutil.copytree(pairs, tmp_path / "copy").glob("parts/*/part.json")
    stored = files.read_record(manifest) | change
    files.write_json(manifest, {key: value for key, value in stored.items() if value is not None})
    with pytest.raises(DamagedFileError, match=rf"part\.json: is damaged \({next(iter(change))}"):
        PairDataset.open(tmp_path / "copy")


@pytest.mark.parametrize("flag", ["--hold_out_scenes=0.99", "--hold_out_frames=0.4"])
def test_a_part_whose_manifest_is_lost_stays_held_out(cli, tmp_path, flag):
    wall = write_seven_scenes(tmp_path / "wall", [0.1 * n for n in range(6)])
    arguments = "pairs", wall, f"--out={tmp_path / 'out'}"
    result = cli(*arguments, flag)
    damage.apply("emptied", *tmp_path.glob("out/parts/*-validation/part.json"))
    assert cli(*arguments) == result


@pytest.mark.parametrize("name", ["part.json", "pairs.csv", "*array_record*"])
def test_each_shard_remakes_its_own_parts(cli, walls, tmp_path, name):
    arguments = "pairs", *walls, f"--out={tmp_path}", "--shard_count=2"

    def complete():
        return [cli(*arguments, f"--shard_index={n}")["complete"] for n in (0, 1)]

    complete()
    whole = contents(tmp_path)
    damage.apply("truncated", *tmp_path.glob(f"parts/wall1*/{name}"))
    assert complete() == [False, True]
    assert contents(tmp_path) == whole


def test_the_rooms_of_a_config_are_rendered_again(tmp_path):
    section = {"count": 1, "unseen": 1, "max_pairs": 1, "size": 16}
    training = build.render_rooms(section, tmp_path).training
    whole = contents(training)
    damage.apply("flipped", *training.glob("parts/*/*array_record*"))
    build.render_rooms(section, tmp_path)
    assert contents(training) == whole


def test_odd_names_stay_text(cli, tmp_path):
    odd = 'a\rb\nc\td"e,f' + os.fsdecode(b"\xff")
    images = [walks.image(walks.pose(step / 2)) for step in range(3)]
    for n, image in enumerate(images):
        save(tmp_path / f"={odd}" / f"\r{odd}{n}.jpg", image)
    walks.save_video(tmp_path / "walk.avi", images)
    (tmp_path / "walk.avi").rename(video := tmp_path / f"={odd}.avi")
    capture = write_seven_scenes(tmp_path / f"wall{odd}", [0, 0.1])
    out = tmp_path / f"out{odd}"
    for sources, method in [
        ([tmp_path / f"={odd}", video], "consecutive"),
        ([tmp_path / f"={odd}", video, capture], "mined"),
    ]:
        result = cli("pairs", *sources, f"--out={out}", f"--method={method}")
        assert result["scenes"] == len(sources)
        _, *rows = tables.decode_csv((out / "pairs.csv").read_bytes().decode())
        names = [[record.first_name, record.second_name] for record in PairDataset.open(out)[:]]
        assert [[name.removeprefix("./") for name in row[:2]] for row in rows] == names
        assert sum(files.printable(odd) in first for first, _ in names) >= 4
        assert not any(name.startswith(("=", "\r")) for row in rows for name in row)


ROOMS = "pairs", "rooms:4", "--max_pairs=3", "--size=32"


def assert_one_message(stderr, shown):
    assert "Traceback" not in stderr and "Warning" not in stderr and "gives no" not in stderr
    assert stderr.count("croco-jax pairs: ") == 1 and shown in stderr


@pytest.mark.long
def test_a_full_disk_in_the_workers_gives_one_message(cli, tmp_path):
    limited = ["bash", "-c", 'ulimit -f 100; exec "$@"', "-", *command(*ROOMS, f"--out={tmp_path}")]
    done = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert_one_message(done.stderr, "File too large")
    assert cli(*ROOMS, f"--out={tmp_path}")["pairs"] == 12


@pytest.mark.long
@pytest.mark.skipif(host.cores() < 2, reason="one core starts no workers")
def test_a_killed_worker_gives_one_message(cli, tmp_path):
    arguments = command(*ROOMS, f"--out={tmp_path}")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(tmp_path.glob(".scratch/*")))
        children = psutil.Process(process.pid).children()
        next(child for child in children if "spawn_main" in str(child.cmdline())).kill()
        stderr = process.communicate(timeout=100)[1]
    assert process.returncode == 1
    assert_one_message(stderr, "a worker process was killed")
    assert cli(*ROOMS, f"--out={tmp_path}")["pairs"] == 12


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_absurd_input_is_refused_without_a_warning(cli, tmp_path):
    wall, out = write_seven_scenes(tmp_path / "wall", [0, 0.1]), f"--out={tmp_path / 'out'}"
    save(wall / "seq-01/frame-000001.pose.txt", np.full((4, 4), 1e300))
    assert "is not a rigid motion" in cli.refuses("pairs", wall, out)
    for n in range(3):
        save(tmp_path / f"rows/{n}.jpg", np.full((1, 900, 3), n, np.uint8))
    assert "gives no pairs" in cli.refuses("pairs", tmp_path / "rows", out)


def test_the_users_folder_of_parts_is_not_taken_for_a_damaged_dataset(walls, cli, tmp_path):
    (tmp_path / "parts" / "scan-20240101").mkdir(parents=True)
    (tmp_path / "parts" / "scan-20240101" / "mesh.obj").touch()
    (tmp_path / "dataset.json").write_text('{"scans": 1}')
    assert "was not written by croco-jax" in cli.refuses("pairs", walls[0], f"--out={tmp_path}")
    assert (tmp_path / "dataset.json").read_text() == '{"scans": 1}'
