"""Runs and datasets on gs://, through the real clients and a stand-in server."""

import json
import os
import time

import fsspec
import numpy as np
import pytest

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.errors import InputError, RunError, system_failure
from croco_jax.training import logs
from croco_jax.utils import buckets, files, locks, output_folder
from croco_jax.weights import checkpoints
from tests import bucket
from tests.helpers import assert_trees_equal, copy_folder, losses, read_metrics


def test_pairs_are_built_in_a_bucket_as_on_disk(pairs, gs, cli):
    wall = pairs.parent / "wall"
    assert cli("pairs", wall, f"--out={gs}", "--size=64")["pairs"] == 21
    assert cli("pairs", wall, f"--out={gs}")["contact_sheet"] == f"{gs}/contact_sheet.png"
    assert "replacing" in cli.stderr
    remote, local = PairDataset.open(gs), PairDataset.open(pairs)
    assert remote.fingerprint == local.fingerprint
    assert [remote[n] for n in range(21)] == [local[n] for n in range(21)]

    # As after a kill during the upload.
    [part] = files.list_folder(files.any_path(gs) / "parts")
    (part / "part.json").unlink()
    with pytest.raises(InputError, match=r"has no part\.json"):
        PairDataset.open(gs)
    (part.parents[1] / "unfinished").touch()
    cli("pairs", "rooms:1", f"--out={gs}", "--max_pairs=2", "--size=32")
    assert len(PairDataset.open(gs)) == 2


def test_a_run_in_a_bucket_equals_one_on_disk(
    finished_run, gs, gs_pairs, gs_unseen, train, cli, tmp_path
):
    run = files.any_path(gs)
    result = cli(*train(run, {"data.path": gs_pairs, "data.validation_path": gs_unseen}))
    assert losses(run) == losses(finished_run)
    assert_trees_equal(*(checkpoints.read_run(r).variables for r in (run, finished_run)))
    assert files.any_path(result["picture"]).read_bytes().startswith(b"\x89PNG")
    [events] = files.list_folder(run / "tensorboard")
    assert b"validation/loss" in events.read_bytes()
    assert not (run / output_folder.LOCK).exists()

    scores = cli("evaluate", f"{gs}/checkpoints/6", f"--data={gs_unseen}", "--batch_size=8")
    assert scores["loss"] == pytest.approx(result["validation/loss"], rel=1e-5)
    cli("export", gs, f"--out={tmp_path / 'a.safetensors'}")
    (run / "a.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes())
    again = cli("evaluate", f"{gs}/a.safetensors", f"--data={gs_unseen}", "--batch_size=8")
    assert again["loss"] == scores["loss"]


def test_a_copied_run_resumes_in_a_bucket_past_an_incomplete_checkpoint(
    finished_run, gs, train, cli
):
    run = copy_folder(finished_run, gs)
    copy_folder(finished_run / "checkpoints" / "6" / "about", f"{gs}/checkpoints/8/about")
    (run / "samples" / "step-00000100.png").write_bytes(b"from a lost attempt")
    assert checkpoints.saved_steps(run)[-1] == 6
    assert cli(*train(run, {"steps": 8}))["step"] == 8
    assert "Resuming at step 6" in cli.stderr
    assert checkpoints.read_run(run).step == 8
    assert [line["step"] for line in read_metrics(run)] == [2, 3, 4, 6, 8]
    assert not (run / "samples" / "step-00000100.png").exists()


def test_a_block_of_records_is_one_request(pairs, gs, storage):
    remote = PairDataset.open(copy_folder(pairs, gs))
    remote[0]
    before = sum(bucket.downloads(storage).values())
    assert remote[1:9] == PairDataset.open(pairs)[1:9]
    assert sum(bucket.downloads(storage).values()) == before + 1


def test_a_folder_in_use_is_refused_and_an_abandoned_one_is_taken(gs, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    folder = files.any_path(gs)
    with (
        output_folder.held(folder, "marker", ()),
        pytest.raises(RunError, match="another croco-jax command"),
        output_folder.held(folder, "marker", ()),
    ):
        pass
    (folder / output_folder.LOCK).write_text(
        json.dumps({"host": "lost", "time": time.time() + 1e6})
    )
    with output_folder.held(folder, "marker", ()):
        assert "lost" not in (folder / output_folder.LOCK).read_text()


def test_old_visualisations_are_not_uploaded_again_with_each_new_event(gs, monkeypatch):
    monkeypatch.setattr(logs, "_EVENTS_FILE_BYTES", 1000)
    run, noise = files.any_path(gs), np.random.default_rng(0).integers(256, size=(40, 40, 3))
    log = logs.Logs(run, 0)
    for step in (1, 2, 3):
        log.sample_image(step, noise.astype(np.uint8))
        log.scalars(step, {"loss": step})
    log.close()
    events = [file.read_bytes() for file in files.list_folder(run / "tensorboard")]
    assert [content.count(b"PNG") for content in events] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("workdir", "data", "shown"),
    [
        ("gs://mistyped/run", None, "gs://mistyped: no such bucket"),
        ("gs://test-bucket/two\nlines", None, "Invalid GCS object name"),
        ("gs://test-bucket/run#1", None, "with '#' in it"),
        ("gs://test-bucket/run", "gs://test-bucket/none", "gs://test-bucket/none: no such folder"),
    ],
)
def test_a_wrong_url_is_named(train, cli, workdir, data, shown):
    assert shown in cli.refuses(*train(workdir, {"data.path": data} if data else {}))


def test_an_empty_bucket_is_not_a_missing_one():
    run = files.any_path(f"gs://{bucket.EMPTY}/runs/a")
    assert not run.exists()
    run.mkdir(parents=True, exist_ok=True)  # It must not try to create the bucket.
    assert buckets.region(f"gs://{bucket.EMPTY}/run") is None


@pytest.mark.parametrize(
    ("status", "code", "shown"),
    [
        (503, 1, "is out of reach"),
        (502, 1, "is out of reach"),
        (None, 1, "is out of reach"),
        (403, 2, "cannot be read"),
        (401, 2, "cannot be read"),
    ],
)
def test_a_bucket_out_of_reach_is_not_bad_input(
    train, cli, storage, quick_retries, status, code, shown
):
    with bucket.failing(storage, "unreached", status):
        [line] = cli.refuses(*train("gs://unreached/run"), code=code).splitlines()
    assert f"gs://unreached: {shown}" in line


@pytest.mark.parametrize("status", [503, 502, None])
def test_an_outage_in_mid_command_gives_one_message(
    gs_pairs, gs, train, cli, storage, quick_retries, status
):
    with bucket.failing(storage, status=status):
        [line] = cli.refuses(*train(gs, {"data.path": gs_pairs}), code=1).splitlines()
        assert "run the same command again" in line
        with pytest.raises(Exception) as failure:  # It must not answer False.
            gs_pairs.is_dir()
    assert system_failure(failure.value)


def test_the_tests_use_the_gcsfs_class_of_real_buckets(gs):
    if os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] == "false":
        pytest.skip("the default class of this gcsfs cannot be kept to the stand-in")
    files.any_path(gs)
    assert "ExtendedGcsFileSystem" in [c.__name__ for c in type(fsspec.filesystem("gcs")).__mro__]
