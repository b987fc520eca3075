"""`croco-jax train`: its outputs, resuming, and what it refuses."""

import json
import shutil

import jax
import numpy as np
import PIL.Image
import pytest

from croco_jax.training import loop
from croco_jax.utils import output_folder
from croco_jax.weights import checkpoints
from tests.helpers import read_metrics


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def snapshot(folder):
    return {
        p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != output_folder.LOCK
    }


def test_a_run_leaves_its_config_metrics_events_and_sample_images(finished_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert json.loads((finished_run / "config.json").read_text())["data"]["batch_size"] == 8
    metrics = read_metrics(finished_run)
    assert [line["step"] for line in metrics] == [2, 3, 4, 6]
    assert [line["step"] for line in metrics if "validation/loss" in line] == [3, 6]
    assert metrics[-1]["validation/loss"] < metrics[1]["validation/loss"]
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [
        (line["step"], line["loss"]) for line in metrics
    ]
    assert [event.step for event in events.Images("samples")] == [3, 6]
    assert np.std(PIL.Image.open(finished_run / "samples" / "step-00000006.png")) > 30


def test_a_finished_run_is_reported_and_left_alone(run, train, cli):
    before, result = snapshot(run), cli(*train(run))
    assert (result["step"], result["loss"]) == (6, read_metrics(run)[-1]["loss"])
    assert result["best_step"] == 6
    assert snapshot(run) == before


def test_validation_can_be_added_to_a_run(tmp_path, train, cli):
    assert "best_step" not in cli(*train(tmp_path, {"data.validation_path": None}))
    assert cli(*train(tmp_path, {"steps": 7}))["best_step"] == 7


def test_a_path_under_which_orbax_loses_checkpoints_is_refused(tmp_path, train, cli):
    assert "'['" in cli.refuses(*train(tmp_path / "[2026] runs" / "a"))


def test_a_run_resumes_for_longer_with_moved_data_after_a_torn_log_line(
    run, pairs, train, cli, tmp_path
):
    moved = shutil.copytree(pairs, tmp_path / "moved")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": 1}\n{"step": 8, "lo')
    assert cli(*train(run, {"steps": 8, "data.path": moved, "log_every": 1}))["step"] == 8
    assert [line["step"] for line in read_metrics(run)] == [2, 3, 4, 6, 7, 8]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"model.decoder.depth": 2}, "model.decoder.depth: was 1, now 2"),
        ({"model.positions": "cosine"}, "model.positions: was 'rope', now 'cosine'"),
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"data.batch_size": 16}, "data.batch_size: was 8, now 16"),
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate: was 0.002, now 0.5"),
        ({"data.block_size": 2}, "data.block_size: was 1, now 2"),
        ({"steps": 4}, "steps: was 6, now 4"),
    ],
)
def test_resuming_with_changed_settings_is_refused_with_the_difference(
    run, train, cli, change, shown
):
    before = snapshot(run)
    assert shown in cli.refuses(*train(run, change))
    assert snapshot(run) == before


def test_other_pairs_under_the_same_path_are_refused(run, pairs, train, cli, tmp_path):
    other = tmp_path / "other"
    cli("pairs", pairs.parent / "wall", f"--out={other}", "--size=64")
    assert "data.path: was '21 examples" in cli.refuses(*train(run, {"data.path": other}))


def test_a_loss_that_is_not_finite_between_logged_steps_stops_the_run(run, train, cli, monkeypatch):
    compile_step = loop.StepBuilder.compile_step

    def spoiled(*arguments, **options):
        train_step = compile_step(*arguments, **options)

        def step(state, batch):
            state, scalars = train_step(state, batch)
            return state, scalars | ({"loss": np.nan} if state.step == 7 else {})

        return step

    monkeypatch.setattr(loop.StepBuilder, "compile_step", spoiled)
    before = snapshot(run / "checkpoints")
    assert "non-finite loss at step 7" in cli.refuses(*train(run, {"steps": 12}), code=1)
    assert snapshot(run / "checkpoints") == before


