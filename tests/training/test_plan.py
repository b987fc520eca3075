"""`croco-jax plan`: the estimates, and the search for settings that fit."""

import json
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.training import costs, sharding
from croco_jax.training.loop import StepBuilder
from croco_jax.training.plan import CompiledStep, with_less_memory
from croco_jax.training.settings import TrainSettings
from tests import hosts
from tests.helpers import SMALL, flags, make_config


@pytest.mark.parametrize(("name", "share"), [("pod_b16", 1), ("pod_l16", 1 / 16)])
@pytest.mark.long
def test_the_pod_recipes_lower_for_256_tpus_with_every_product_in_bfloat16(name, share):
    settings = TrainSettings.of(make_config(f"pretrain/{name}", {}))
    task = tasks.build(settings.model_dump(), tasks.Compute(jnp.bfloat16, remat=settings.remat))
    mesh = jax.sharding.AbstractMesh(sharding.mesh_shape(256, settings.fsdp), sharding.AXES)
    builder = StepBuilder(settings, task, mesh, 1000)
    lower = jax.export.export(builder.make_step(), platforms=["tpu"])
    exported = lower(builder.state_shapes, builder.batch_shapes)
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 256)
    operands = re.findall(
        r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\)", exported.mlir_module()
    )
    # Attention keeps its logits, and so their gradient, in float32; those have rank 4 or 5.
    matrices = [shape for pair in operands for shape in pair if shape.count("x") == 2]
    assert len(matrices) > 500
    assert all(shape.endswith("bf16") for shape in matrices)

    held = sum(
        np.prod(a.sharding.shard_shape(a.shape)) for a in jax.tree.leaves(builder.state_shapes)
    )
    assert held / (3 * builder.parameters) == pytest.approx(share, rel=0.03)
    assert builder.schedule(100) == pytest.approx(1.5e-4 * 4096 / 256, rel=1e-3)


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
    # The blocks' forward pass is a third of their arithmetic, and its last products are not needed.
    assert split["flops_per_example"] == plain["flops_per_example"]
    assert 1.2 < split["hours"] / plain["hours"] < 4 / 3


def plan(accelerator, changes, name="pretrain/tiny"):
    output = hosts.finish(
        ["plan", f"--config={name}", f"--accelerator={accelerator}", *flags(changes)]
    )
    return json.loads(output.splitlines()[-1]), output


@pytest.mark.release
def test_a_plan_finds_flags_with_which_the_step_fits(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.0004")  # 34 MB.
    changes = SMALL | {"data.batch_size": 1024, "dtype": "float32"}
    result, output = plan("a100-2", changes)
    assert (result["fits"], result["peak_flops_per_chip"]) == (False, 156e12)
    assert ("extra [cuda]" in output) == result["compiler"].startswith("XLA:CPU")
    suggestion = result["suggestion"]
    assert " ".join(suggestion["flags"]) in output and not suggestion["changes_results"]

    suggested = dict(flag.removeprefix("--config.").split("=") for flag in suggestion["flags"])
    again, _ = plan("a100-2", changes | suggested)
    assert list(suggested) == ["optimizer.accumulate"]
    assert again["fits"] and again["bytes_per_chip"] == suggestion["bytes_per_chip"]


@pytest.mark.parametrize(
    ("additive", "parameters", "batch", "expected"),
    [
        (True, 1, 1024, [(False, 1, 4)]),
        (True, 1, 256, [(True, 1, 1)]),  # Micro-batches of 8 would be slow.
        (False, 1, 1024, [(True, 1, 1)]),  # Accumulation would change the results.
        (True, 5, 1024, [(False, 4, 1), (False, 4, 4)]),
        (False, 100, 16, [(False, 8, 1), (True, 8, 1), (True, 8, 2), None]),
    ],
)
def test_the_cheapest_of_fsdp_gradient_accumulation_and_remat_comes_first(
    monkeypatch, additive, parameters, batch, expected
):
    """There are 8 chips of 100 bytes. Activations take 250 bytes, and with remat 50."""
    settings, tried = TrainSettings.of(make_config(overrides={"data.batch_size": batch})), []
    monkeypatch.setattr(costs, "memory", lambda memory: memory)
    while settings:
        state = 16 * parameters / settings.fsdp
        working = (50 if settings.remat else 250) / settings.optimizer.accumulate
        if state + working <= 100:
            break
        mesh = jax.sharding.AbstractMesh(sharding.mesh_shape(8, settings.fsdp), sharding.AXES)
        task = SimpleNamespace(additive=additive)
        builder = SimpleNamespace(settings=settings, mesh=mesh, parameters=parameters, task=task)
        step = CompiledStep(builder, None, {"inputs": state, "working": working})
        settings = with_less_memory(step, 100)
        tried.append(settings and (settings.remat, settings.fsdp, settings.optimizer.accumulate))
    assert tried == expected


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
