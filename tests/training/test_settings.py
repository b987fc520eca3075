"""Every setting has an effect, or is refused."""

import pytest

from croco_jax import config, tasks
from croco_jax.errors import InputError
from croco_jax.inference.model import open_model
from croco_jax.training import warm_start
from croco_jax.training.settings import TrainSettings
from tests import oracles
from tests.helpers import flags, make_config


def own_config(tmp_path, recipe, *lines):
    body = "".join(f"    {line}\n" for line in [f"config = load({recipe!r})", *lines])
    text = f"from croco_jax.config import load\ndef get_config():\n{body}    return config\n"
    (tmp_path / "own.py").write_text(text)
    return str(tmp_path / "own.py")


def test_a_warm_start_inherits_sizes_but_leaves_what_the_user_has_set(finished_run, tmp_path):
    def decoder(name, **changes):
        settings = TrainSettings.resolve(name, flags({"init_from": finished_run} | changes))
        sizes = warm_start.with_inherited_sizes(settings).model["decoder"]
        return sizes["width"], sizes["depth"]

    assert decoder("flow/tiny") == (16, 1)
    assert decoder("flow/tiny", **{"model.decoder.depth": 2}) == (16, 2)  # The recipe's own value.
    assert decoder(own_config(tmp_path, "flow/tiny", "config.model.decoder.depth = 5")) == (16, 5)


def test_the_keys_that_a_file_sets_are_told_from_its_recipe_s(tmp_path):
    name = own_config(tmp_path, "flow/tiny", "config.seed = 3", "config.data.batch_size = 256")
    assert config.explicit_keys(name, ["--config.steps=1"]) == {"seed", "data.batch_size", "steps"}
    assert config.explicit_keys("flow/tiny", []) == set()


@pytest.mark.parametrize(
    ("recipe", "line", "key"),
    [
        ("pretrain/tiny", "config.model.head = dict(kind='dpt')", "model.head"),
        ("pretrain/tiny", "config.task.stride_most = 4", "task.stride_most"),
        ("pretrain/tiny", "config.epochs = 3", "epochs"),
        ("depth/tiny", "config.model.start_matching = True", "model.start_matching"),
        ("flow/tiny", "config.model.head.features = 8", "model.head.features"),
        ("flow/tiny", "config.task.sharpness = 3.0", "task.sharpness"),
        ("flow/tiny", "config.task.update(frame_gap=2, min_overlap=0.9)", "task.min_overlap"),
        ("depth_hints/own_rig", "config.optimizer.cosine_span = 3.0", "optimizer.cosine_span"),
    ],
)
def test_a_setting_without_effect_is_refused(cli, tmp_path, recipe, line, key):
    name = own_config(tmp_path, recipe, line, "config.init_from = ''")
    message = cli.refuses("train", f"--config={name}", f"--workdir={tmp_path / 'run'}")
    assert f"{key}: would have no effect" in message


def test_classes_that_the_data_would_replace_are_refused(cli, tmp_path):
    changes = {"data.path": "rooms:1", "task.classes": 3, "task.image_size": (16, 16)}
    message = cli.refuses(
        "train", "--config=segmentation/tiny", f"--workdir={tmp_path}", *flags(changes)
    )
    assert "task.classes=3: the training data has 12" in message


def test_evaluate_takes_the_published_tiles_unless_told_otherwise():
    def reach(*overrides, scoring):
        model = oracles.FOLDER / "croco_stereo_narrow.pth"
        return open_model(model, {}, tasks.Compute(), overrides, scoring).task.settings.reach

    assert (reach(scoring=True), reach(scoring=False)) == (None, 0.5)
    assert reach("--config.task.reach=0.25", scoring=True) == 0.25


def test_a_data_key_of_one_task_is_unknown_to_the_others_unless_it_is_empty():
    values = make_config()
    values["data"]["hints"] = ""  # As in every config.json of release 0.4.0.
    assert TrainSettings.of(values).data.batch_size == 8
    for key, value in (("hints", "folder"), ("validaton_path", "")):
        with pytest.raises(InputError, match=rf"data\.{key}: unknown key"):
            TrainSettings.of(values | {"data": values["data"] | {key: value}})


def test_a_new_task_s_data_key_is_listed_and_reaches_its_open(monkeypatch):
    class WithMasks(tasks.TASKS["completion"]):
        extra_data_keys = ("masks",)

        def open(self, path, split=None, use="train", masks=""):
            return path, use, masks

    monkeypatch.setitem(tasks.TASKS, "with_masks", WithMasks)
    values = make_config(overrides={"task.name": "with_masks", "data.masks": "folder"})
    opener = TrainSettings.of(values).data.opener(tasks.build(values, tasks.Compute()), "test")
    assert opener("pairs") == ("pairs", "test", "folder")