def test_diverged_weights_never_replace_the_only_checkpoint(tmp_path, train, cli):
    # The first step has rate 0. The second has a finite loss and gradient, and ruins the weights.
    changes = {"optimizer.learning_rate": 1e30, "checkpoint_every": 1, "keep.last": 1}
    assert "at step 2" in cli.refuses(*train(tmp_path, changes), code=1)
    assert checkpoints.saved_steps(tmp_path) == [1]


def test_the_last_the_best_and_periodic_checkpoints_are_kept(tmp_path):
    losses = {1: 0.9, 2: 0.2, 3: None, 4: 0.5, 5: None, 6: 0.6, 7: None, 8: 0.7, 9: None}
    for steps in (range(1, 5), range(5, 10)):  # The best is remembered across a restart.
        saver = checkpoints.Checkpoints(tmp_path, last=2, every=5)
        for step in steps:
            saver.save(step, {"a": np.ones(2)}, {"b": np.ones(2)}, {}, losses[step])
        saver.close()
    assert checkpoints.saved_steps(tmp_path) == [2, 5, 8, 9]


def test_nothing_is_read_from_the_device_between_logged_steps(tmp_path, train, cli, monkeypatch):
    compile_step, device_get, events = loop.StepBuilder.compile_step, jax.device_get, []

    def recorded(*arguments, **options):
        train_step = compile_step(*arguments, **options)

        def step(state, batch):
            assert isinstance(batch["first"], jax.Array)
            events.append(str(batch["first"].dtype))
            return train_step(state, batch)

        return step

    monkeypatch.setattr(loop.StepBuilder, "compile_step", recorded)
    monkeypatch.setattr(jax, "device_get", lambda x: events.append("read") or device_get(x))
    cli(*train(tmp_path, {"log_every": 3, "eval_every": 6, "checkpoint_every": 6}))
    assert events[events.index("uint8") :][:8] == (["uint8"] * 3 + ["read"]) * 2


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"data.batchsize": 4}, "unknown key; is it data.batch_size?"),
        ({"steps": "many"}, "--config.steps=many: must be of type int"),
        ({"steps": 0}, "steps=0"),
        ({"steps": None, "epochs": None}, "either steps or epochs"),
        ({"data.path": ""}, "data.path is not set"),
        ({"data.path": "nowhere"}, "nowhere: no such folder"),
        ({"data.path": "nowhere:0"}, "must be a positive number"),
        ({"data.path": "s3://bucket/pairs"}, "must be a local path"),
        ({"task.mask_ratio": 1}, "task.mask_ratio=1"),
        ({"task.mask_ratio": 0.01}, "hides none"),
        ({"task.image_size": (30, 32)}, "task.image_size"),
        ({"task.name": "other"}, "must be one of completion"),
        ({"model.encoder.heads": 3}, "model.encoder: width 16 is not a multiple of heads, 3"),
        ({"model.encoder.heads": 8}, "RoPE needs"),
        ({"optimizer.accumulate": 3}, "data.batch_size=8: must be a multiple"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, train, cli, change, shown):
    assert shown in cli.refuses(*train(tmp_path / "run", change))
    assert not (tmp_path / "run").exists()


def test_configs_are_found_by_name_or_path(tmp_path, train, cli):
    assert "pretrain/croco_b16" in cli.refuses(*train(tmp_path, config="pretrain/nothing"))
    (tmp_path / "mine.py").write_text(
        "from croco_jax.config import load\n"
        "def get_config():\n"
        "    config = load('pretrain/tiny')\n"
        "    config.optimizer.learningrate = 1.0\n"
        "    return config\n"
    )
    message = cli.refuses(*train(tmp_path, config=tmp_path / "mine.py"))
    assert "optimizer.learningrate: unknown key" in message


def test_a_folder_of_somebody_elses_or_in_use_is_refused(run, tmp_path, train, cli):

    (tmp_path / "config.json").write_text("mine")
    assert "did not write" in cli.refuses(*train(tmp_path))
    assert (tmp_path / "config.json").read_text() == "mine"
    with output_folder.held(run, "config.json", ()):
        assert "another croco-jax command" in cli.refuses(*train(run), code=1)
