"""`localize` on a full disk, on its own damaged files, and on awkward names."""

import csv
import json
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pycolmap
import pytest

from croco_jax.cli.main import main
from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import ReadOptions
from croco_jax.formats import colmap_files
from croco_jax.localization import colmap
from croco_jax.matching.two_view import PairMatcher
from tests import damage, helpers, walks

QUICK = walks.INTRINSICS, "--config.matcher.keypoints=400", "--config.check_camera=False"


@pytest.fixture(scope="module")
def views():
    return [walks.image(walks.pose(step)) for step in range(4)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, views):
    folder = tmp_path_factory.mktemp("finished")
    walks.save(folder / "photos", views)
    main(["localize", str(folder / "photos"), f"--out={folder / 'out'}", *QUICK])
    return folder


@pytest.fixture
def command(finished, tmp_path):
    """Copies a finished run to `tmp_path`, and returns the arguments that made it."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return "localize", tmp_path / "photos", f"--out={tmp_path / 'out'}", *QUICK


def results(folder):
    """Returns the content of every file that is neither hidden nor cached."""
    out = folder / "out"
    paths = [*out.glob("[!.]*.*"), *out.glob("colmap/*/*")]
    return {path.relative_to(out): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", ["cameras", "rigs", "frames", "images", "points3D"])
def test_a_model_that_was_not_written_in_full_is_not_kept(
    cli, command, finished, tmp_path, monkeypatch, name
):
    def write_all_but_a_byte(model, folder):
        model.write_binary(folder)
        os.truncate(path := folder / f"{name}.bin", path.stat().st_size - 1)

    shutil.rmtree(tmp_path / "out/stages/models")
    with monkeypatch.context() as patch:
        patch.setattr(pycolmap.Reconstruction, "write", write_all_but_a_byte)
        assert f"{name}.bin: could not be written in full" in cli.refuses(*command, code=1)
    cli(*command)
    assert results(tmp_path) == results(finished)


@pytest.mark.long
@pytest.mark.parametrize("kilobytes", [1, 16, 48, 96, 110, 200])
def test_a_full_disk_gives_one_message_and_the_same_command_finishes(
    cli, command, finished, tmp_path, kilobytes
):
    """The limits strike at the matches, COLMAP's tables, the database's rows and the plots."""
    shutil.rmtree(tmp_path / "out")
    limit = f"resource.setrlimit({resource.RLIMIT_FSIZE}, ({1024 * kilobytes},) * 2)"
    script = f"import resource; from croco_jax.cli.main import main; {limit}; main()"
    run = subprocess.run(
        [sys.executable, "-B", "-c", script, *command, "--config.step=1"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, run.stdout) == (1, "")
    [message] = run.stderr.splitlines()
    assert "run the same command again" in message
    cli(*command)
    assert results(tmp_path) == results(finished)


def test_a_model_that_release_0_4_0_left_truncated_is_made_again(cli, command, finished, tmp_path):
    for record in (tmp_path / "out/stages").rglob("*.json"):  # That release kept no checksums.
        record.unlink()
    [model] = tmp_path.glob("out/stages/models/*/*/0/images.bin")
    damage.apply("truncated", model)
    cli(*command)
    assert results(tmp_path) == results(finished)


@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_damaged_manifest_is_rewritten_and_still_tells_our_files_from_the_users(
    cli, command, finished, tmp_path, kind
):
    damage.apply(kind, tmp_path / "out/localize.json")
    assert "localize.json: is damaged" in cli.refuses(
        "pairs", tmp_path / "out", f"--out={tmp_path / 'pairs'}"
    )
    (tmp_path / "out/errors.png").write_text("mine")
    cli(*command, "--config.sfm.mapper=None")
    assert "localize.json: is damaged" in cli.stderr
    assert not (tmp_path / "out/colmap/0").exists()
    assert (tmp_path / "out/errors.png").read_text() == "mine"


def test_a_users_own_localize_json_is_not_taken_for_a_damaged_one(cli, finished, tmp_path):
    (tmp_path / "localize.json").write_text("mine")
    message = cli.refuses("localize", finished / "photos", f"--out={tmp_path}", *QUICK)
    assert "'localize.json' that this command did not write" in message
    assert (tmp_path / "localize.json").read_text() == "mine"


@pytest.mark.parametrize("differs", [False, True])
def test_a_model_is_made_again_only_if_a_pair_that_was_matched_again_differs(
    cli, command, tmp_path, monkeypatch, differs
):
    match, reconstruct, calls = PairMatcher.match_pair, colmap.reconstruct, []

    def match_on_another_device(*arguments):
        geometry = match(*arguments)
        return geometry._replace(points=geometry.points[1:]) if differs else geometry

    monkeypatch.setattr(PairMatcher, "match_pair", match_on_another_device)
    monkeypatch.setattr(colmap, "reconstruct", lambda *a: calls.append(1) or reconstruct(*a))
    links = tmp_path.glob("out/stages/links/*/*.npz")
    damage.apply("flipped", max(links, key=lambda path: path.stat().st_size))
    cli(*command)
    assert len(calls) == differs


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names must be UTF-8")
def test_any_name_of_a_photo_reaches_every_output_and_reads_back(cli, views, tmp_path):
    # The last two differ only in a byte that is not UTF-8.
    names = ["=0 $a_$,\t'.png", '@1\r"\n.png', "caf\udce8.png", "caf\udce9.png"]
    photos, out = tmp_path / "in\r\udce9", tmp_path / "out\n\udce9"
    walks.save(photos, views)
    for n, name in enumerate(names):
        (photos / f"{n}.png").rename(photos / name)
    show = f"--show={names[2]},{names[3]}"
    result = cli("localize", photos, f"--out={out}", *QUICK, show)
    assert (result["sfm"], result["file"]) == (3, str(out / "motions.csv"))

    with (out / "motions.csv").open(newline="", errors="surrogateescape") as file:
        rows = list(csv.DictReader(file))
    cells = [f"./{names[0]}", f"./{names[1]}", *names[2:]]
    assert [row["first"] for row in rows] == cells[:-1]
    assert [row["second"] for row in rows] == cells[1:]
    assert np.loadtxt(out / "trajectory.tum").shape == (4, 8)
    assert json.loads((out / "localize.json").read_text())["images"] == f"../{photos.name}"
    model = colmap_files.read_model(out / "colmap/0")
    assert np.std([point.color for point in model.points3D.values()]) > 10
    scene = colmap_models.read_scene(out, out, ReadOptions())
    assert [view.files[0] for view in scene.views] == [photos / name for name in names]
    assert cli("pairs", out, f"--out={tmp_path / 'pairs'}")["pairs"] > 0

    quoted = ",".join('"' + cell.replace('"', '""') + '"' for cell in cells[:2])
    with (times := tmp_path / "times.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("name", "time"), (cells[0], 5), (cells[1], 7)])
    in_utf8 = "--frames=0-1", f"--show={quoted}", f"--times={times}"
    cli("localize", photos, f"--out={out}", *QUICK, *in_utf8)
    assert np.loadtxt(out / "trajectory.tum")[:, 0].tolist() == [5, 7]
    assert "is not one of the frames" in cli.refuses(
        "localize", photos, f"--out={out}", "--show=a\rb,1"
    )


def test_verbose_shows_colmaps_log_on_stderr_and_leaves_no_file(command, tmp_path):
    shutil.rmtree(tmp_path / "out/stages/models")
    (scratch := tmp_path / "scratch").mkdir()
    run = subprocess.run(
        helpers.command(*command, "--verbose"),
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(run.stdout)["sfm"] == 3
    assert "global_mapper.cc" in run.stderr
    assert not list(scratch.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_healthy_run_is_quiet(cli, command, tmp_path):
    shutil.rmtree(tmp_path / "out")
    cli(*command, "--config.step=1")
    assert cli.stderr == ""
