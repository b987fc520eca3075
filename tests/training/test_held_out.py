"""Nothing that a model has trained on is scored as held out."""

import os
import shutil

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.data import splits
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.errors import InputError
from croco_jax.training.run import RunSetup
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import files
from tests import rigs
from tests.helpers import SMALL, flags, save, write_seven_scenes
from tests.labelled import texture, write_chairs

XS = 3 + 0.05 * np.arange(12)


@pytest.fixture
def inputs(tmp_path):
    def opened(name, path, validation=None, **more):
        changes = {"data.path": path} | more
        changes |= {} if validation is None else {"data.validation_path": validation}
        settings = TrainSettings.resolve(name, flags(changes))
        return RunSetup(settings, tmp_path / "run", tasks.Compute())

    return opened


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


def test_a_fine_tuned_model_remembers_what_pre_training_saw(inputs, finished_run, pairs, tmp_path):
    from croco_jax.training import evaluation
    from croco_jax.weights.checkpoints import SavedModel

    run = inputs("depth/tiny", write_seven_scenes(tmp_path / "wall", XS), init_from=finished_run)
    saved = SavedModel(run.config, {}, trained_on=run.about["trained_on"])
    for path, trained_on in [(pairs.with_name("wall"), True), (tmp_path / "wall", False)]:
        dataset = run.task.open(str(path), use="test")
        assert evaluation.describe_split(saved, [dataset])["trained_on"] == trained_on
        assert evaluation.describe_split(SavedModel({}, {}), [dataset])["trained_on"] is None
    seen = f"{pairs.with_name('wall')}@all"
    run = inputs("depth/tiny", tmp_path / "wall", seen, init_from=finished_run)
    assert run.validation_seen and not run.chooses_best


def test_validation_that_overlaps_training_is_refused_by_content(inputs, cli, tmp_path):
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
            inputs("pretrain/tiny", tmp_path / "early", tmp_path / name)
    assert inputs("pretrain/tiny", tmp_path / "early", tmp_path / "late").chooses_best


def test_labelled_data_overlaps_also_when_renamed_packed_or_rendered(inputs, cli, tmp_path):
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
            inputs(name, path, validation, **more)


def test_a_dataset_s_validation_split_is_used_by_default(inputs, cli, tmp_path):
    wall, out = write_seven_scenes(tmp_path / "wall", XS), tmp_path / "pairs"
    cli("pairs", wall, f"--out={out}", "--hold_out_frames=0.25")
    arguments = flags(SMALL | {"data.path": out})
    result = cli("train", "--config=pretrain/tiny", f"--workdir={tmp_path / 'a'}", *arguments)
    assert (result["split"], result["trained_on"]) == ("validation", False)
    assert result["best_step"] in (3, 6) and np.isfinite(result["validation/loss"])
    assert inputs("pretrain/tiny", out, "None").validation is None
    assert inputs("pretrain/tiny", f"{out}@all").validation is None


def test_a_test_split_chooses_the_best_checkpoint_only_if_it_is_named(inputs, tmp_path):
    wall = write_seven_scenes(tmp_path / "wall", XS)
    assert inputs("depth/tiny", wall).validation is None
    unnamed = inputs("depth/tiny", wall, wall)
    assert unnamed.validation.size == 2 and not unnamed.chooses_best
    assert inputs("depth/tiny", wall, f"{wall}@test").chooses_best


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
    [receipt] = tmp_path.glob("out/parts/*-validation/part.json")
    stored = files.read_json(receipt)
    files.write_json(
        receipt, {k: stored[k] for k in stored.keys() - {"identity", "hold_out_scenes"}}
    )
    wall.rename(wall.with_name("renamed"))
    result = cli("pairs", tmp_path / "in", out)
    assert result["validation_pairs"] == result["pairs"] == 3
