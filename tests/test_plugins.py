"""Plug-ins: finding them, their mistakes, and their tasks, heads and readers in the verbs."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import croco_jax
from croco_jax import plugins, tasks
from croco_jax.data.readers import flow
from croco_jax.errors import InputError
from croco_jax.localization.inputs import LocalizeInputs
from croco_jax.models import patches
from croco_jax.weights import checkpoints, model_files, tensor_files
from tests import helpers, labelled, manual, walks
from tests.helpers import assert_trees_equal, command, flags, make_config, to_torch

pytestmark = pytest.mark.usefixtures("forget_plugins")

TINY = {"steps": 2, "data.batch_size": 4, "task.image_size": (32, 32), "task.short_side": 32}
TINY |= {"model.encoder.width": 16, "model.encoder.depth": 1, "data.path": "rooms:1"}
LINEAR = TINY | {"model.head.kind": "linear"}
MLP = TINY | {"model.head.kind": "mlp", "model.head.options.hidden": 5}
SMALL_VIT = {f"model.encoder.{k}": v for k, v in {"width": 16, "depth": 1, "heads": 2}.items()}
SMALL_VIT |= {"model.head.kind": "linear"}
# Two tasks whose Flax module is their own: one around our encoder, and one with nothing of ours.
OWN_MODULES = """
import flax.linen as nn
import jax.numpy as jnp
import croco_jax
from my_task import LogDepth

class Around(nn.Module):
    encoder: nn.Module

    @nn.compact
    def __call__(self, images):
        steps = self.variable("fixed", "steps", lambda: jnp.array(3)).value
        level = nn.Dense(1, name="head")(self.encoder(images).mean(axis=1))
        return nn.Conv(1, (3, 3))(images) / steps + level[:, None, None]

class Wrapped(LogDepth):
    def make_module(self, model, compute):
        return Around(super().make_module(model, compute).encoder)

class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images):
        return nn.Conv(1, (1, 1), name="head")(nn.Conv(self.width, (3, 3), name="encoder")(images))

class Plain(LogDepth):
    def make_module(self, model, compute):
        return Net(model["width"])

croco_jax.register_task("wrapped", Wrapped)
croco_jax.register_task("plain", Plain)
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def exported(values, cli, suffix):
    """Exports a model with random weights, as `export` would a run's, and returns its variables."""
    values = json.loads(json.dumps(values))
    shapes = jax.eval_shape(tasks.build(values, tasks.Compute()).init, jax.random.key(0))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(
        lambda x: rng.normal(2 * (x.ndim == 0), 0.1, x.shape).astype(x.dtype), shapes
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "read_run", lambda _: checkpoints.SavedModel(values, variables))
        cli("export", "mine", f"--out=model{suffix}")
    return variables


@pytest.mark.parametrize(
    "argument", ["my_task.py", "my_task", "lib", "lib/", "lib.task", "lib/task.py", "hook:register"]
)
def test_a_plugin_is_a_file_a_module_a_package_or_a_function(cli, argument):
    write("lib/__init__.py", "from . import task")
    write("lib/task.py", Path("my_task.py").read_text())
    write("hook.py", "def register():\n    import my_task")
    twice = [f"--plugin={argument}"] * 2
    shown = cli("configs", *twice, "--config=log_depth.py", "--config.task.augment.mirror=0.25")
    assert shown["config"]["task"]["augment"]["mirror"] == 0.25
    assert pickle.loads(pickle.dumps(tasks.TASKS["log_depth"])) is tasks.TASKS["log_depth"]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import absent", "No module named 'absent'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def (", "SyntaxError"),
        ("croco_jax.register_task('depth', my_task.LogDepth)", "'depth' is built in"),
        ("croco_jax.register_task('log_depth', tasks.Depth)", "comes from my_task.py"),
        ("croco_jax.register_task(my_task.LogDepth, 'x')", "'x' is no subclass"),
        ("croco_jax.register_task('', my_task.LogDepth)", "the name must be a word"),
        ("croco_jax.register_task('x', tasks.Supervised)", "does not define blank_labels, ch"),
        ("croco_jax.register_head('x', dict)", "no subclass of flax"),
        ("croco_jax.register_head('x', tasks.heads.nn.Dense)", "needs the field `channels"),
        ("croco_jax.register_head('dpt', tasks.heads.heads.LinearHead)", "'dpt' is built in"),
        ("croco_jax.register_reader('x', dict)", "`kind` and `examples`"),
    ],
)
def test_a_mistake_is_shown_with_the_users_line(cli, line, shown):
    write("wrong.py", f"import croco_jax, my_task\nfrom croco_jax import tasks\n{line}\n")
    message = cli.refuses("configs", "--plugin=my_task.py", "--plugin=wrong.py")
    assert shown in message
    assert f"wrong.py, line 3: {line}" in message


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        ("absent.py", "no such file"),
        ("absent.task", "no such module"),
        ("mine", "without __init__.py"),
        ("mine/scene", "is no .py file"),
        ("json.py", "already has a module named json"),
        ("task.v2.py", "rename it"),
    ],
)
def test_a_plugin_that_cannot_be_found_is_named(cli, argument, shown):
    for name in ("json.py", "task.v2.py"):
        write(name, "")
    assert shown in cli.refuses("configs", f"--plugin={argument}")


