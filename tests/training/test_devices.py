"""The path that GPUs and TPUs take, as far as a CPU can follow it."""

import functools
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.flatten_util import ravel_pytree

from croco_jax import tasks
from croco_jax.errors import InputError, RunError
from croco_jax.models import attention, layers
from croco_jax.models.compute import Target
from croco_jax.training import devices, step
from croco_jax.training.settings import TrainSettings
from tests.helpers import SMALL, make_config, make_task, random_batch

KEY = jax.random.key(0)
gradients = jax.jit(step.gradients, static_argnums=0)


@pytest.mark.parametrize("positions", [pytest.param("cosine", marks=pytest.mark.long), "rope"])
def test_bfloat16_follows_float32(positions):
    settings = {"model.positions": positions, "model.encoder.width": 64, "model.decoder.width": 64}
    settings |= {"model.encoder.depth": 2, "model.decoder.depth": 2}
    full, half = make_task(settings), make_task(settings, dtype=jnp.bfloat16)
    variables = jax.jit(half.init)(KEY)
    (loss, _, grads), (half_loss, _, half_grads) = (
        gradients(task, variables, random_batch(), KEY) for task in (full, half)
    )
    types_ = {leaf.dtype for leaf in jax.tree.leaves((variables, half_loss, half_grads))}
    assert types_ == {np.dtype("float32")}
    assert half_loss != loss
    assert abs(half_loss - loss) < 2e-3 * loss
    exact, rounded = ravel_pytree(grads)[0], ravel_pytree(half_grads)[0]
    assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


def test_bfloat16_attention_keeps_its_gradient_when_tokens_are_alike():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4, 1, 196, 2, 32))
    inputs[1:3] += 3 * rng.normal(size=(2, 1, 1, 2, 32))  # As a bias or the mask token gives.
    query, key, value, cotangent = jnp.asarray(inputs, jnp.bfloat16)

    def of_query(function, dtype):
        rest = key.astype(dtype), value.astype(dtype)
        backward = jax.vjp(lambda q: function(q, *rest), query.astype(dtype))[1]
        return np.float32(backward(cotangent.astype(dtype))[0])

    exact = of_query(jax.nn.dot_product_attention, jnp.float32)
    ours = of_query(functools.partial(attention.attend, allow_cudnn=False), jnp.bfloat16)
    assert np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Leaves JAX's own checks in place, and tells them of a card."""

    def install(capability):
        client = types.SimpleNamespace(platform_version="PJRT C API cuda 12090")
        card = types.SimpleNamespace(client=client, platform="gpu", compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda: [card])
        monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
        monkeypatch.setattr(
            cudnn, "check_compute_capability", lambda c: float(capability) >= float(c)
        )
        jax.clear_caches()

    yield install
    jax.clear_caches()


@pytest.mark.parametrize(
    ("capability", "dtype", "head", "expected"),
    [
        ("8.0", "bfloat16", 64, True),
        ("9.0", "bfloat16", 32, True),
        ("9.0", "bfloat16", 256, True),
        ("8.0", "bfloat16", 256, False),
        ("9.0", "bfloat16", 12, False),
        ("9.0", "float32", 64, False),
        ("7.5", "bfloat16", 64, False),
    ],
)
def test_cudnn_is_chosen_where_jax_supports_it(pretend_gpu, capability, dtype, head, expected):
    pretend_gpu(capability)
    query, key = jnp.zeros((2, 20, 4, head), dtype), jnp.zeros((2, 196, 4, head), dtype)
    allowed = tasks.Compute.choose("auto").allow_cudnn
    assert (allowed and attention.cudnn_supports(query, key)) == expected


