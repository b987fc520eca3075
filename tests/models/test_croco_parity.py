"""CroCo's forward pass, completion loss, gradients and training against the official code's."""

import types

import jax
import numpy as np
import optax
import pytest

import croco_jax
from croco_jax import tasks
from croco_jax.models import patches, positions
from croco_jax.training import sharding, step
from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import name_tables, tensor_files
from tests import oracles
from tests.helpers import make_config

TINY = {
    "steps": 20,
    "data.batch_size": 2,
    "task.image_size": (96, 96),
    "model.encoder.width": 48,
    "model.encoder.depth": 2,
    "model.decoder.width": 32,
    "model.decoder.depth": 2,
    "optimizer.learning_rate": 3e-3,
    "optimizer.reference_batch_size": None,
    "optimizer.final_learning_rate": 1e-4,
    "optimizer.warmup_fraction": 5 / 20,
    "optimizer.cosine_span": 25 / 20,
}
VERSIONS = {
    "croco_tiny_v1": ("pretrain/croco_b16", {"model.encoder.heads": 3, "model.decoder.heads": 4}),
    "croco_tiny_v2": (
        "pretrain/croco_v2_b16_small",
        {"model.encoder.heads": 2, "model.decoder.heads": 2},
    ),
}


def load(manifest, grid):
    variables, unknown = name_tables.from_torch(
        oracles.state_dict(manifest), name_tables.croco(grid)
    )
    assert not unknown
    return variables


def batch_of(oracle, mask):
    return {"first": oracle["image1"], "second": oracle["image2"], "visible": oracles.visible(mask)}


@pytest.fixture(scope="module", params=VERSIONS)
def tiny(request):
    recipe, heads = VERSIONS[request.param]
    config, oracle = make_config(recipe, TINY | heads), oracles.Oracle(request.param)
    return types.SimpleNamespace(
        config=config,
        oracle=oracle,
        task=tasks.build(config, tasks.Compute()),
        variables=load(request.param, (6, 6)),
        batch=batch_of(oracle, oracle["mask"]),
    )


def test_forward_pass(tiny):
    @jax.jit
    def stages(variables, batch):
        first, second = (patches.normalize(batch[name]) for name in ("first", "second"))
        return tiny.task.module.apply(
            variables, first, second, batch["visible"], capture_intermediates=lambda *_: True
        )

    prediction, captured = stages(tiny.variables, tiny.batch)
    encoded = captured["intermediates"]["encoder"]["encode_views"][0]
    tiny.oracle.check("encoded1", encoded[0])
    tiny.oracle.check("encoded2", encoded[1])
    tiny.oracle.check("decoded", captured["intermediates"]["decoder"]["__call__"][0])
    tiny.oracle.check("prediction", prediction)


@pytest.mark.parametrize(
    ("target", "key"), [("standardized", "loss"), ("pixels", "loss_raw_pixels")]
)
def test_completion_loss(tiny, target, key):
    config = tiny.config | {"task": tiny.config["task"] | {"target": target}}
    loss = jax.jit(tasks.build(config, tasks.Compute()).loss)
    tiny.oracle.check(key, loss(tiny.variables, tiny.batch, jax.random.key(0))[0])


def test_gradients(tiny):
    gradients = jax.jit(step.gradients, static_argnums=0)
    _, _, grads = gradients(tiny.task, tiny.variables, tiny.batch, jax.random.key(0))
    named = name_tables.to_torch({"params": grads}, name_tables.croco((6, 6)))
    keys = [key for key in tiny.oracle.arrays if key.startswith("grad/")]
    assert len(keys) == 9
    for key in keys:
        tiny.oracle.check(key, named[key.removeprefix("grad/")])
    tiny.oracle.check("grad_norm", optax.tree.norm(grads))


@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.release)])
def test_twenty_training_steps_with_and_without_gradient_accumulation(tiny, accumulate):
    settings = TrainSettings.checked(tiny.config, "")
    schedule = make_schedule(settings.optimizer, 2, 20)
    optimizer = make_optimizer(settings.optimizer, schedule)
    mesh = jax.sharding.Mesh([jax.devices()[:1]], sharding.AXES)
    train_step = step.make_step(tiny.task, optimizer, mesh, 0, accumulate)
    state = jax.device_put(step.initial_state(tiny.variables, optimizer), sharding.replicated(mesh))
    losses = []
    for mask in tiny.oracle["train/masks"]:
        state, scalars = train_step(state, batch_of(tiny.oracle, mask))
        losses.append(scalars["loss"])

    tiny.oracle.check("train/lr", schedule(np.arange(20)))
    tiny.oracle.check("train/loss", np.array(losses))
    final = name_tables.to_torch(state.variables, name_tables.croco((6, 6)))
    for name in ("mask_token", "enc_norm.weight", "decoder_embed.weight"):
        tiny.oracle.check(f"train/final/{name}", final[name])
    predicted = jax.jit(tiny.task.forward)(state.variables, tiny.batch)["patches"]
    tiny.oracle.check("train/final_prediction", predicted[:, :, ::8])


def test_sine_cosine_table():
    theirs = oracles.Oracle("croco_released")["fixed/enc_pos_embed"]
    np.testing.assert_allclose(
        positions.sine_cosine_table(768, (14, 14)).reshape(196, -1), theirs, atol=1e-6
    )


@pytest.mark.parametrize(
    ("manifest", "recipe", "parameters"),
    [
        pytest.param("croco_v1_vitb_small", "croco_b16", 120_076_288, marks=pytest.mark.release),
        pytest.param(
            "croco_v2_vitb_small", "croco_v2_b16_small", 120_076_288, marks=pytest.mark.long
        ),
        pytest.param(
            "croco_v2_vitb_base", "croco_v2_b16_base", 200_269_824, marks=pytest.mark.long
        ),
        pytest.param(
            "croco_v2_vitl_base", "croco_v2_l16_base", 417_918_720, marks=pytest.mark.long
        ),
    ],
)
def test_released_sizes(manifest, recipe, parameters, tmp_path):
    """Each is read in its release's layout: v1's states nothing, v2's have `croco_kwargs`."""
    oracle, path = oracles.Oracle("croco_released"), tmp_path / "model.pth"
    extras = {"croco_kwargs": oracles.kwargs(manifest)} if "v2" in manifest else {}
    tensor_files.write(path, tensor_files.TensorFile(oracles.state_dict(manifest), extras))
    model = croco_jax.load(path)
    path.unlink()
    assert sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"])) == parameters
    assert (
        model.module == tasks.build(make_config(f"pretrain/{recipe}", {}), tasks.Compute()).module
    )

    outputs = model.predict(oracle["image1"], oracle["image2"], hidden=oracle["mask"])
    oracle.check(f"{manifest}/prediction", outputs["patches"][:, :, ::7])
    oracle.check(f"{manifest}/loss", outputs["loss"][0])
    encoded = model.features(oracle["image2"]).reshape(1, 196, -1)
    oracle.check(f"{manifest}/encoded2", encoded[:, ::3, ::8])


def test_the_v1_recipe_has_the_official_schedule():
    settings = TrainSettings.checked(make_config("pretrain/croco_b16", {}), "")
    epoch = 1_821_391 // 256
    assert settings.total_steps(1_821_391) == 400 * epoch
    schedule = make_schedule(settings.optimizer, 512, 400 * epoch)
    theirs = optax.warmup_cosine_decay_schedule(0, 3e-4, 40 * epoch, 800 * epoch)
    steps = np.arange(0, 400 * epoch, 9973)
    np.testing.assert_allclose(schedule(steps), theirs(steps), rtol=1e-4)
