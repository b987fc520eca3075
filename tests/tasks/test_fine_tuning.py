"""Every task by the command line: train, evaluate, predict and export."""

import json
import re
import shutil

import jax
import numpy as np
import PIL.Image
import pytest

import croco_jax
from croco_jax import config, tasks
from croco_jax.formats import flow
from croco_jax.training import sharding
from croco_jax.training.loop import StepBuilder
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints
from tests import hosts
from tests.helpers import (
    DINOV2,
    assert_trees_equal,
    fetched,
    flags,
    losses,
    make_config,
    save,
    write_seven_scenes,
)
from tests.labelled import texture, write_chairs, write_classes

BRIEF = {"steps": 2, "data.batch_size": 4, "task.image_size": (32, 32), "log_every": 1}
# Each task's main score, and the name and shape of its result for a 45x70 image.
TASKS = {
    "flow": ("epe", "flow", (45, 70, 2)),
    "stereo": ("epe", "disparity", (45, 70)),
    "pose": ("median_rotation_deg", "second_from_first", (4, 4)),
    "pointmap": ("point_error", "points", (45, 70, 3)),
    "depth": ("delta1", "depth", (45, 70)),
    "segmentation": ("miou", "labels", (45, 70)),
    "taskonomy": ("l1_x1000", "normal", (45, 70, 3)),
    "probe": ("top1", "probabilities", (3,)),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    wall = write_seven_scenes(folder / "wall", 2 + np.arange(15) * 0.03)
    paths = {"flow": write_chairs(folder / "chairs"), "pose": wall, "pointmap": wall, "depth": wall}
    return dict.fromkeys(TASKS, "rooms:1") | paths | {"probe": write_classes(folder / "photos")}


@pytest.fixture(scope="module")
def unseen(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    chairs = write_chairs(folder / "chairs", count=4)
    for path in chairs.glob("data/0000[123]_*"):
        path.unlink()
    save(folder / "photos/dog/0.jpg", texture(99))
    rooms = {name: "rooms:1-1" for name, path in data.items() if path == "rooms:1"}
    return data | rooms | {"flow": chairs, "probe": folder / "photos"}


@pytest.fixture
def fine_tune(data, finished_run):
    """Gives the command that fine-tunes the small completion model, at that model's sizes."""

    def arguments(name, workdir, changes=None):
        settings = BRIEF | {"init_from": finished_run, "data.path": data[name]}
        settings |= {} if name == "segmentation" else {"task.short_side": 32}
        return [
            "train",
            f"--config={name}/tiny",
            f"--workdir={workdir}",
            *flags(settings | (changes or {})),
        ]

    return arguments


def numbers(result):
    return {name: value for name, value in result.items() if isinstance(value, float)}


SLOW = {"depth": pytest.mark.release, "pointmap": pytest.mark.long}


@pytest.mark.parametrize("name", [pytest.param(n, marks=SLOW.get(n, ())) for n in TASKS])
def test_a_task_from_end_to_end(name, fine_tune, data, unseen, cli, tmp_path, finished_run):
    (score, field, shape), run = TASKS[name], tmp_path / "run"
    result = cli(*fine_tune(name, run, {"data.validation_path": unseen[name]}))
    new = "decoder/spare_mask_token, descriptor_head, head" if name == "pointmap" else "head"
    assert "loaded:   " in cli.stderr and f"left new: {new}" in cli.stderr
    assert np.isfinite(result[f"validation/{score}"])
    assert PIL.Image.open(result["picture"]).width > 150

    retrieval = [f"--config.task.retrieval={finished_run}"] if name == "pose" else []
    by_four, by_seven = (
        cli("evaluate", run, f"--data={data[name]}", f"--batch_size={n}", *retrieval)
        for n in (4, 7)
    )
    assert numbers(by_four) == pytest.approx(numbers(by_seven), rel=1e-4, abs=1e-6)
    assert score in by_four and {"size", "crop", "scaling"} <= by_four["protocol"].keys()
    held_out = name in ("pose", "pointmap", "depth")
    assert (by_four["split"], by_four["trained_on"]) == (
        "test" if held_out else "all",
        not held_out,
    )
    assert ("best_step" in result) != held_out  # A test split chooses nothing.

    photos = [tmp_path / "a.png"]
    if name in ("flow", "stereo", "pose", "pointmap"):
        photos.append(tmp_path / "b.png")
    for seed, photo in enumerate(photos):
        save(photo, texture(seed, (45, 70)))
    written = cli("predict", run, *photos, f"--out={tmp_path / 'out'}")["files"]
    assert str(tmp_path / "out/picture.png") in written
    predicted = np.load(tmp_path / "out" / f"{field}.npy")
    assert predicted.shape == shape
    if name == "flow":
        np.testing.assert_array_equal(flow.read_flow(tmp_path / "out/flow.flo"), predicted)
    if name != "pointmap":  # It takes one photo or two.
        wrong = *[photos[0]] * (3 - len(photos)), f"--out={tmp_path / 'out'}"
        assert "this model takes" in cli.refuses("predict", run, *wrong)

    exported = cli("export", run, f"--out={tmp_path / 'model.safetensors'}")["file"]
    model = croco_jax.load(exported)
    assert_trees_equal(model.variables, checkpoints.read_run(run).variables)
    np.testing.assert_array_equal(model.predict(*photos)[field], predicted)


@pytest.mark.long
def test_devices_loader_processes_and_a_resume_change_nothing(fine_tune, data, cli, tmp_path):
    """The run has drop path, and a loss that depends on the whole batch."""
    changes = {
        "steps": 4,
        "model.drop_path": 0.3,
        "model.encoder.depth": 2,
        "model.encoder.width": 16,
        "init_from": None,
    }
    changes |= {"optimizer.layer_decay": 0.5, "checkpoint_every": 2}
    one, four = tmp_path / "one", tmp_path / "four"
    cli(*fine_tune("depth", one, changes))
    shutil.copytree(one, four)
    shutil.rmtree(four / "checkpoints/4")
    assert "optimizer.accumulate: was '1', now '2'" in cli.refuses(
        *fine_tune("depth", four, changes | {"optimizer.accumulate": 2})
    )
    assert "Resuming at step 2" in hosts.finish(
        fine_tune("depth", four, changes | {"data.workers": 1, "fsdp": 2}), devices=4
    )
    assert losses(four) == pytest.approx(losses(one), rel=1e-4)


@pytest.mark.long
def test_two_hosts_score_tiles_as_one_does(cli, data, tmp_path, real_data):
    from tests.oracles import FOLDER

    shutil.copytree(real_data / "MiddEval3/trainingQ/ArtL", tmp_path / "ArtL")
    evaluate = (
        "evaluate",
        FOLDER / "croco_stereo_narrow.pth",
        f"--data={tmp_path}",
        "--config.task.test_overlap=0",
    )
    ours = cli(*evaluate)
    theirs = next(
        line for line in hosts.finish(evaluate, hosts=2).splitlines() if line.startswith("{")
    )
    assert numbers(json.loads(theirs)) == pytest.approx(numbers(ours), rel=1e-4)

    model, scene = croco_jax.load(evaluate[1]), tmp_path / "ArtL"
    predicted = model.predict(scene / "im0.png", scene / "im1.png", overlap=0)["disparity"]
    ground_truth = flow.read_disparity(scene / "disp0GT.pfm")[..., 0]
    assert ours["epe"] == pytest.approx(np.nanmean(np.abs(predicted - ground_truth)), rel=1e-4)


def test_pose_takes_intrinsics_and_needs_frames_to_localise_against(fine_tune, data, cli, tmp_path):
    cli(*fine_tune("pose", tmp_path))
    model, first, second = croco_jax.load(tmp_path), texture(0, (96, 128)), texture(1, (96, 128))
    whole = model.predict(first, second, intrinsics=(60, 60, 63.5, 47.5))["second_from_first"]
    # The same camera with a smaller sensor, of which the model sees no less.
    cropped = model.predict(first[:, 16:112], second[:, 16:112], intrinsics=(60, 60, 47.5, 47.5))
    np.testing.assert_allclose(
        cropped["second_from_first"], whole, atol=np.abs(whole - np.eye(4)).max() / 100
    )
    with pytest.raises(ValueError, match="resized"):
        model.predict(first, second, intrinsics=(600, 600, 320, 240))
    with pytest.raises(ValueError, match="would span 7 degrees"):
        model.predict(first, second, intrinsics=(1000, 1000, 63.5, 47.5))
    with pytest.raises(ValueError, match="no option"):
        model.predict(first, second, overlap=0.5)
    assert "protocol=pairs" in cli.refuses(
        "evaluate", tmp_path, f"--data={data['pose']}", "--split=all"
    )
    assert "unknown key" in cli.refuses(
        "evaluate", tmp_path, f"--data={data['pose']}", "--config.task.gap=3"
    )


@pytest.mark.long
def test_dinov2_retrieves_the_same_place(real_data):
    from croco_jax.geometry import rigid
    from croco_jax.tasks import pose
    from tests.labelled import opened

    frames = opened(real_data / "7scenes", "depth")
    entries = [e._replace(splits=("train",)) for e in frames.entries[:160:10]]
    frames.entries = frames.entries[1:160:40]
    frames.collection = frames.collection._replace(entries=entries)
    pairs = pose.retrieve_pairs(frames, str(fetched(DINOV2)))
    for record in pairs[:]:
        metres, degrees = rigid.distance_and_angle(np.eye(4), record.load()["second_from_first"])
        assert metres < 0.1 and degrees < 6


@pytest.mark.long
def test_a_probe_of_dinov2_tells_real_places_apart(real_data, cli, tmp_path):
    fetched(DINOV2)
    places = {
        "kitchen": "7scenes/*/*/*.jpg",
        "street": "kitti_raw/*/*0013_sync/image_02/data/*.jpg",
        "suburb": "kitti_odometry/sequences/00/image_0/*.png",
    }
    for name, pattern in places.items():
        found = sorted(real_data.glob(pattern))
        for split, some in (("train", found[: len(found) // 2 : 4]), ("test", found[-12::3])):
            (tmp_path / "photos" / split / name).mkdir(parents=True)
            for photo in some[:8]:
                (tmp_path / "photos" / split / name / photo.name).symlink_to(photo)
    changes = {
        "steps": 20,
        "data.batch_size": 8,
        "task.image_size": (56, 56),
        "task.short_side": 64,
        "optimizer.learning_rate": 0.01,
    }
    cli(
        "train",
        "--config=probe/tiny",
        f"--workdir={tmp_path / 'run'}",
        *flags(changes | {"data.path": tmp_path / "photos"}),
    )
    # Without the first class, so that the others' numbers would shift.
    shutil.rmtree(tmp_path / "photos/test/kitchen")
    assert cli("evaluate", tmp_path / "run", f"--data={tmp_path / 'photos/test'}")["top1"] == 1
    trained, given = (
        croco_jax.load(m).variables["params"]["encoder"]["block_3"]
        for m in (tmp_path / "run", DINOV2)
    )
    assert_trees_equal(trained, given)


@pytest.mark.long
def test_the_tiny_flow_model_learns_the_real_capture(real_data, cli, tmp_path):
    changes = {"steps": 500, "data.path": real_data / "7scenes"}
    cli("train", "--config=flow/tiny", f"--workdir={tmp_path}", *flags(changes))
    result = cli("evaluate", tmp_path, f"--data={real_data / '7scenes'}")
    assert result["epe"] < 0.85 * result["epe_of_zero"]


PAPER = [n for n in config.names() if n.split("/")[0] in TASKS and not n.endswith("/tiny")]


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_recipes_lower_for_tpus_in_bfloat16(name):
    """Each stack is cut to one block; `benchmarks/recipes.py` steps the whole models."""
    values = make_config(name, {"data.batch_size": 8})
    for stack in filter(None, (values["model"]["encoder"], values["model"]["decoder"])):
        stack["depth"] = 1
    task = tasks.build(values, tasks.Compute("bfloat16"))
    builder = StepBuilder(TrainSettings.of(values), task, sharding.make_mesh(), 100)
    traced = builder.make_step().trace(builder.state_shapes, builder.batch_shapes)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    # The products of the encoder's MLP are those with its hidden width.
    hidden = f"{int(values['model']['encoder']['width'] * values['model']['mlp_ratio'])}"
    products = re.findall(r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\)", program)
    operands = [shape.split("x") for pair in products for shape in pair]
    assert {shape[-1] for shape in operands if hidden in shape} == {"bf16"}
    assert jax.tree.structure(traced.out_info[0]) == jax.tree.structure(builder.state_shapes)
