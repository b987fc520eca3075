"""Training Depth Hints by the command line."""

import shutil

import jax
import numpy as np
import pytest
import trimesh

import croco_jax
from croco_jax import config, tasks
from croco_jax.losses import depth_hints as losses_of_hints
from croco_jax.models import patches
from croco_jax.training import warm_start
from croco_jax.training.optimizer import make_schedule
from croco_jax.training.settings import TrainSettings
from tests import hosts, rigs
from tests.helpers import fetched, flags, losses, make_config, read_metrics, save

SMALL = {"task.image_size": (64, 64), "model.resnet.width": 4, "data.batch_size": 4, "log_every": 1}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """Writes two rigs that look at a wall 2 m away, and their hints."""
    from croco_jax.cli.main import main

    folder = tmp_path_factory.mktemp("footage")
    rigs.write_rig(folder / "rigs/narrow", "ros")
    rigs.write_rig(folder / "rigs/wide", baseline=0.2)
    main(["hints", str(folder / "rigs"), f"--out={folder / 'hints'}"])
    return {"data.path": folder / "rigs", "data.hints": folder / "hints"}


def train(workdir, changes, name="tiny"):
    return ["train", f"--config=depth_hints/{name}", f"--workdir={workdir}", *flags(changes)]


@pytest.mark.long
def test_two_rigs_learn_one_wall_in_metres(footage, cli, tmp_path):
    result = cli(
        *train(tmp_path / "run", SMALL | footage | {"steps": 150, "optimizer.learning_rate": 0.01})
    )
    assert 0 < result["hinted_share"] < 1
    photo, camera = tmp_path / "wall.png", rigs.rectification(0.063)[1][2][:, :3]
    save(photo, rigs.view(7, camera))
    written = cli("predict", tmp_path / "run", photo, f"--out={tmp_path / 'out'}")["files"]
    assert {path.rpartition("/")[2] for path in written} == {
        "depth.npy",
        "points.ply",
        "picture.png",
    }
    depth, cloud = np.load(tmp_path / "out/depth.npy"), trimesh.load(tmp_path / "out/points.ply")
    assert depth.shape == rigs.SIZE and np.median(depth) == pytest.approx(2, rel=0.1)
    np.testing.assert_allclose(cloud.vertices[:, 2], depth.ravel(), rtol=1e-6)
    np.testing.assert_array_equal(cloud.colors[:, :3], rigs.view(7, camera).reshape(-1, 3))

    narrower = croco_jax.load(tmp_path / "run").predict(
        rigs.view(7, camera)[:, 48:208], intrinsics=(camera[0, 0], camera[1, 1], 80, 96)
    )
    assert np.median(narrower["depth"]) == pytest.approx(2, rel=0.1)
    assert cli("evaluate", tmp_path / "run", f"--data={footage['data.path']}")["loss"] < 0.2
    assert "no true depth" in cli.stderr


@pytest.mark.parametrize("hints", ["fused", "random"])
def test_every_examples_hint_is_the_wall_and_explains_its_other_view(footage, hints):
    """It covers both sides, mirrored or not, read from a folder below that of the hints."""
    changes = {
        "task.image_size": (192, 256),
        "task.hints": hints,
        "task.unit": 0.8,
        "task.focal": 0.7,
    }
    task = tasks.build(make_config("depth_hints/tiny", changes), tasks.Compute())
    dataset = task.open(f"{footage['data.path']}/wide", hints=str(footage["data.hints"]))
    examples = [task.training_example(dataset[n % 2], np.random.default_rng(n)) for n in range(8)]
    batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
    assert len({(float(e["shift"]), float(e["camera"][2])) for e in examples}) == 4
    hint = batch["hint"][..., 0]
    assert np.median(hint[hint > 0]) * task.metres_for(dataset.frames[0].rig) == pytest.approx(
        2, rel=0.03
    )

    from croco_jax.geometry.reprojection import baseline_transform

    views = losses_of_hints.Views(
        batch["target"] / 255,
        batch["camera"],
        [(batch["other"] / 255, baseline_transform(batch["shift"]))],
        hint,
    )
    assert np.median(jax.jit(lambda: views.error(hint))(), axis=(1, 2)).max() < 0.03


@pytest.mark.long
def test_mono_and_stereo_is_the_same_on_four_devices(footage, cli, tmp_path):
    changes = (
        SMALL
        | footage
        | {
            "steps": 3,
            "task.frames": "mono_stereo",
            "checkpoint_every": 1,
            "optimizer.learning_rate": 1e-4,
        }
    )
    one, four = tmp_path / "one", tmp_path / "four"
    cli(*train(one, changes))
    shutil.copytree(one, four)
    for step in (2, 3):
        shutil.rmtree(four / f"checkpoints/{step}")
    hosts.finish(train(four, changes), devices=4)
    assert losses(four) == pytest.approx(losses(one), rel=1e-3)
    assert read_metrics(four)[-1]["hinted_share"] == pytest.approx(
        read_metrics(one)[-1]["hinted_share"], abs=1e-3
    )
    stats = [croco_jax.load(run).variables["batch_stats"] for run in (one, four)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), *stats)


