"""Importing official CroCo files, and refusing damaged or unsafe ones."""

import argparse
import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import croco_jax
from croco_jax.errors import InputError
from croco_jax.weights import croco, tensor_files
from tests import oracles
from tests.formats.strategies import JUNK, LITERALS

V1, V2 = (oracles.FOLDER / f"croco_tiny_v{n}.pth" for n in (1, 2))
TRAINING = oracles.FOLDER / "croco_tiny_v2_checkpoint-last.pth"


def predict(model, oracle):
    return model.predict(oracle["image1"], oracle["image2"], hidden=oracle["mask"])


def changed(tmp_path, change, source=V2):
    content = torch.load(source, weights_only=True)
    change(content)
    torch.save(content, tmp_path / "changed.pth")
    return tmp_path / "changed.pth"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("croco_tiny_v1", {"enc_num_heads": 3, "dec_num_heads": 4}),
        ("croco_tiny_v1", oracles.kwargs("croco_tiny_v1")),
        ("croco_tiny_v2", {}),
    ],
)
def test_release_layouts(name, settings):
    oracle = oracles.Oracle(name)
    outputs = predict(croco_jax.load(oracles.FOLDER / f"{name}.pth", **settings), oracle)
    oracle.check("prediction", outputs["patches"])
    oracle.check("loss", outputs["loss"].mean())


def test_training_checkpoint():
    oracle = oracles.Oracle("croco_tiny_v2")
    oracle.check(
        "train/final_prediction", predict(croco_jax.load(TRAINING), oracle)["patches"][..., ::8]
    )


def test_the_target_comes_from_the_training_arguments(tmp_path):
    call = (
        "CroCoNet("
        + ", ".join(f"{k}={v!r}" for k, v in oracles.kwargs("croco_tiny_v2").items())
        + ")"
    )
    state = {
        "model": torch.load(V2, weights_only=True)["model"],
        "args": argparse.Namespace(model=call, norm_pix_loss=0),
    }
    torch.save(state, tmp_path / "raw.pth")
    oracle = oracles.Oracle("croco_tiny_v2")
    oracle.check(
        "loss_raw_pixels", predict(croco_jax.load(tmp_path / "raw.pth"), oracle)["loss"].mean()
    )


def test_what_a_file_does_not_say_is_asked_for(tmp_path, cli, pairs):
    message = cli.refuses("evaluate", V1, f"--data={pairs}")
    assert "--enc_num_heads=N --dec_num_heads=N" in message
    result = cli("evaluate", V1, f"--data={pairs}", "--enc_num_heads=3", "--dec_num_heads=4")
    assert result["loss"] > 1

    bare = {
        name: tensor.bfloat16()
        for name, tensor in torch.load(V2, weights_only=True)["model"].items()
    }
    safetensors.torch.save_file(bare, tmp_path / "bare.safetensors")
    with pytest.raises(InputError, match="--pos_embed=RoPE100"):
        croco_jax.load(tmp_path / "bare.safetensors", enc_num_heads=2, dec_num_heads=2)
    model = croco_jax.load(tmp_path / "bare.safetensors", **oracles.kwargs("croco_tiny_v2"))
    np.testing.assert_array_equal(
        model.variables["params"]["head"]["bias"], bare["prediction_head.bias"].float()
    )


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"enc_num_heads": 3}, "has enc_num_heads=2, not 3"),
        ({"heads": 3}, "heads is not supported"),
    ],
)
def test_settings_cannot_contradict_the_file(settings, shown):
    with pytest.raises(InputError, match=shown):
        croco_jax.load(V2, **settings)


@given(st.dictionaries(st.sampled_from(list(croco.DEFAULTS)), LITERALS), JUNK)
def test_a_stored_constructor_call_gives_its_keywords_or_a_message(keywords, junk):
    call = f"CroCoNet({', '.join(f'{key}={value!r}' for key, value in keywords.items())})"
    assert croco.parse_call(Path(), call) == keywords
    with contextlib.suppress(InputError):
        assert isinstance(croco.parse_call(Path(), f"CroCoNet(a={junk})"), dict)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda c: c["model"].pop("dec_norm.bias"), "decoder/norm/bias (missing"),
        (lambda c: c["model"].update({"dec_norm.bias": torch.ones(1)}), "should be (32,)"),
        (lambda c: c["model"].update({"dec_blocks2.0.norm1.bias": torch.ones(1)}), "another model"),
        (lambda c: c.update(model={"conv1.weight": torch.ones(2)}), "not a CroCo model"),
        (lambda c: c["model"]["mask_token"].fill_(np.nan), "not finite"),
        (lambda c: c.update(model=[1]), "no state dict"),
        (lambda c: c["croco_kwargs"].update(enc_depth=10**9), "but its tensors have 2"),
        (lambda c: c["croco_kwargs"].update(enc_num_heads=5), "not a multiple of heads"),
        (lambda c: c["croco_kwargs"].update(img_size=16 * 10**8), "image_size"),
        (lambda c: c["croco_kwargs"].update(img_size=None), "make no CroCo model"),
        (lambda c: c["croco_kwargs"].update(pos_embed="cosine"), "positions (missing"),
        (lambda c: c["croco_kwargs"].update(pos_embed="alibi"), "like 'RoPE100'"),
        (lambda c: c.update(croco_jax={"format": 2}), "format version 2"),
    ],
)
def test_a_file_of_another_model_is_refused(tmp_path, cli, change, shown):
    path = changed(tmp_path, change)
    message = cli.refuses("export", path, f"--out={tmp_path / 'out.safetensors'}")
    assert shown in message
    assert str(path) in message


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("keep", [0, 7, 1000, -1000])
def test_a_truncated_file_is_refused(tmp_path, suffix, keep):
    path = tmp_path / f"model{suffix}"
    tensor_files.write(path, tensor_files.read(V2))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=rf"model\{suffix}: is .*truncated"):
        croco_jax.load(path)


def test_nothing_in_a_file_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = tmp_path / "ran"

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    with pytest.raises(InputError, match="holds code"):
        croco_jax.load(changed(tmp_path, lambda content: content.update(extra=Code())))
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(Code()))
    with pytest.raises(InputError, match=r"holds code|not a PyTorch file"):
        croco_jax.load(tmp_path / "plain.pth")
    run = f"__import__('os').mkdir({str(marker)!r})"
    for text in (f"CroCoNet(enc_depth={run})", f"CroCoNet(**{run})", run):
        args = argparse.Namespace(model=text)
        torch.save(
            {"model": torch.load(V2, weights_only=True)["model"], "args": args},
            tmp_path / "text.pth",
        )
        with pytest.raises(InputError, match=r"args\.model"):
            croco_jax.load(tmp_path / "text.pth")
    assert not marker.exists()
