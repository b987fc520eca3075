"""The encoder, the decoder and their layers."""

import functools

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import scipy.stats

from croco_jax import config, tasks
from croco_jax.models import attention, layers, patches, positions
from croco_jax.models.blocks import Block
from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from tests.helpers import make_config, make_task

KEY = jax.random.key(0)


@pytest.mark.parametrize("kind", ["cross", "cat", "single"])
@pytest.mark.parametrize("embedding", ["cosine", "rope"])
def test_masking_lets_a_prediction_depend_on_visible_patches_and_the_reference_only(
    kind, embedding
):
    """The views have two sizes, neither square nor the size that the model was made for."""
    task = make_task({"model.decoder.kind": kind, "model.positions": embedding})
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(1, 16, 40, 3)), rng.normal(size=(1, 24, 16, 3))
    variables = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape), jax.eval_shape(task.init, KEY))

    @jax.jit
    def sensitivity(first, second):
        def total(*views):
            predicted = task.module.apply(variables, *views, np.array([[1, 7]]))
            assert predicted.shape == (1, 10, 192)
            return (predicted**2).sum()

        return jax.grad(total, (0, 1))(first, second)

    to_first, to_second = (patches.patchify(g, 8)[0].any(-1) for g in sensitivity(first, second))
    assert np.flatnonzero(to_first).tolist() == [1, 7]
    assert to_second.tolist() == [kind != "single"] * 6


@pytest.mark.parametrize("name", [n for n in config.names() if n.startswith("pretrain/")])
def test_masking_leaves_the_papers_number_of_patches_visible_in_every_recipe(name):
    task = tasks.build(make_config(name, {}), tasks.Compute())
    visible = task._visible(np.random.default_rng(0))
    assert len(set(visible)) == {"pretrain/tiny": 7, "pretrain/mae_b16": 49}.get(name, 20)


def test_catblock_is_self_attention_over_both_marked_views():
    decoder = Decoder(width=8, depth=1, heads=2, grid=(2, 2), kind="cat")
    first, second = np.random.default_rng(0).normal(size=(2, 1, 4, 8)).astype(np.float32)
    arguments = (first, (2, 2), None, second)
    variables = decoder.init(KEY, *arguments)
    params = variables["params"]
    views = [
        tokens @ params["embed"]["kernel"]
        + positions.sine_cosine_table(8, (2, 2)).reshape(4, 8)
        + mark
        for tokens, mark in zip((first, second), params["views"], strict=True)
    ]
    joined = Block(2).apply({"params": params["block_0"]}, np.concatenate(views, 1), None)
    expected = scipy.stats.zscore(np.asarray(joined[:, :4]), axis=-1)
    np.testing.assert_allclose(decoder.apply(variables, *arguments), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "count"), [("catblock_b16", 111_655_936), ("mae_b16", 111_655_936 - 2 * 512)]
)
def test_parameter_counts_of_the_baselines(name, count):
    task = tasks.build(make_config(f"pretrain/{name}", {}), tasks.Compute())
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(task.init, KEY)["params"]))
        == count
    )


@pytest.mark.parametrize("new", [(20, 31), (5, 9), (14, 22)])
def test_position_embeddings_are_resized_as_opencv_and_pytorch_do(new):
    table = np.random.default_rng(0).normal(size=(14, 14, 4)).astype(np.float32)
    expected = cv2.resize(table, new[::-1], interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(positions.resize_table(table, new), expected, atol=2e-5)


def test_attention_in_chunks_equals_attention_at_once(monkeypatch):
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 11, 2, 4)).astype(np.float32)
    monkeypatch.setattr(attention, "_MAX_SCORES", 10)
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 4)
    expected = jax.nn.dot_product_attention(query, key, value)
    np.testing.assert_allclose(attention.attend(query, key, value), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["gelu", "norm", "attention"])
def test_our_forms_of_basic_layers_equal_the_librarys_in_value_and_both_derivatives(name):
    x, tangent = np.random.default_rng(0).normal(1, 3, (2, 3, 2, 5, 2, 8)).astype(np.float32)
    variables = {"params": {"scale": x[0, 0, 0, 0], "bias": x[1, 0, 0, 0]}}
    functions = {
        "gelu": (layers.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        "norm": [functools.partial(n().apply, variables) for n in (layers.LayerNorm, nn.LayerNorm)],
        "attention": (lambda x: attention.attend(*x), lambda x: jax.nn.dot_product_attention(*x)),
    }

    def derivatives(function):
        value, forward = jax.jvp(function, (x,), (tangent,))
        return value, forward, jax.vjp(function, x)[1](jnp.sin(value))[0]

    for ours, theirs in zip(
        *(jax.jit(derivatives, static_argnums=0)(f) for f in functions[name]), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


def test_rope_on_a_wide_grid_is_a_complex_product():
    x = np.random.default_rng(0).normal(size=(1, 6, 1, 8)).astype(np.float32)
    rotated = np.asarray(positions.Rotation.of_grid((2, 3), 8, 100.0)(x))[0, 5, 0]
    for half, place in ((0, 1), (4, 2)):  # Token 5 is in row 1, column 2.
        z = x[0, 5, 0, half : half + 2] + 1j * x[0, 5, 0, half + 2 : half + 4]
        z = z * np.exp(1j * place * np.array([1, 0.1]))
        np.testing.assert_allclose(rotated[half : half + 4], [*z.real, *z.imag], atol=1e-6)


def test_initialisation_follows_the_official_distributions():
    task = make_task({"model.encoder.width": 256, "model.decoder.width": 256})
    params = jax.jit(task.init)(KEY)["params"]
    encoder = params["encoder"]
    for array, bound in (
        (encoder["embed"]["kernel"], np.sqrt(6 / (192 + 256))),
        (encoder["embed"]["bias"], 192**-0.5),
        (encoder["block_0"]["attention"]["qkv"]["kernel"], np.sqrt(6 / (256 + 768))),
        (params["decoder"]["block_0"]["cross"]["key"]["kernel"], np.sqrt(6 / 512)),
    ):
        assert scipy.stats.kstest(np.ravel(array), "uniform", (-bound, 2 * bound)).pvalue > 1e-3
    assert np.std(params["decoder"]["mask_token"]) == pytest.approx(0.02, rel=0.15)
    assert not params["head"]["bias"].any()


@pytest.mark.parametrize("remat", [False, True])
def test_drop_path_skips_whole_branches_of_later_blocks_and_only_in_training(remat):
    encoder = Encoder(8, 2, 2, drop_path=0.5, patch_size=4, grid=(2, 2), remat=remat)
    images = np.ones((400, 8, 8, 3), np.float32)
    variables = jax.jit(encoder.init)(jax.random.key(0), images[:1])
    layers = jax.jit(lambda rngs: encoder.apply(variables, images, rngs=rngs, method="layers"))

    def outcomes(tokens):
        return np.unique(np.round(tokens.reshape(400, -1), 3), axis=0, return_counts=True)[1]

    first, last = layers({"dropout": jax.random.key(1)})
    assert len(outcomes(first)) == len(outcomes(layers({})[1])) == 1
    np.testing.assert_allclose(outcomes(last), [100] * 4, atol=30)


def test_sides_that_are_no_multiple_of_the_patch_are_refused():
    with pytest.raises(ValueError, match=r"30x32 .* multiples of the patch, 8"):
        patches.patchify(np.zeros((1, 30, 32, 3)), 8)
