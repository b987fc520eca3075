import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.training import costs, sharding
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.recipe import Recipe
from croco_jax.training.settings import TrainSettings
from tests import hosts
from tests.helpers import SMALL, flags, make_config


@pytest.mark.parametrize(("name", "share"), [("pod_b16", 1), ("pod_l16", 1 / 16)])
@pytest.mark.long
def test_the_pod_recipes_lower_for_256_tpus_with_every_product_in_bfloat16(name, share):
    settings = TrainSettings.of(make_config(f"pretrain/{name}", {}))
    task = tasks.build(settings.model_dump(), tasks.Compute(jnp.bfloat16, remat=settings.remat))
    mesh = jax.sharding.AbstractMesh(sharding.mesh_shape(256, settings.fsdp), sharding.AXES)
    recipe = Recipe(settings, task, mesh, 1000)
    lower = jax.export.export(recipe.make_step(), platforms=["tpu"])
    exported = lower(recipe.state_shapes, recipe.batch_shapes)
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 256)
    operands = re.findall(
        r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\)", exported.mlir_module()
    )
    # Attention keeps its logits, and so their gradient, in float32; those have rank 4 or 5.
    matrices = [shape for pair in operands for shape in pair if shape.count("x") == 2]
    assert len(matrices) > 500
    assert all(shape.endswith("bf16") for shape in matrices)

    held = sum(
        np.prod(a.sharding.shard_shape(a.shape)) for a in jax.tree.leaves(recipe.state_shapes)
    )
    assert held / (3 * recipe.parameters) == pytest.approx(share, rel=0.03)
    assert recipe.schedule(100) == pytest.approx(1.5e-4 * 4096 / 256, rel=1e-3)


@pytest.mark.long
def test_a_plan_shows_what_fsdp_and_rematerialisation_save():
    sizes = {"model.encoder.width": 128, "model.encoder.depth": 4, "task.image_size": (64, 64)}
    sizes |= {"data.batch_size": 256, "steps": None, "epochs": 2}
    words = ["plan", "--config=pretrain/tiny", "--accelerator=v5litepod-16", "--examples=25600"]
    outputs = [
        hosts.finish([*words, *flags(SMALL | sizes | more)])
        for more in ({}, {"fsdp": 8, "remat": True})
    ]
    assert "These are estimates. The compiler was XLA:CPU" in outputs[0]
    plain, split = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert (plain["fits"], plain["dtype"], plain["hosts"], plain["steps"]) == (
        True,
        "bfloat16",
        4,
        200,
    )

    # Parameters and two moments, and sixteen pairs of images.
    expected = 12 * plain["parameters"] + 16 * 2 * 64 * 64 * 3
    assert plain["state_bytes_per_chip"] == pytest.approx(expected, rel=0.01)
    assert split["state_bytes_per_chip"] < 0.3 * expected
    working = [plan["bytes_per_chip"] - plan["state_bytes_per_chip"] for plan in (plain, split)]
    assert working[1] < 0.75 * working[0]
    assert list(plain["collectives"]) == ["all-reduce"]
    assert plain["collectives"]["all-reduce"]["bytes"] >= 4 * plain["parameters"]
    assert list(split["collectives"]) == ["all-gather", "all-reduce"]  # No activation moves.

    rate = 16 * 197e12 * 0.3 / plain["flops_per_example"]
    assert plain["examples_per_second_per_host"] == pytest.approx(rate / 4, rel=1e-3)
    assert plain["hours"] == pytest.approx(200 * 256 / rate / 3600, rel=1e-2)


def test_arithmetic_is_counted_as_pytorch_counts_it():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def ours(images, kernel, matrix):
        rows = jax.lax.conv(images, kernel, (1, 1), "VALID").reshape(2, -1, 6)
        return jax.lax.scan(lambda x, _: (x @ matrix, None), rows, length=3)[0]

    shapes = (2, 3, 8, 8), (5, 3, 3, 3), (6, 6)
    images, kernel, matrix = map(torch.ones, shapes)
    with FlopCounterMode(display=False) as counter:
        torch.conv2d(images, kernel).reshape(2, -1, 6) @ matrix @ matrix @ matrix
    traced = jax.make_jaxpr(jax.jit(ours))(*map(jnp.ones, shapes))
    assert costs.product_flops(traced.jaxpr) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "chips", "count"),
    [
        ("v4-8", 4, 1),
        ("v5p-128", 64, 16),
        ("V5e-8", 8, 1),
        ("v6e-256", 256, 64),
        ("h100-16", 16, 2),
    ],
)
def test_a_name_gives_chips_and_hosts(name, chips, count):
    assert (Accelerator.named(name).chips, Accelerator.named(name).hosts) == (chips, count)


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("--accelerator=v9-8", "must be one of v4-N"),
        ("--accelerator=v4-12", "multiple of 8"),
        ("--accelerator=h100-1000000", "at most"),
        ("--accelerator=v6e-32", "must be a multiple of the 32 devices"),
        ("--utilization=30", "at most 1"),
    ],
)
def test_a_bad_plan_is_refused(cli, flag, shown):
    assert shown in cli.refuses("plan", "--config=pretrain/tiny", "--accelerator=v4-8", flag)
