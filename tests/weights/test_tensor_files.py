"""A damaged weights file is refused, and one that was edited and saved again is not."""

import contextlib

import numpy as np
import pytest
import safetensors.numpy

from croco_jax.errors import DamagedFileError
from croco_jax.weights import tensor_files
from tests.helpers import assert_trees_equal

CONTENT = tensor_files.TensorFile(
    {"a": np.linspace(0, 1, 12, dtype=np.float32)}, {"croco_jax": {"format": 1, "unit": 2.5}}
)


def flipped(content, at=None, bit=0):
    at = len(content) // 2 if at is None else at
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_flipped_bit_in_any_byte_is_refused_or_harmless(tmp_path, suffix):
    path, rng = tmp_path / f"model{suffix}", np.random.default_rng(0)
    tensor_files.write(path, CONTENT)
    whole = path.read_bytes()
    assert tensor_files.read(path).extras == CONTENT.extras
    for at in range(len(whole)):
        path.write_bytes(flipped(whole, at, rng.integers(8)))
        with contextlib.suppress(DamagedFileError):
            tensors, extras = tensor_files.read(path)
            assert_trees_equal(tensors, CONTENT.tensors)
            assert extras["croco_jax"] == CONTENT.extras["croco_jax"]


def test_files_that_were_edited_and_saved_with_their_old_metadata_load(tmp_path):
    import torch

    safe, pickled = tmp_path / "a.safetensors", tmp_path / "a.pth"
    for path in (safe, pickled):
        tensor_files.write(path, CONTENT)
    with safetensors.safe_open(safe, "numpy") as file:
        metadata, doubled = file.metadata(), {"a": 2 * file.get_tensor("a")}
    safetensors.numpy.save_file(doubled, safe, metadata)
    content = torch.load(pickled)
    content["model"]["a"] *= 2
    torch.save(content, pickled)
    for path in (safe, pickled):
        assert_trees_equal(tensor_files.read(path).tensors, {"a": 2 * CONTENT.tensors["a"]})


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_export_remakes_a_damaged_file(finished_run, tmp_path, cli, suffix):
    out = tmp_path / f"model{suffix}"
    cli("export", finished_run, f"--out={out}")
    whole, expected = out.read_bytes(), tensor_files.read(out)
    for damaged in (b"", whole[: len(whole) // 2], flipped(whole)):
        out.write_bytes(damaged)
        assert f"{out}: is " in cli.refuses("export", out, f"--out={tmp_path / 'b.safetensors'}")
        cli("export", finished_run, f"--out={out}")
        assert_trees_equal(tensor_files.read(out).tensors, expected.tensors)