def test_one_file_may_be_both_plugin_and_config(cli):
    write("whole.py", Path("my_task.py").read_text() + Path("log_depth.py").read_text())
    cli("configs", "--plugin=whole.py", "--config=whole.py")
    assert tasks.TASKS["log_depth"] is sys.modules["whole"].LogDepth


def test_a_plugin_may_not_start_the_devices():
    write("eager.py", "import jax.numpy\nMEAN = jax.numpy.zeros(3)")
    done = subprocess.run(command("configs", "--plugin=eager.py"), capture_output=True, text=True)
    assert (done.returncode, "Use NumPy" in done.stderr) == (2, True)


def test_a_broken_installed_plugin_is_named_and_stops_no_other(cli):
    manual.install_plugin("broken", "raise RuntimeError('oops')")
    manual.install_plugin("good", Path("my_task.py").read_text())
    cli("configs")
    assert "Left out the installed plug-in broken: RuntimeError: oops" in cli.stderr
    assert tasks.plugin_labels(make_config("log_depth.py", {})) == {"task": "good"}


def test_python_finds_an_installed_plugin_with_no_import():
    manual.install_plugin("good", Path("my_head.py").read_text())
    task = tasks.build(make_config("depth/tiny", MLP), tasks.Compute())
    assert task.module.head.hidden == 5


def test_a_heads_options_are_its_own_and_are_checked(cli):
    def head(changes, name="depth/tiny"):
        return tasks.build(make_config(name, changes), tasks.Compute()).module.head

    with pytest.raises(InputError, match=r"'mlp' is not one of dpt.*--plugin"):
        head({"model.head.kind": "mlp"})
    with pytest.raises(InputError, match="give its --plugin"):
        head(MLP)
    plugins.load(["my_head.py"])
    mlp = {"model.head.kind": "mlp"}
    assert (head(mlp).hidden, head(mlp).channels) == (128, 1)  # Not the recipe's `hidden`.
    assert head(mlp, "flow/tiny").channels > 1
    with pytest.raises(InputError, match=r"is it model\.head\.options\.hidden"):
        head(mlp | {"model.head.options.hiden": 3})
    values = make_config("depth/tiny", mlp)
    values["model"]["head"]["options"] = {"hidden": "many", "other": 1}
    with pytest.raises(InputError, match=r"(?s)options\.hidden='many'.*options\.other: unknown"):
        tasks.build(values, tasks.Compute())
    misplaced = flags(TINY | mlp | {"model.head.hidden": 3})
    assert "are in model.head.options" in cli.refuses("train", "--config=depth/tiny", *misplaced)


