"""Which products may be rounded: a network's in training, and never geometry's or a loss's."""

import functools
import os
import subprocess
import sys

import jax
import jax.extend
import pytest

from croco_jax import tasks
from croco_jax.models.compute import Target
from croco_jax.training import devices, step
from tests.helpers import make_config

NETWORKS = ("CroCo", "Downstream", "Monodepth", "PointmapNetwork")
# Inside a network, these are geometry all the same.
EXACT_FILES = ("/geometry/", "/resampling.py")


def products(jaxpr, scope=""):
    """Yields each product's scope, source files and precision."""
    for equation in jaxpr.eqns:
        inner_scope = f"{scope}/{equation.source_info.name_stack}"
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            sources = " ".join(frame.file_name for frame in equation.source_info.traceback.frames)
            yield inner_scope, sources, equation.params["precision"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner, inner_scope)


@pytest.mark.parametrize(
    ("name", "changes", "has_geometry"),
    [
        ("pretrain/tiny", {}, False),
        ("flow/tiny", {}, False),
        ("pose/tiny", {}, True),
        ("pointmap/tiny", {}, True),
        ("segmentation/tiny", {}, False),
        ("depth_hints/tiny", {"task.frames": "mono_stereo", "task.smoothness": 1e-3}, True),
    ],
)
def test_only_the_network_follows_the_matmul_precision(name, changes, has_geometry):
    task, key = tasks.build(make_config(name, changes), tasks.Compute()), jax.random.key(0)
    batch = {name: array[None] for name, array in task.blank_example().items()}
    with jax.default_matmul_precision("bfloat16"):  # What a TPU does unless told.
        traced = jax.make_jaxpr(functools.partial(step.gradients, task))(
            jax.eval_shape(task.init, key), batch, key
        )
    geometry, network = set(), set()
    for scope, sources, precision in products(traced.jaxpr):
        inside = any(map(scope.__contains__, NETWORKS))
        exact = not inside or any(map(sources.__contains__, EXACT_FILES))
        if "r,d->rd" not in scope:  # The gradient of a bias, which is only a sum.
            (geometry if exact else network).add(precision[0].name)
    assert network == {"DEFAULT"}
    assert geometry == ({"HIGHEST"} if has_geometry else set())


@pytest.fixture
def no_precision():
    """Unsets the matmul precision, as in a new process."""
    before = devices.matmul_precision()
    jax.config.update("jax_default_matmul_precision", None)
    yield
    jax.config.update("jax_default_matmul_precision", before)


def test_float32_trains_with_tf32(no_precision, finished_run, train, cli):
    cli(*train(finished_run))
    assert devices.matmul_precision() == "tensorfloat32"


def test_a_precision_that_the_user_has_set_stays(no_precision, finished_run, train, cli):
    jax.config.update("jax_default_matmul_precision", "highest")
    cli(*train(finished_run))
    assert devices.matmul_precision() == "highest"


def test_evaluate_uses_full_float32_also_on_an_accelerator(
    no_precision, finished_run, pairs, cli, monkeypatch
):
    monkeypatch.setattr(Target, "local", lambda: Target("tpu"))
    words = "evaluate", finished_run, f"--data={pairs}"
    loss = cli(*words)["loss"]
    assert devices.matmul_precision() == "highest"
    assert loss == cli(*words, "--dtype=float32")["loss"] != cli(*words, "--dtype=auto")["loss"]


# From jax-ml/jax#39103. jaxlib 0.10.2 gives 1071645696 for the last row.
REDUCTION = """
import sys, croco_jax, jax, jax.numpy as jnp
from croco_jax.models.compute import safe_compiler_options
from croco_jax.training import devices
{setup}
rows = jnp.zeros((32769, 3)).at[:, 0].set(jnp.arange(32769.0))
squares = jax.vmap(lambda row: jnp.sum((jnp.eye(3) @ row) ** 2))
print(float(jax.jit(squares, compiler_options={options})(rows)[-1]))
"""


@pytest.mark.parametrize(
    ("setup", "options"),
    [
        ("devices.configure()", None),
        ("croco_jax.load(sys.argv[1])", None),
        ("", "safe_compiler_options()"),
    ],
)
def test_cpu_reductions_are_right(finished_run, setup, options):
    # The manual of 0.4.0 told users to set this.
    flag = "--xla_cpu_experimental_ynn_fusion_type=-individual_convolution"
    environment = os.environ | {"XLA_FLAGS": flag, "JAX_PLATFORMS": "cpu"}
    script = REDUCTION.format(setup=setup, options=options)
    words = [sys.executable, "-c", script, finished_run]
    assert float(subprocess.check_output(words, env=environment)) == 2**30