@pytest.mark.long
def test_a_croco_encoder_trains_on_kitti_and_is_scored_on_its_lidar(
    real_data, finished_run, cli, tmp_path
):
    drive = real_data / "kitti_raw/2011_09_26/2011_09_26_drive_0001_sync"
    changes = {
        "steps": 1,
        "data.batch_size": 2,
        "data.path": drive,
        "init_from": finished_run,
        "task.hints": "random",
    }
    changes |= {
        "task.image_size": (32, 96),
        "model.head.widths": (4, 4, 4, 4),
        "model.head.features": 4,
    }
    cli(*train(tmp_path, changes, "croco_b16"))
    result = cli("evaluate", tmp_path, f"--data={drive}")
    assert result["examples"] == 5 and "Eigen" in result["protocol"]["crop"]
    # It has hardly left its start, at 2 units of 5.4 m.
    assert 0.2 < result["abs_rel"] < 0.6
    exported = cli("export", tmp_path, f"--out={tmp_path / 'model.safetensors'}")["file"]
    improved = cli(
        "evaluate",
        exported,
        f"--data={drive}",
        f"--config.task.improved_truth={real_data / 'kitti_depth'}",
    )
    assert improved["protocol"]["crop"] == "none" and improved["abs_rel"] != result["abs_rel"]
    # Its sky is kilometres away, and no prediction is beyond 80 m.
    assert cli("evaluate", exported, f"--data={real_data / 'FlyingThings3D'}")["rmse"] < 80


def test_kittis_constants_are_refused_for_another_rig(footage, cli, tmp_path):
    assert "not KITTI's" in cli.refuses(*train(tmp_path, footage | {"init_from": ""}, "r18"))


def test_a_warm_start_from_imagenet_gives_timms_features_also_in_the_pose_network(photo):
    import timm
    import torch

    name = config.resolve("depth_hints/mono_stereo_hr", [])["init_from"]
    fetched(name)
    values = make_config("depth_hints/mono_stereo_hr", {"task.image_size": (64, 64)})
    task, pretrained = (
        tasks.build(values, tasks.Compute()),
        warm_start.read_pretrained(values, None),
    )
    variables = warm_start.warm_start(
        pretrained, jax.eval_shape(task.init, jax.random.key(0)), values, ()
    )
    variables = {
        kind: {k: v for k, v in parts.items() if "encoder" in k}
        for kind, parts in variables.items()
    }
    image = np.asarray(patches.normalize(photo[None, :64, :64]))

    def both(net):
        return net.encoder(image)[-1], net.pose_encoder(np.tile(image, 2))[-1]

    with torch.no_grad():
        theirs = (
            timm.create_model(f"hf_hub:{name}", pretrained=True)
            .eval()
            .forward_features(torch.tensor(image).movedim(-1, 1))
        )
    for ours in jax.jit(lambda v: task.module.apply(v, method=both))(variables):
        np.testing.assert_allclose(ours, theirs.movedim(1, -1), atol=1e-3)


def test_the_learning_rate_falls_every_five_epochs():
    settings = TrainSettings.of(config.resolve("depth_hints/r18", []))
    schedule = make_schedule(settings.optimizer, 12, 20 * 3766)
    steps = [0, 5 * 3766 - 1, 5 * 3766, 10 * 3766, 20 * 3766 - 1]
    np.testing.assert_allclose(
        [schedule(n) for n in steps], [1e-4, 1e-4, 1e-5, 1e-6, 1e-7], rtol=1e-5
    )


@pytest.mark.parametrize("name", [n for n in config.names() if n.startswith("depth_hints/")])
def test_every_recipe_builds_and_only_kittis_have_its_constants(name):
    settings = tasks.build(
        TrainSettings.of(config.resolve(name, [])).model_dump(), tasks.Compute()
    ).settings
    assert settings.unit == (None if name.endswith(("own_rig", "tiny", "things")) else 5.4)


def test_a_run_resumes_after_its_hints_have_moved(footage, cli, tmp_path):
    changes = SMALL | footage | {"steps": 1}
    cli(*train(tmp_path / "run", changes))
    moved = shutil.copytree(footage["data.hints"], tmp_path / "moved")
    assert cli(*train(tmp_path / "run", changes | {"data.hints": moved}))["step"] == 1
    assert "has finished its 1 steps" in cli.stderr