@pytest.mark.parametrize(
    ("recipe", "changes", "module"),
    [
        ("pretrain/tiny", {}, "CroCo"),
        ("pose/tiny", {}, "Downstream"),
        ("depth_hints/tiny", {"model.resnet.width": 4}, None),
        ("depth_hints/croco_b16", SMALL_VIT, "Monodepth"),
    ],
)
def test_a_subclass_of_any_task_keeps_our_names_in_an_export(cli, recipe, changes, module):
    values = make_config(recipe, changes)
    croco_jax.register_task("mine", type("Mine", (tasks.task_class(values),), {"__module__": "a"}))
    values["task"]["name"] = "mine"
    variables = exported(values, cli, ".safetensors")
    assert_trees_equal(model_files.read_model("model.safetensors").variables, variables)
    assert not any("flax/" in name for name in tensor_files.read(Path("model.safetensors")).tensors)
    if module:  # No PyTorch module runs a ResNet.
        assert type(croco_jax.torch.load("model.safetensors")).__name__ == module


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_plugin_head_is_exported_whole_and_refused_by_name(cli, forget_plugins, suffix):
    plugins.load(["my_head.py"])
    variables = exported(make_config("depth/tiny", MLP), cli, suffix)
    model = croco_jax.load(f"model{suffix}")
    assert_trees_equal(model.variables, variables)
    assert model.module.head.hidden == 5
    forget_plugins()
    with pytest.raises(InputError, match=r"the head 'mlp' of the plug-in my_head\.py"):
        croco_jax.load(f"model{suffix}")
    assert "my_head" not in sys.modules
    with pytest.raises(ValueError, match="the head 'mlp'"):
        croco_jax.torch.load(f"model{suffix}")
    bias = croco_jax.torch.load_backbone(f"model{suffix}").encoder.embed.bias.detach()
    np.testing.assert_array_equal(bias, variables["params"]["encoder"]["embed"]["bias"])


def test_pytorch_runs_a_plugin_task_with_one_of_our_heads(cli):
    plugins.load(["my_task.py"])
    exported(make_config("log_depth.py", LINEAR), cli, ".safetensors")
    model, images = croco_jax.load("model.safetensors"), helpers.random_batch(1)["first"]
    expected = jax.jit(model.module.apply)(model.variables, patches.normalize(images))
    raw = croco_jax.torch.load("model.safetensors")(to_torch(images))
    np.testing.assert_allclose(raw.detach().permute(0, 2, 3, 1), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "suffix"), [("wrapped", ".pth"), ("plain", ".safetensors")])
def test_a_tasks_own_module_is_exported_whole(cli, forget_plugins, name, suffix):
    write("own.py", OWN_MODULES)
    plugins.load(["own.py"])
    values = make_config("log_depth.py", LINEAR | {"task.name": name})
    values |= {"model": {"width": 3}} if name == "plain" else {}
    variables, file = exported(values, cli, suffix), Path(f"model{suffix}")
    model = croco_jax.load(file)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), model.variables, variables
    )
    assert model.predict("photo.jpg")["depth"].shape == (40, 48)
    assert ("enc_norm.weight" in tensor_files.read(file).tensors) == (name == "wrapped")
    with pytest.raises(ValueError, match=f"'{name}' has a Flax module of its own"):
        croco_jax.torch.load(file)
    forget_plugins()
    assert_trees_equal(model_files.read_model(file).variables, variables)
    if name == "plain":
        warm = flags(LINEAR | {"init_from": file})
        assert "plug-in's own network" in cli.refuses("train", "--config=depth/tiny", *warm)


def test_a_reader_of_examples_adds_a_layout_or_a_kind(cli, forget_plugins):
    assert "--plugin" in cli.refuses("pack", "mine", "--out=packed", "--kinds=flow")
    text = Path("my_readers.py").read_text()
    write("new_kind.py", text.replace('"flow"', '"drift"').replace('reader("', 'reader("new_'))
    both = "--plugin=my_readers.py", "--plugin=new_kind.py"
    assert cli("pack", *both, "mine", "--out=packed")["kinds"] == {"flow": 1, "drift": 1}
    Path("packed/packed.json").unlink()
    cli("pack", *both, "mine", "--out=packed")
    forget_plugins()
    for kind in ("flow", "drift"):
        [sample] = labelled.samples("packed", kind)
        np.testing.assert_array_equal(sample["first"], labelled.texture(0))
        assert sample[kind].shape == (40, 48, 2)


def test_a_layout_added_as_release_0_4_0_described_is_still_read(monkeypatch):
    def mine(folder):
        for m in folder.matches(r"motion\.flo"):
            yield flow._entry(folder, m[0], m["top"] + "before", m["top"] + "after", ("train",))

    monkeypatch.setitem(flow._LAYOUTS, "Mine", mine)
    assert len(labelled.samples("mine", "flow")) == 1


