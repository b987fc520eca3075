"""A setting acts, or it is refused."""

import jax
import numpy as np
import pytest

from croco_jax import config, tasks
from croco_jax.inference.model import open_model
from croco_jax.metrics import dense, pooling
from croco_jax.training import warm_start
from croco_jax.training.settings import TrainSettings
from tests import oracles
from tests.helpers import SMALL, flags, make_config, random_batch


def own_config(tmp_path, recipe, *lines):
    body = "".join(f"    {line}\n" for line in [f"config = load({recipe!r})", *lines])
    text = f"from croco_jax.config import load\ndef get_config():\n{body}    return config\n"
    (tmp_path / "own.py").write_text(text)
    return str(tmp_path / "own.py")


def test_inherit_sizes_leaves_what_the_user_has_set(finished_run, tmp_path):
    def decoder(name, **changes):
        settings = TrainSettings.resolve(name, flags({"init_from": finished_run} | changes))
        found = warm_start.with_inherited_sizes(settings).model["decoder"]
        return found["width"], found["depth"]

    assert decoder("flow/tiny") == (16, 1)
    assert decoder("flow/tiny", **{"model.decoder.depth": 2}) == (16, 2)  # The recipe's own value.
    assert decoder(own_config(tmp_path, "flow/tiny", "config.model.decoder.depth = 5")) == (16, 5)


def test_the_keys_that_a_file_sets_are_told_from_its_recipe_s(tmp_path):
    name = own_config(tmp_path, "flow/tiny", "config.seed = 3", "config.data.batch_size = 256")
    assert config.explicit_keys(name, ["--config.steps=1"]) == {"seed", "data.batch_size", "steps"}
    assert config.explicit_keys("flow/tiny", []) == set()


@pytest.mark.parametrize("name", ["completion", "relative_improvement"])
def test_drop_path_acts_in_pre_training_and_not_in_its_scores(name):
    values = make_config(overrides=SMALL | {"task.name": name, "model.encoder.depth": 2})
    plain = tasks.build(values, tasks.Compute())
    values["model"]["drop_path"] = 0.5
    task, batch, key = tasks.build(values, tasks.Compute()), random_batch(), jax.random.key(0)
    variables = jax.jit(task.init)(key)

    def both(own):
        return own.loss(variables, batch, key)[0], own.forward(variables, batch)["loss"]

    (trained, scored), (plainly, expected) = jax.jit(lambda: (both(task), both(plain)))()
    assert abs(trained - plainly) > 1e-4 and not task.additive
    np.testing.assert_allclose(scored, expected, rtol=1e-6)


def test_start_matching_acts_in_pre_training():
    values = make_config()
    values["model"]["start_matching"] = True
    params = jax.jit(tasks.build(values, tasks.Compute()).init)(jax.random.key(0))["params"]
    cross = params["decoder"]["block_0"]["cross"]
    np.testing.assert_array_equal(cross["query"]["kernel"], cross["key"]["kernel"])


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


def test_only_a_root_of_a_mean_is_rooted_whatever_its_name():
    squares = pooling.once(np.array([4.0, 4.0]))
    assert pooling.pooled({"rms_of_mine": squares}) == {"rms_of_mine": 4}
    rows = jax.jit(dense.depth)(np.full((2, 1, 1), 4.0), np.ones((2, 1, 1)))
    scores = pooling.pooled(pooling.joined([jax.device_get(rows)] * 2))
    assert (scores["rmse"], scores["rmse_log"]) == pytest.approx((3, np.log(4)))


def test_evaluate_takes_the_published_tiles_unless_told_otherwise():
    def reach(*overrides, scoring):
        model = oracles.FOLDER / "croco_stereo_narrow.pth"
        return open_model(model, {}, tasks.Compute(), overrides, scoring).task.settings.reach

    assert (reach(scoring=True), reach(scoring=False)) == (None, 0.5)
    assert reach("--config.task.reach=0.25", scoring=True) == 0.25
