"""The warm start from `init_from`, and `freeze`."""

import cv2
import jax
import numpy as np
import pytest
import torch

from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.training import warm_start
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints, model_files
from tests import oracles
from tests.helpers import SMALL, assert_trees_equal, make_config, make_task

# The sizes of the tiny official files.
V1 = {"init_from": oracles.FOLDER / "croco_tiny_v1.pth", "model.positions": "cosine"}
V1 |= {"model.encoder.width": 48, "model.encoder.depth": 2, "model.encoder.heads": 3}
V1 |= {"model.decoder.width": 32, "model.decoder.depth": 2, "model.decoder.heads": 4}
V1 |= {"model.patch_size": 16, "task.image_size": (96, 96)}
V2 = V1 | {"init_from": oracles.FOLDER / "croco_tiny_v2.pth", "model.positions": "rope"}
V2 |= {"model.encoder.heads": 2, "model.decoder.heads": 2}


def start(tmp_path, changes):
    config = make_config(overrides=SMALL | changes)
    pretrained = warm_start.read_pretrained(config, None)
    fresh = jax.eval_shape(make_task(changes).init, jax.random.key(0))
    return warm_start.warm_start(pretrained, fresh, config, config["freeze"].split())


def test_what_fits_is_taken_and_what_is_frozen_stays(finished_run, tmp_path, train, cli):
    changes = {"init_from": finished_run, "model.decoder.depth": 2, "freeze": "encoder"}
    cli(*train(tmp_path, changes))
    assert "left new: decoder/block_1\n" in cli.stderr
    old, new = (checkpoints.read_run(r).variables["params"] for r in (finished_run, tmp_path))
    assert_trees_equal(old["encoder"], new["encoder"])
    assert 0 < np.abs(old["head"]["kernel"] - new["head"]["kernel"]).max() < 0.02


def test_the_stored_table_is_resized_as_the_official_code_does(tmp_path):
    variables = start(tmp_path, V1 | {"task.image_size": (64, 160)})
    table = torch.load(V1["init_from"])["model"]["enc_pos_embed"].T.reshape(1, 48, 6, 6)
    expected = torch.nn.functional.interpolate(table, (4, 10), mode="bicubic")[0].permute(1, 2, 0)
    np.testing.assert_allclose(variables["fixed"]["encoder"]["positions"], expected, atol=1e-5)


def test_an_enlarged_patch_gives_the_same_token():
    rng = np.random.default_rng(0)
    kernel, patch = rng.normal(size=(14 * 14 * 3, 5)), rng.normal(size=(14, 14, 3))
    enlarged = cv2.resize(patch, (16, 16), interpolation=cv2.INTER_CUBIC)
    ours = enlarged.ravel() @ model_files.resize_patch_kernel(kernel, 16)
    np.testing.assert_allclose(ours, patch.ravel() @ kernel, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"init_from": V2["init_from"]}, "none of its weights fit"),
        (V2 | {"model.positions": "cosine"}, "need --config.model.positions=rope"),
        (V1 | {"model.positions": "rope"}, "need --config.model.positions=cosine"),
        (V2 | {"model.decoder.heads": 4}, "need --config.model.decoder.heads=2"),
        (V2 | {"model.encoder.depth": 3, "freeze": "encoder"}, "encoder/block_2, which would stay"),
        ({"freeze": "encoder"}, "needs init_from"),
        (V2 | {"freeze": "encodr"}, "name some, not all, of decoder, encoder, head"),
    ],
)
def test_weights_that_would_be_silently_wrong_are_refused(tmp_path, changes, shown):
    with pytest.raises(InputError, match=shown):
        start(tmp_path, changes)


def test_a_bare_file_without_tables_is_not_taken_for_sine_cosine(tmp_path):
    torch.save(torch.load(V2["init_from"])["model"], tmp_path / "bare.pth")
    changes = V2 | {"init_from": tmp_path / "bare.pth"}
    assert_trees_equal(start(tmp_path, changes), start(tmp_path, V2))
    with pytest.raises(InputError, match="positions=rope"):
        start(tmp_path, changes | {"model.positions": "cosine"})


def test_a_head_is_taken_only_if_its_signature_is_the_same():
    def started(changes):
        narrow = {
            "model.head.widths": (8, 12, 16, 24),
            "model.head.features": 16,
            "model.head.last": 8,
        }
        values = make_config(
            "stereo/croco_stereo",
            narrow | {"init_from": oracles.FOLDER / "croco_stereo_narrow.pth"} | changes,
        )
        pretrained = warm_start.read_pretrained(values, None)
        assert (
            warm_start.with_inherited_sizes(TrainSettings.of(values)).model["decoder"]["width"]
            == 16
        )
        shapes = jax.eval_shape(tasks.build(values, tasks.Compute()).init, jax.random.key(0))
        params = warm_start.warm_start(pretrained, shapes, values, ())["params"]
        return [
            isinstance(x["kernel"], np.ndarray)
            for x in (params["decoder"]["embed"], params["head"]["out"])
        ]

    assert started({}) == [True, True]
    assert started({"task.unit": 16}) == [True, False]


def test_a_resnet_and_a_vit_refuse_each_other_s_weights(tmp_path, monkeypatch):
    resnet = make_config("depth_hints/tiny", {"init_from": V2["init_from"]})
    with pytest.raises(InputError, match="needs a ViT"):
        warm_start.read_pretrained(resnet, None)

    wider = {"model": {"resnet": {"depth": 50, "width": 64}}, "task": {}}
    monkeypatch.setattr(
        model_files, "read_model", lambda *_, **__: checkpoints.SavedModel(wider, {})
    )
    with pytest.raises(InputError, match=r"needs --config\.model\.resnet\.depth=50"):
        warm_start.read_pretrained(resnet, None)
    with pytest.raises(InputError, match="is a ResNet, and this model a ViT"):
        start(tmp_path, V2)