def test_a_reader_of_scenes_gives_what_our_own_layout_does(cli, pairs):
    cli("pairs", "--plugin=my_readers.py", "my_scans", "--out=pairs")
    ours, theirs = (
        [
            (r.first_index, r.second_index, r.overlap)
            for r in tasks.build(make_config(), tasks.Compute()).open(str(p))[:]
        ]
        for p in (pairs, "pairs")
    )
    assert len(ours) == 21
    np.testing.assert_allclose(theirs, ours, atol=0.01)  # Rounding may move a column of 128.
    samples = labelled.samples("my_scans", "depth")
    assert [np.nanmedian(sample["depth"]) for sample in samples] == [helpers.DISTANCE] * 7
    scene = LocalizeInputs(Path("my_scans/wall")).open(Path("frames"))
    assert (scene.layout, len(scene.consecutive())) == ("scan", 6)


WALK_READER = """
import croco_jax
from croco_jax.data.scene import View

class Walk:
    def recognizes(self, entries):
        return any(entry.name == "shots" for entry in entries)

    def views(self, folder):
        for n, path in enumerate(sorted(folder.glob("shots/*"))):
            yield View.of_file(path, f"shots/{path.name}", n, time=n / 2)

croco_jax.register_reader("walk", Walk)
"""


@pytest.mark.long
def test_scenes_without_depth_are_paired_and_localized(cli):
    write("walk_reader.py", WALK_READER)
    walks.save(Path("walk/shots"), [walks.image(walks.pose(step)) for step in range(6)])
    assert cli("pairs", "--plugin=walk_reader", "walk", "--out=pairs")["pairs"] > 0
    intrinsics = f"--intrinsics={','.join(map(str, walks.CAMERA))}"
    posed = cli("localize", "--plugin=walk_reader", "walk", "--out=poses", intrinsics)
    assert posed["sfm"] == 5


@pytest.mark.long
@pytest.mark.processes
def test_worker_processes_use_a_reader(cli, monkeypatch):
    monkeypatch.setattr("croco_jax.utils.host.cores", lambda: 2)
    monkeypatch.setattr("croco_jax.prepare.pack._EXAMPLES_PER_SHARD", 4)
    manual.write_own_scan(Path("my_scans/further"), [1 + 0.05 * n for n in range(7)])
    assert cli("pairs", "--plugin=my_readers.py", "my_scans", "--out=pairs")["pairs"] == 42
    assert cli("pack", "--plugin=my_readers.py", "my_scans", "--out=packed")["examples"] == 14


@pytest.mark.long
def test_a_run_needs_its_plugins_except_as_init_from(cli, forget_plugins):
    both = [f"--plugin=my_{name}.py" for name in ("task", "head", "readers")]
    scans = {"data.path": "my_scans", "data.workers": 1}
    cli("train", *both, "--config=log_depth.py", "--workdir=run", *flags(MLP | scans))
    scores = cli("evaluate", "run", "--data=my_scans@all")
    cli("export", "run", "--out=run.safetensors")
    assert cli("evaluate", "run.safetensors", "--data=my_scans@all")["rmse"] == scores["rmse"]
    forget_plugins()
    needs = "'log_depth' of the plug-in my_task.py and the head 'mlp' of the plug-in my_head.py"
    for model in ("run", "run.safetensors"):
        assert needs in cli.refuses("predict", model, "photo.jpg", "--out=results")
        warm = LINEAR | {"init_from": model, "freeze": "encoder"}
        cli("train", "--config=depth/tiny", f"--workdir=after_{model}", *flags(warm))
        assert needs in cli.stderr
        runs = (checkpoints.read_run(Path(run)) for run in ("run", f"after_{model}"))
        assert_trees_equal(*(run.variables["params"]["encoder"] for run in runs))


@pytest.mark.long
def test_a_task_with_a_network_of_its_own_trains_and_resumes(cli):
    write("own.py", OWN_MODULES)
    config = Path("log_depth.py").read_text()
    write("plain.py", config.replace("    return", "    config.model = dict(width=3)\n    return"))
    settings = {k: v for k, v in TINY.items() if "model" not in k} | {"task.name": "plain"}
    words = ["train", "--plugin=own.py", "--config=plain.py", *flags(settings)]
    cli(*words)
    assert cli(*words, "--config.steps=3", "--config.model.width=3")["step"] == 3
    cli("predict", "runs/plain", "photo.jpg", "--out=results")
    assert np.load("results/depth.npy").shape == (40, 48)


@pytest.mark.long
def test_a_task_that_only_a_config_defines_is_refused_loader_processes(cli):
    write("whole.py", Path("my_task.py").read_text() + Path("log_depth.py").read_text())
    message = cli.refuses("train", "--config=whole.py", *flags(LINEAR | {"data.workers": 1}))
    assert "at the top level of a --plugin" in message
