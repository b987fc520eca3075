"""The real weights of MAE and DINOv2, which these tests download."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import croco_jax
from croco_jax.errors import InputError
from tests.helpers import DINOV2, fetched, to_torch

MAE = "facebook/vit-mae-base"


def assert_close(ours, theirs):
    # Relative to the largest value, as for the oracles. DINOv2's values reach 18, and its float32
    # and float64 runs in `transformers` itself differ by up to 5e-4.
    difference = np.abs(ours.reshape(theirs.shape) - theirs.numpy()).max()
    assert difference < 5e-5 * theirs.abs().max()


@torch.no_grad()
@pytest.mark.release
def test_mae_features_are_those_of_transformers(photo):
    theirs = transformers.ViTMAEModel.from_pretrained(fetched(MAE), mask_ratio=0.0)
    in_order = torch.arange(196.0)[None]
    expected = theirs(to_torch(photo[None]), noise=in_order).last_hidden_state
    model = croco_jax.load(MAE)
    assert_close(model.features(photo), expected[:, 1:])
    assert_close(model.features(photo, class_token=True), expected[:, 0])


@torch.no_grad()
def test_dinov2_on_another_grid_than_its_own(photo):
    theirs, image = transformers.Dinov2Model.from_pretrained(fetched(DINOV2)), photo[:154]
    expected = theirs(to_torch(image[None]), output_hidden_states=True)
    model = croco_jax.load(DINOV2)
    third, last = model.features(image, [2, -1])
    assert last.shape == (11, 16, 384)
    assert_close(third, expected.hidden_states[3][:, 1:])
    assert_close(last, expected.last_hidden_state[:, 1:])
    assert_close(model.features(image, class_token=True), expected.pooler_output)
    with pytest.raises(InputError, match="encoder alone"):
        model.predict(photo)


@pytest.mark.release
def test_a_warm_start_from_a_frozen_dinov2_resumes_without_its_source(tmp_path, train, cli, photo):
    source = shutil.copytree(fetched(DINOV2), tmp_path / "dinov2")
    changes = {"init_from": source, "freeze": "encoder", "steps": 2, "data.validation_path": ""}
    assert "--config.model.encoder.width=384" in cli.refuses(*train(tmp_path / "run", changes))
    changes |= {"model.encoder.width": 384, "model.encoder.depth": 2, "model.encoder.heads": 6}
    changes |= {"model.patch_size": 14, "task.image_size": (56, 56)}
    cli(*train(tmp_path / "run", changes))
    assert "loaded:   encoder" in cli.stderr
    assert "resized:  encoder/positions\n" in cli.stderr
    assert "left new: decoder, head\n" in cli.stderr

    shutil.rmtree(source)
    assert cli(*train(tmp_path / "run", changes | {"steps": 4}))["step"] == 4
    ours, theirs = (
        croco_jax.load(m).features(photo[:56, :56], 0) for m in (tmp_path / "run", DINOV2)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ({"model_type": "bert"}, "model_type is 'bert'"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn=True is not supported"),
    ],
)
def test_other_models_are_refused(tmp_path, config, shown):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=shown):
        croco_jax.load(tmp_path)