@pytest.mark.parametrize(("allowed", "visible"), [(True, 4), (True, 7), (False, 4)])
def test_the_gradient_is_traced_through_cudnn(pretend_gpu, allowed, visible):
    pretend_gpu("9.0")
    task = make_task(dtype=jnp.bfloat16, allow_cudnn=allowed)
    variables, batch = jax.eval_shape(task.init, KEY), random_batch(visible=visible)
    traced = str(jax.make_jaxpr(step.gradients, 0)(task, variables, batch, KEY))
    assert traced.count("dot_product_attention_bwd") == 4 * allowed


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (7, 4), (4, 5)])
def test_padding_an_odd_number_of_tokens_changes_nothing(monkeypatch, queries, keys):
    plain = jax.nn.dot_product_attention

    def even_only(*arrays, implementation, **lengths):
        assert not any(x.shape[1] % 2 for x in arrays)
        return plain(*arrays, **lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", even_only)
    rng = np.random.default_rng(0)
    *inputs, cotangent = (
        jnp.asarray(rng.normal(size=(2, n, 3, 8))) for n in (queries, keys, keys, queries)
    )
    (ours, ours_back), (theirs, back) = (jax.vjp(f, *inputs) for f in (attention._fused, plain))
    for found, expected in zip(
        (ours, *ours_back(cotangent)), (theirs, *back(cotangent)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("visible", [4, 7])
def test_cudnn_attention_equals_xlas(visible):
    fused, plain = (make_task(dtype=jnp.bfloat16, allow_cudnn=on) for on in (True, False))
    arguments = (jax.jit(plain.init)(KEY), random_batch(visible=visible), KEY)
    assert "cudnn$fmha" in gradients.lower(fused, *arguments).as_text()
    ours, theirs = (ravel_pytree(gradients(task, *arguments))[0] for task in (fused, plain))
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("target", "changes", "expected"),
    [
        (Target("cpu"), {}, ("float32", False)),
        (Target("tpu"), {"remat": True}, ("bfloat16", False, True)),
        (Target("gpu", 9.0), {}, ("bfloat16", True)),
        (Target("gpu", 9.0), {"dtype": "float32"}, ("float32", False)),
        (Target("gpu", 9.0), {"deterministic": True}, ("bfloat16", False)),
    ],
)
def test_training_follows_the_target(monkeypatch, target, changes, expected):
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"])  # To have it restored.
    settings = TrainSettings.of(make_config(overrides=SMALL | changes))
    assert devices.configure_training(settings, target) == tasks.Compute(*expected)


def test_cards_without_bfloat16_get_float32(pretend_gpu):
    pretend_gpu("7.5")
    assert tasks.Compute.choose("auto") == tasks.Compute(np.float32, allow_cudnn=False)
    with pytest.raises(InputError, match="Ampere"):
        tasks.Compute.choose("bfloat16")


def test_a_users_xla_flags_stay(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    devices.set_flags()
    once = os.environ["XLA_FLAGS"]
    devices.set_flags()
    assert os.environ["XLA_FLAGS"] == once
    assert [flag for flag in once.split() if "gpu" in flag] == [
        "--xla_gpu_enable_triton_gemm=true",
        "--xla_gpu_dot_merger_threshold_mb=0",
    ]


@pytest.mark.parametrize("remat", [False, True])
def test_separate_qkv_products_give_the_gradient_of_the_joined_one(remat):
    # cuDNN has no float32 attention, so only the products differ.
    joined, separate = make_task(), make_task(allow_cudnn=True, remat=remat)
    variables = jax.jit(separate.init)(KEY)
    variables = jax.tree.map(lambda x: x + 0.1 * jax.random.normal(KEY, x.shape), variables)
    arguments = variables, random_batch(), KEY
    ours, theirs = (ravel_pytree(gradients(task, *arguments))[0] for task in (separate, joined))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    traced = (str(jax.make_jaxpr(task.loss)(*arguments)) for task in (separate, joined))
    # The encoder's block runs on two views, and the decoder's on one.
    assert np.subtract(*(text.count("dot_general") for text in traced)) == 3 * 2


@pytest.mark.parametrize("offset", [0, 30])
def test_the_one_pass_variance_of_bfloat16_is_within_its_rounding(offset):
    x = jnp.asarray(np.random.default_rng(0).normal(offset, size=(64, 768)), jnp.bfloat16)
    norm = layers.LayerNorm(dtype=jnp.float32)
    expected = scipy.stats.zscore(np.float64(x), axis=-1)
    np.testing.assert_allclose(norm.apply(norm.init(KEY, x), x), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("asked", "failure", "expected", "shown"),
    [
        ("cuda,cpu", None, InputError, "has no cuda device"),
        ("cuda", AssertionError(), InputError, "has no cuda device"),
        ("tpu,cpu", RuntimeError("The TPU is already in use"), RunError, "already in use"),
    ],
)
def test_the_platform_in_use_must_be_the_one_asked_for(
    monkeypatch, asked, failure, expected, shown
):
    monkeypatch.setattr(devices, "_EXTRAS", {})  # As if they were installed.
    values = jax.config.values | {"jax_platforms": asked}
    backend = mock.Mock(return_value="cpu", side_effect=failure)
    pretend = types.SimpleNamespace(config=mock.Mock(values=values), default_backend=backend)
    monkeypatch.setattr(devices, "jax", pretend)
    with pytest.raises(expected, match=f"JAX_PLATFORMS={asked}: .*{shown}"):
        devices.configure()


@pytest.mark.cuda
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("asked", ["cuda,cpu", "cuda"])
def test_a_job_without_its_gpus_does_not_train(tmp_path, asked):
    pytest.importorskip("jax_plugins")
    command = [sys.executable, "-m", "croco_jax", "train", "--config=demo"]
    environment = os.environ | {"JAX_PLATFORMS": asked}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "this machine has no cuda device" in done.stderr
