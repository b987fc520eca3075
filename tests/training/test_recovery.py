"""A run continues past damaged checkpoints, and loses none to anything but damage."""

import functools
import logging
import resource
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import croco_jax
from croco_jax.errors import DamagedFileError, RunError
from croco_jax.tasks import Compute
from croco_jax.training import recovery
from croco_jax.training.run import RunSetup
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import files
from croco_jax.weights import checkpoint_files, checkpoints
from tests import bucket, hosts
from tests.helpers import assert_trees_equal, copy_folder, losses, read_metrics
from tests.weights.test_tensor_files import flipped


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def array_file(run, step, item="variables"):
    """Returns the path, within the local `run`, of the file with most of a step's arrays."""
    found = (run / "checkpoints" / str(step) / item).rglob("d/*")
    return max(found, key=lambda path: path.stat().st_size).relative_to(run)


def flip(path):
    path.write_bytes(flipped(path.read_bytes()))
    return path


def entries(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_same_end(run, other):
    assert_trees_equal(*(checkpoints.read_run(r).variables for r in (run, other)))
    assert losses(run) == losses(other)


def recover(run):
    recovery.set_aside_damaged(run, recovery.find(run, 2, read_arrays=True))


def as_of_0_4_0(run):
    for folder in (run / "checkpoints").iterdir():
        (folder / "checksums.json").unlink()
        metadata = files.read_record(folder / "about" / "metadata")
        del metadata["has_checksums"]
        files.write_json(folder / "about" / "metadata", metadata)
    return run


def test_any_damage_to_any_file_of_a_checkpoint_is_found_and_named(run):
    folder = run / "checkpoints" / "6"
    never_read = {folder / "commit_success.txt", folder / "_CHECKPOINT_METADATA"}
    stored = [path for path in folder.rglob("*") if path.is_file() and path not in never_read]
    assert len(stored) > 15
    for path in stored:
        content = path.read_bytes()
        for damaged in (b"", content[: len(content) // 2], flipped(content), None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            found = recovery.find(run, 2, read_arrays=False)
            assert found.metadata["step"] == 4
            assert found.damaged[6].fault.startswith(f"{path}: is ")
        path.write_bytes(content)
    assert not recovery.find(run, 2, read_arrays=False).damaged


@pytest.mark.parametrize("where", ["local", "bucket"])
def test_a_damaged_last_step_is_set_aside_and_trained_again(
    finished_run, run, gs, train, cli, where
):
    name = array_file(run, 6)
    run = copy_folder(run, gs) if where == "bucket" else run
    damaged = flip(run / name).read_bytes()
    assert cli(*train(run))["best_step"] == 6
    assert f"{run / name}: is damaged" in cli.stderr
    assert "Resuming at step 4" in cli.stderr
    assert_same_end(run, finished_run)
    [aside] = (name for name in entries(run) if "damaged" in name)
    assert (run / "checkpoints" / aside / Path(*name.parts[2:])).read_bytes() == damaged


@pytest.mark.long
def test_all_hosts_fall_back_together(finished_run, run, train):
    (run / "checkpoints" / "6" / "about" / "metadata").write_bytes(b"")
    flip(run / array_file(run, 4, "optimizer"))
    assert "Resuming at step 3" in hosts.finish(train(run), hosts=2)
    assert losses(run) == pytest.approx(losses(finished_run), rel=1e-5)
    assert sum("damaged" in name for name in entries(run)) == 2


@pytest.mark.long
def test_the_first_host_alone_tests_the_checkpoints_of_0_4_0(run, train):
    (as_of_0_4_0(run) / array_file(run, 6, "optimizer")).write_bytes(b"")
    assert "Resuming at step 4" in hosts.finish(train(run), hosts=2)
    assert checkpoints.latest(run).name == "6"


def test_readers_refuse_damaged_weights_and_change_nothing(run, pairs, train, cli, tmp_path):
    path, before = flip(run / array_file(run, 6)), entries(run)
    with pytest.raises(DamagedFileError, match=path.name):
        croco_jax.load(run)
    for command in (
        ["evaluate", run, f"--data={pairs}"],
        ["export", run, f"--out={tmp_path / 'a.safetensors'}"],
        train(tmp_path / "new", {"init_from": run}),
    ):
        assert f"{path}: is damaged" in cli.refuses(*command)
    assert entries(run) == before


def test_loading_a_healthy_run_logs_nothing(finished_run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("absl"), "propagate", True)
    with caplog.at_level(logging.WARNING, "absl"):
        croco_jax.load(finished_run)
    assert not caplog.records


def test_nothing_is_set_aside_if_no_checkpoint_is_intact_or_the_command_differs(run, train, cli):
    before = entries(run)
    flip(run / array_file(run, 6))
    assert "seed: was 0" in cli.refuses(*train(run, {"seed": 1}))
    paths = [flip(run / array_file(run, step)) for step in (3, 4)]
    message = cli.refuses(*train(run))
    assert "none of its checkpoints" in message
    assert all(str(path) in message for path in paths)
    assert entries(run) == before


def test_a_damaged_first_checkpoint_costs_only_its_own_steps(finished_run, train, cli, tmp_path):
    run = tmp_path / "run"
    command = train(run, {"checkpoint_every": 6, "eval_every": 6, "init_from": finished_run})
    cli(*command)
    expected = checkpoints.read_run(run).variables
    flip(run / array_file(run, 6))
    cli(*command)
    assert "continues from step 0" in cli.stderr
    assert_trees_equal(checkpoints.read_run(run).variables, expected)


def test_an_intact_checkpoint_that_orbax_cannot_read_stays(run, train, cli, monkeypatch):
    def fail(*_, **__):
        raise TypeError("another version")

    monkeypatch.setattr(checkpoints.ocp.StandardCheckpointHandler, "restore", fail)
    assert "is undamaged, but" in cli.refuses(*train(run, {"steps": 8}), code=1)
    assert entries(run) == ["3", "4", "6"]


def test_a_checkpoint_without_checksums_is_tested_by_reading_it(run):
    as_of_0_4_0(run)
    recover(run)
    assert entries(run) == ["3", "4", "6"]
    (run / array_file(run, 6, "optimizer")).write_bytes(b"")
    recover(run)
    assert checkpoints.saved_steps(run) == [3, 4]


@pytest.mark.parametrize("key", ["format", "config", "task", "total_steps", "best", "seed"])
def test_a_damaged_key_in_metadata_without_a_checksum_is_found(run, key):
    path = as_of_0_4_0(run) / "checkpoints" / "6" / "about" / "metadata"
    path.write_bytes(flipped(path.read_bytes(), path.read_bytes().index(f'"{key}"'.encode()) + 1))
    assert recovery.find(run, 2, read_arrays=False).damaged[6].fault.startswith(str(path))


def test_the_launchers_check_passes_a_damaged_last_step_and_writes_nothing(run):
    settings = TrainSettings.of(files.read_json(run / "config.json"))
    (run / array_file(run, 6)).write_bytes(b"")
    assert RunSetup(settings, run, Compute()).stored()["step"] == 4
    assert RunSetup(settings, as_of_0_4_0(run), Compute()).stored()["step"] == 4
    assert entries(run) == ["3", "4", "6"]


def test_a_lone_checkpoint_of_0_4_0_that_cannot_be_read_stays(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "specimens" / "format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    before = entries(run)
    for step in before:
        (run / array_file(run, step)).write_bytes(b"")
    with pytest.raises(DamagedFileError, match="none of its checkpoints"):
        recover(run)
    assert entries(run) == before


@pytest.mark.parametrize("status", [503, 403, None])
@pytest.mark.parametrize(
    "requests", ["checkpoints", "checkpoints/6/about", "6/checksums", "6/optimizer/manifest"]
)
def test_a_bucket_that_is_out_of_reach_costs_no_checkpoint(
    finished_run, gs, storage, quick_retries, requests, status
):
    run = files.any_path(gs)
    for step in ("4", "6"):
        copy_folder(finished_run / "checkpoints" / step, f"{gs}/checkpoints/{step}")
    with bucket.failing(storage, requests, status), pytest.raises(RunError, match="out of reach"):
        recover(run)
    assert entries(run) == ["4", "6"]


def test_a_refused_array_costs_no_checkpoint_of_0_4_0(run, gs, storage, quick_retries):
    run = copy_folder(as_of_0_4_0(run), gs)
    for requests in ("6/variables/.*d/", "6/variables/_METADATA", "6/variables"):
        with bucket.failing(storage, requests, 403), pytest.raises(RunError):
            recover(run)
    assert entries(run) == ["3", "4", "6"]


def test_expired_credentials_are_not_taken_for_damage(run, gs, storage, quick_retries):
    run = copy_folder(as_of_0_4_0(run), gs)
    with bucket.failing(storage, "6/variables/_METADATA", 401), pytest.raises(RunError):
        recovery.find(run, 2, read_arrays=True)


@pytest.mark.parametrize(
    "interrupted", ["POST .*/upload/", "DELETE .*checksums", "/batch/|DELETE .*variables"]
)
def test_setting_aside_in_a_bucket_survives_an_interruption(
    run, gs, storage, quick_retries, interrupted
):
    flip(run / array_file(run, 6))
    original = checkpoint_files._checksums(run / "checkpoints" / "6")
    remote = copy_folder(run, gs)
    after = 5 if "upload" in interrupted else 0
    with bucket.failing(storage, interrupted, 403, after=after), pytest.raises(RunError):
        recover(remote)
    recover(remote)
    *steps, aside = entries(remote)
    assert steps == ["3", "4"]
    assert checkpoint_files._checksums(remote / "checkpoints" / aside) == original


def save(run, scores, total=100, last=2):
    saver = checkpoints.Checkpoints(run, last, None)
    for step, score in scores.items():
        about = {"total_steps": total, "scalars": {"validation/loss": score}}
        saver.save(step, {"a": np.ones(2000)}, {"b": np.ones(2)}, about, score)
    saver.close()


def test_the_best_step_is_never_one_that_was_set_aside(tmp_path):
    save(tmp_path, {1: 0.1, 2: 0.3, 3: 0.5})
    flip(tmp_path / array_file(tmp_path, 1))
    recover(tmp_path)
    assert checkpoints.best_checkpoint(tmp_path) == {"step": 2, "loss": 0.3}
    save(tmp_path, {4: 0.6, 5: 0.7})
    assert checkpoints.saved_steps(tmp_path) == [2, 4, 5]


def test_damage_to_older_checkpoints_stops_nothing_and_deletes_nothing_wanted(tmp_path):
    save(tmp_path, {1: 0.1, 2: 0.3, 3: 0.5})
    for name in ("1/_CHECKPOINT_METADATA", "1/commit_success.txt", "2/about/metadata"):
        (tmp_path / "checkpoints" / name).write_bytes(b"")
    recover(tmp_path)
    save(tmp_path, {4: 0.6, 5: 0.7})
    assert checkpoints.saved_steps(tmp_path) == [1, 2, 4, 5]


@pytest.mark.parametrize("where", ["local", "bucket"])
def test_the_users_files_among_the_checkpoints_stay(tmp_path, gs, where):
    save(run := tmp_path / "run", {1: None, 2: None})
    shutil.copytree(run / "checkpoints" / "1", run / "checkpoints" / "0001")
    (run / "checkpoints" / "2024").write_text("notes")
    theirs = ["0001", "2024"]
    if where == "bucket":
        run = copy_folder(run, gs)
        (run / "checkpoints" / "20240101" / "notes.txt").write_text("notes")
        (run / "checkpoints" / "3" / "_CHECKPOINT_METADATA").write_text("{}")  # An unfinished save.
        theirs.append("20240101")
    recover(run)
    assert checkpoints.saved_steps(run) == [1, 2]
    assert entries(run) == sorted(["1", "2", *theirs])


def test_each_step_at_which_a_run_has_finished_is_kept(run):
    as_of_0_4_0(run)
    save(run, {7: 0.1, 8: None, 9: None}, total=9, last=1)
    save(run, {10: None, 11: None, 12: None}, total=12, last=1)
    assert checkpoints.saved_steps(run) == [6, 7, 9, 12]


def test_keep_every_saves_the_steps_that_it_keeps(tmp_path, train, cli):
    changes = {"steps": 25, "checkpoint_every": 7, "keep.every": 10, "keep.last": 1}
    cli(*train(tmp_path, changes | {"data.validation_path": None, "eval_every": 100}))
    assert checkpoints.saved_steps(tmp_path) == [10, 20, 25]


@pytest.mark.parametrize("name", ["config.json", "samples/step-00000006.png"])
def test_a_finished_run_remakes_its_config_and_its_last_sample(run, train, cli, name):
    whole = (run / name).read_bytes()
    flip(run / name)
    (run / ".croco-jax-run").unlink()
    cli(*train(run))
    assert (run / name).read_bytes() == whole


def test_damaged_logs_are_named_and_stop_nothing(run, train, cli):
    paths = [run / "metrics.jsonl", run / "environment.json", *(run / "tensorboard").iterdir()]
    for path in paths:
        flip(path)
    with paths[0].open("a") as file:
        file.write('7\n{"stop": 7}\n{"step": "7"}\n{"step": 7, "lo')
    for steps in (6, 8):
        assert cli(*train(run, {"steps": steps}))["step"] == steps
        assert all(f"{path}: is damaged" in cli.stderr for path in paths)
    assert read_metrics(run)[-1]["step"] == 8


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "changes", "shown"),
    [
        (20_000, {"eval_every": 6}, "checkpoints: a checkpoint could not be saved"),
        (5000, {"steps": 40, "log_every": 1, "eval_every": 40, "checkpoint_every": 40}, "large"),
    ],
    ids=["checkpoint", "logs"],
)
def test_a_full_disk_gives_one_message_and_the_same_command_finishes(
    tmp_path, train, cli, size, changes, shown
):
    command = train(tmp_path, changes)
    output = hosts.finish(command, code=1, before=functools.partial(limit_file_size, size))
    assert shown in output.splitlines()[-1]
    assert output.count("File too large") == 1, output
    assert cli(*command)["step"] == read_metrics(tmp_path)[-1]["step"]
    assert "damaged" not in cli.stderr
