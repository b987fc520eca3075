"""The pointmap network's ways of being called, its gradients and its types."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.models import pointmap
from croco_jax.models.compute import Compute
from croco_jax.tasks.architecture import Architecture
from croco_jax.tasks.pointmap.architecture import PointmapArchitecture

MODEL = {
    "patch_size": 4,
    "positions": "rope",
    "rope_base": 100,
    "mlp_ratio": 1,
    "encoder": {"width": 8, "depth": 1, "heads": 1},
    "decoder": {"width": 8, "depth": 1, "heads": 2, "kind": "cross"},
    "head": {"kind": "linear"},
    "descriptors": {"size": 5, "mlp_ratio": 1},
}
DPT = {"head": {"kind": "dpt", "widths": (4, 4, 4, 4), "features": 4, "last": 4}}
FIRST, SECOND = np.random.default_rng(0).uniform(-1, 1, (2, 2, 8, 12, 3)).astype(np.float32)


def make(changes=(), float32_heads=True, **compute):
    architecture = PointmapArchitecture.checked(MODEL | dict(changes), "")
    return architecture.make((2, 3), Compute(**compute), float32_heads)


def random_variables(network):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), FIRST, SECOND)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), shapes)


def assert_close(ours, theirs):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, equal_nan=False)
    jax.tree.map(close, ours, theirs)


def test_both_orders_and_encoding_apart_give_the_outputs_of_plain_calls():
    network = make()
    apply = jax.jit(network.apply, static_argnames="method")
    run = functools.partial(apply, random_variables(network))
    forward, backward = run(FIRST, SECOND), run(SECOND, FIRST)
    both = run(FIRST, SECOND, method="both_orders")
    assert_close({name: rows[0::2] for name, rows in both.items()}, forward)
    assert_close({name: rows[1::2] for name, rows in both.items()}, backward)
    tokens = [run(view, method="encode") for view in (FIRST, SECOND)]
    assert tokens[0].shape == (2, 2, 3, 8)
    assert_close(run(*tokens, method="decode"), forward)


def summed_outputs(network, variables):
    return sum(x.mean() for x in network.apply(variables, FIRST, SECOND).values())


def test_a_head_that_outputs_zero_has_finite_outputs_and_gradients():
    network = make()
    zeros = jax.tree.map(np.zeros_like, random_variables(network))
    value, gradients = jax.jit(jax.value_and_grad(summed_outputs, 1), static_argnums=0)(
        network, zeros
    )
    assert value == pytest.approx(2 * (2 + 1))  # The two confidences of each view.
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    # Near the origin a point is the raw vector, so it can leave the origin.
    np.testing.assert_allclose(gradients["params"]["head"]["patches"]["bias"][:3], 1 / 48, 1e-5)


@pytest.mark.long
def test_remat_gives_the_same_gradients():
    gradient = jax.jit(jax.grad(summed_outputs, 1), static_argnums=0)
    variables = random_variables(make())
    assert_close(gradient(make(remat=True), variables), gradient(make(), variables))


@pytest.mark.long
def test_remat_keeps_none_of_the_maps_within_dpt():
    def kept_maps(remat):
        network = make(DPT | {"head": DPT["head"] | {"last": 7}}, remat=remat)
        loss = functools.partial(summed_outputs, network)
        kept = jax.eval_shape(lambda v: jax.vjp(loss, v)[1], random_variables(network))
        return [x for x in jax.tree.leaves(kept) if x.shape == (2, 8, 12, 7)]

    assert kept_maps(remat=False)
    assert not kept_maps(remat=True)


@pytest.mark.long
@pytest.mark.parametrize(("float32_heads", "expected"), [(True, "f32"), (False, "bf16")])
def test_the_types_in_a_bfloat16_model(float32_heads, expected):
    network = make(DPT, float32_heads, dtype=jnp.bfloat16)
    variables = random_variables(network)
    with jax.default_matmul_precision(None):
        lowered = jax.jit(network.apply).lower(variables, FIRST, SECOND)
    text = lowered.as_text()
    assert set(re.findall(r"stablehlo.convolution.*x(\w+)>\n", text)) == {expected}
    assert set(re.findall(r"stablehlo.dot_general.*x96x(\w+)>\n", text)) == {expected}
    assert not re.search("stablehlo.convolution.*HIGHEST", text)  # It would bar tensor cores.
    assert {x.dtype for x in lowered.out_info.values()} == {jnp.dtype("float32")}


def test_images_are_normalised_to_the_range_of_minus_one_to_one():
    pixels = np.array([0, 51, 255], np.uint8)
    np.testing.assert_allclose(pointmap.normalize(pixels), [-1, -0.6, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder": None}, "model.decoder: this task needs a decoder of the kind cross"),
        ({"decoder": MODEL["decoder"] | {"kind": "cat"}}, "of the kind cross"),
        ({"head": None}, "model.head.kind: this task takes dpt or linear"),
        ({"head": {"kind": "pose"}}, "takes dpt or linear"),
        ({"head": {"kind": "dpt", "taps": (0, 1, 1, 2)}}, "the blocks are 0 to 1"),
        ({"descriptors": {"size": 1}}, "descriptors.size"),
    ],
)
def test_a_model_that_cannot_give_pointmaps_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        make(changes)


def test_descriptors_are_unused_in_any_other_task():
    assert "model.descriptors" in Architecture.checked(MODEL, "").unused_settings()
    assert PointmapArchitecture.checked(MODEL, "").unused_settings() == {}
