"""Evaluation counts each example once, and never scores training data as held out."""

import shutil

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.training.run import RunSetup
from croco_jax.training.settings import TrainSettings
from tests import rigs
from tests.helpers import SMALL, flags, read_metrics, save, write_seven_scenes
from tests.labelled import texture, write_chairs

XS = 3 + 0.05 * np.arange(12)


@pytest.fixture
def set_up(tmp_path):
    def opened(name, path, validation=None, **more):
        changes = {"data.path": path} | more
        changes |= {} if validation is None else {"data.validation_path": validation}
        settings = TrainSettings.resolve(name, flags(changes))
        return RunSetup(settings, tmp_path / "run", tasks.Compute())

    return opened


def test_evaluate_counts_each_example_once_at_any_batch_size(finished_run, unseen_pairs, cli):
    logged = read_metrics(finished_run)[-1]
    for model, size in ((finished_run, 21), (finished_run / "checkpoints" / "6", 5)):
        result = cli("evaluate", model, f"--data={unseen_pairs}", f"--batch_size={size}")
        assert (result["examples"], result["step"]) == (21, 6)
        for name in ("loss", "loss_unrelated_reference"):
            assert result[name] == pytest.approx(logged[f"validation/{name}"], rel=1e-5)
    assert result["loss"] != result["loss_unrelated_reference"]


def test_evaluate_names_what_is_wrong(finished_run, pairs, cli, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "no such file" in cli.refuses("evaluate", tmp_path / "none", f"--data={pairs}")
    assert "neither a run" in cli.refuses("evaluate", pairs, f"--data={pairs}")
    assert "not a pair dataset" in cli.refuses("evaluate", run, f"--data={run}")
    assert "no split 'test'" in cli.refuses("evaluate", run, f"--data={pairs}", "--split=test")
    for path in (run / "checkpoints" / "6" / "variables").rglob("d/*"):
        path.write_bytes(b"damaged")
    assert "cannot be read" in cli.refuses("evaluate", run, f"--data={pairs}")


def test_a_result_names_its_split_and_says_if_the_model_trained_on_it(
    cli, finished_run, pairs, unseen_pairs, tmp_path
):
    exported = cli("export", finished_run, f"--out={tmp_path / 'model.safetensors'}")["file"]
    cli("pairs", pairs.with_name("wall"), f"--out={tmp_path / 'again'}", "--size=40", "--seed=1")
    for model, data, trained_on in [
        (finished_run, pairs, True),
        (finished_run, unseen_pairs, False),
        (exported, tmp_path / "again", True),
    ]:
        result = cli("evaluate", model, f"--data={data}")
        assert (result["split"], result["trained_on"]) == ("train", trained_on)


def test_a_fine_tuned_model_remembers_what_pre_training_saw(set_up, finished_run, pairs, tmp_path):
    from croco_jax.training import evaluation
    from croco_jax.weights.checkpoints import SavedModel

    run = set_up("depth/tiny", write_seven_scenes(tmp_path / "wall", XS), init_from=finished_run)
    saved = SavedModel(run.config, {}, trained_on=run.metadata["trained_on"])
    for path, trained_on in [(pairs.with_name("wall"), True), (tmp_path / "wall", False)]:
        dataset = run.task.open(str(path), use="test")
        assert evaluation.describe_split(saved, [dataset])["trained_on"] == trained_on
        assert evaluation.describe_split(SavedModel({}, {}), [dataset])["trained_on"] is None
    seen = f"{pairs.with_name('wall')}@all"
    run = set_up("depth/tiny", tmp_path / "wall", seen, init_from=finished_run)
    assert run.validation_seen and not run.chooses_best


def test_validation_that_overlaps_training_is_refused_by_content(set_up, cli, tmp_path):
    wall = write_seven_scenes(tmp_path / "wall", XS)
    copy = shutil.copytree(wall, tmp_path / "copy")
    for name, source, *more in [
        ("early", wall, "--frames=0-6"),
        ("touching", copy, "--frames=6-11", "--size=40"),
        ("late", wall, "--frames=7-11"),
    ]:
        cli("pairs", source, f"--out={tmp_path / name}", *more)
    for name in ("early", "touching"):
        with pytest.raises(InputError, match=r"has images that data\.path trains on"):
            set_up("pretrain/tiny", tmp_path / "early", tmp_path / name)
    assert set_up("pretrain/tiny", tmp_path / "early", tmp_path / "late").chooses_best


def test_labelled_data_overlaps_also_when_renamed_packed_or_rendered(set_up, cli, tmp_path):
    chairs = write_chairs(tmp_path / "chairs")
    for path in chairs.glob("data/00002_*"):
        (tmp_path / "one").mkdir(exist_ok=True)
        shutil.copyfile(path, tmp_path / "one" / path.name.replace("00002", "00077"))
    for split, seeds in (("train", range(4)), ("val", (3, 9))):
        for n, seed in enumerate(seeds):
            save(tmp_path / "photos" / split / "ab"[seed % 2] / f"{n}.png", texture(seed))
    cli("pack", tmp_path / "photos/val", f"--out={tmp_path / 'packed'}")
    rig = rigs.write_rig(tmp_path / "rig")
    for name, path, validation, more in [
        ("flow/tiny", chairs, tmp_path / "one", {}),
        ("probe/tiny", tmp_path / "photos", None, {"init_from": ""}),
        ("probe/tiny", tmp_path / "photos/train", tmp_path / "packed", {"init_from": ""}),
        ("stereo/tiny", "rooms:2", "rooms:1-1", {"task.short_side": 16}),
        ("depth_hints/tiny", rig, rig, {"task.hints": "random"}),
    ]:
        with pytest.raises(InputError, match=r"has images that data\.path trains on"):
            set_up(name, path, validation, **more)


def test_a_dataset_s_validation_split_is_used_by_default(set_up, cli, tmp_path):
    wall, out = write_seven_scenes(tmp_path / "wall", XS), tmp_path / "pairs"
    cli("pairs", wall, f"--out={out}", "--hold_out_frames=0.25")
    arguments = flags(SMALL | {"data.path": out})
    result = cli("train", "--config=pretrain/tiny", f"--workdir={tmp_path / 'a'}", *arguments)
    assert (result["split"], result["trained_on"]) == ("validation", False)
    assert result["best_step"] in (3, 6) and np.isfinite(result["validation/loss"])
    assert set_up("pretrain/tiny", out, "None").validation is None
    assert set_up("pretrain/tiny", f"{out}@all").validation is None


def test_a_test_split_chooses_the_best_checkpoint_only_if_it_is_named(set_up, tmp_path):
    wall = write_seven_scenes(tmp_path / "wall", XS)
    assert set_up("depth/tiny", wall).validation is None
    unnamed = set_up("depth/tiny", wall, wall)
    assert unnamed.validation.size == 2 and not unnamed.chooses_best
    assert set_up("depth/tiny", wall, f"{wall}@test").chooses_best
