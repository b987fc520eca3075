"""Depth Hints against the official code's outputs."""

import jax
import numpy as np
import pytest
import torch

import croco_jax
from croco_jax import tasks
from croco_jax.geometry import reprojection, sampling
from croco_jax.losses import depth_hints as losses
from croco_jax.losses import photometric
from croco_jax.matching import sgm
from croco_jax.metrics import eigen
from croco_jax.models import monodepth, patches
from croco_jax.models.resampling import bilinear
from tests import oracles
from tests.helpers import assert_trees_equal, make_config

LOSS, NETWORKS, EVAL, SGM = (
    oracles.Oracle(f"depth_{n}") for n in ("loss", "networks", "eval", "sgm")
)
CAMERA = LOSS["K"][:, [0, 1, 0, 1], [0, 1, 2, 2]]
COLOR = {name: (LOSS[f"color/{name}"] / 255).astype(np.float32) for name in ("0", "s", "-1", "1")}
DISPARITIES = [LOSS[f"disp/{scale}"] for scale in range(4)]
POSES = {n: np.hstack([LOSS[f"axisangle/{n}"], LOSS[f"translation/{n}"]]) for n in ("-1", "1")}
STEREO = LOSS["stereo_T"][:, 0, 3]


def depth_of(disparity):
    return 1 / (0.01 + 9.99 * bilinear(disparity, (64, 96))[..., 0])


def views_of(poses):
    sources = [(COLOR["s"], reprojection.baseline_transform(STEREO))]
    sources += [
        (COLOR[n], reprojection.pose_from_axis_angle(p, n == "-1"))
        for n, p in sorted(poses.items())
    ]
    return losses.Views(COLOR["0"], CAMERA, sources, LOSS["depth_hint"][..., 0])


def test_warping_ssim_and_the_photometric_error():
    @jax.jit
    def parts():
        views, depth = views_of(POSES), depth_of(DISPARITIES[0])
        arrays = {
            "depth": depth_of(DISPARITIES[2])[..., None],
            "ssim": photometric.dissimilarity(COLOR["s"], COLOR["0"]),
        }
        for name, (image, motion) in zip(("s", "-1"), views.sources, strict=False):
            arrays[f"warped/{name}"] = reprojection.sample(
                image, *reprojection.project(depth, CAMERA, motion)
            )
        errors = {
            "identity": photometric.error(COLOR["s"], COLOR["0"]),
            "warped": views.error(depth, slice(1)),
            "hint": views.error(views.hint, slice(1)),
        }
        return arrays | {f"error_{name}": x[..., None] for name, x in errors.items()}, views.sources

    arrays, sources = parts()
    for name, array in arrays.items():
        LOSS.check(f"parts/{name}", array)
    for name, (_, motion) in zip(("-1", "1"), sources[1:], strict=True):
        np.testing.assert_allclose(motion, LOSS[f"parts/T/{name}"][:, :3], atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        "stereo",
        "stereo_hints",
        pytest.param("mono_stereo", marks=pytest.mark.long),
        "mono_stereo_hints",
    ],
)
def test_the_hint_and_smoothness_losses_their_masks_and_their_gradients(case):
    pyramid = [COLOR["0"], *(LOSS[f"pyramid/{scale}"] / 255 for scale in (1, 2, 3))]

    def loss(disparities, poses):
        rule = "selective" if "hints" in case else "none"
        terms = losses.terms(views_of(poses), list(map(depth_of, disparities)), rule)
        smoothness = [
            photometric.smoothness_loss(d[..., 0], image).mean()
            for d, image in zip(disparities, pyramid, strict=True)
        ]
        totals = [
            a.mean() + b.mean() + 1e-3 * r / 2**n
            for n, ((a, b), r) in enumerate(zip(terms, smoothness, strict=True))
        ]
        return sum(totals) / 4, (totals, terms, smoothness)

    (total, (totals, terms, smoothness)), (disparity_grads, pose_grads) = jax.jit(
        jax.value_and_grad(loss, (0, 1), has_aux=True)
    )(DISPARITIES, POSES if "mono" in case else {})
    LOSS.check(f"{case}/loss", total)
    LOSS.check(f"{case}/scale_loss", totals)
    LOSS.check("parts/smoothness", smoothness)
    names = ["reprojection", "hint"] if "hints" in case else ["reprojection"]
    for n, name in enumerate(names):
        np.testing.assert_array_equal([both[n].mask for both in terms], LOSS[f"{case}/{name}_mask"])
        LOSS.check(f"{case}/{name}_loss", [both[n].mean() for both in terms])
    for scale, gradient in enumerate(disparity_grads):
        LOSS.check(f"{case}/grad_disp/{scale}", gradient)
    for name, gradient in pose_grads.items():
        LOSS.check(f"{case}/grad_axisangle/{name}", gradient[:, :3])
        LOSS.check(f"{case}/grad_translation/{name}", gradient[:, 3:])


class Fixed:
    """Stands in for the networks, with the oracle's outputs."""

    def __init__(self, extra=()):
        self.motions = iter(POSES.values())
        self.outputs = [
            np.concatenate([np.log(d / (1 - d)), *(0 * d + float(x) for x in extra)], -1)
            for d in DISPARITIES
        ]

    def apply(self, variables, batch, method, **options):
        return method(self, batch), {}

    def __call__(self, images):
        return self.outputs

    def motion(self, earlier, later):
        return next(self.motions)


def task_loss(changes, progress=0.0, extra=()):
    task = tasks.build(
        make_config("depth_hints/r18", {"task.image_size": (64, 96)} | changes), tasks.Compute()
    )
    task.module, frames = Fixed(extra), np.stack([LOSS["color/-1"], LOSS["color/1"]], axis=1)
    batch = {
        "first": LOSS["color/0"],
        "target": LOSS["color/0"],
        "other": LOSS["color/s"],
        "hint": LOSS["depth_hint"],
    }
    batch |= {
        "camera": CAMERA,
        "shift": STEREO,
        "neighbours": frames,
        "neighbour_inputs": frames,
        "progress": np.full(2, progress),
    }
    loss, state = jax.jit(lambda batch: task.loss({}, batch, None))(batch)
    return float(loss), state["logged"]


def test_the_task_gives_the_official_total_loss():
    """The task's smoothness loss halves images by averaging, and the official one by Lanczos."""
    loss, logged = task_loss({"task.frames": "mono_stereo", "task.smoothness": 1e-3})
    assert loss == pytest.approx(LOSS["mono_stereo_hints/loss"], rel=1e-4)
    assert logged["hinted_share"] == pytest.approx(LOSS["mono_stereo_hints/hint_mask"][0].mean())


def test_the_baselines_by_their_formulas():
    hint, photometric_loss = LOSS["depth_hint"][..., 0], LOSS["stereo/reprojection_loss"].mean()
    errors = np.abs([(np.asarray(depth_of(d)) - hint)[hint > 0] for d in DISPARITIES])
    proxy, knees = np.log1p(errors).mean(), 0.2 * errors.max(axis=1, keepdims=True)
    berhu = np.maximum(errors, (errors > knees) * (errors**2 + knees**2) / (2 * knees)).mean()
    cases = [
        ({"task.hint_loss": "proxy"}, {}, proxy),
        ({"task.hint_loss": "proxy", "task.distance": "l1"}, {}, errors.mean()),
        ({"task.hint_loss": "proxy", "task.distance": "l2"}, {}, np.square(errors).mean()),
        ({"task.hint_loss": "proxy", "task.distance": "berhu"}, {}, berhu),
        ({"task.hint_loss": "sum"}, {}, photometric_loss + proxy),
        ({"task.hint_loss": "proxy_first"}, {"progress": 0.49}, proxy),
        ({"task.hint_loss": "proxy_first"}, {"progress": 0.5}, photometric_loss),
        # These outputs mean sigmas of e and 1.
        (
            {"task.hint_loss": "uncertain"},
            {"extra": (3 * np.log(2), 0)},
            photometric_loss / np.e + 1 + proxy,
        ),
    ]
    for changes, options, value in cases:
        assert task_loss(changes, **options)[0] == pytest.approx(value, rel=1e-4), changes


@pytest.mark.parametrize("side", [0, 1])
def test_sgm_and_its_fusion(side):
    import cv2

    target, other = [SGM["left"], SGM["right"]][:: -1 if side else 1]
    candidates = SGM["candidates"][side].clip(0).astype(np.float32) / 16
    np.testing.assert_array_equal(candidates[4:8], candidates[8:])
    fused = sgm.fuse(target, other, side, candidates[:8])
    if cv2.__version__.startswith("5.1"):
        np.testing.assert_array_equal(
            sgm.fused_hint(target, other, side, (64, 96, 128, 160)), fused
        )
    theirs = SGM["fused"][side]
    compared = SGM["decided"][side] & (theirs > 0)
    np.testing.assert_allclose(0.58 * 288 * 0.1 / fused[compared], theirs[compared], rtol=1e-5)
    np.testing.assert_array_equal(fused > 0, candidates.any(axis=0))
    assert (fused[theirs == 0] > 0).any()


def test_the_eigen_protocol():
    for name, median in (("stereo", False), ("mono", True)):
        rows = []
        for inverse, truth in zip(EVAL["pred_disp"], EVAL["gt_depth"], strict=True):
            depth = 5.4 / sampling.resize_map(inverse, truth.shape)
            rows.append(
                list(eigen.scores(depth, eigen.crop_ground_truth(truth, 80), 80, median).values())
            )
        EVAL.check(f"metrics_{name}", rows)
    EVAL.check("post_processed", eigen.post_process(EVAL["pred_disp"], EVAL["flipped_disp"]))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("resnet18", marks=pytest.mark.release),
        pytest.param("resnet50", marks=pytest.mark.long),
    ],
)
def test_an_official_folder_loads_computes_and_exports(name, tmp_path, cli):
    (folder := tmp_path / "weights_19").mkdir()
    states = {}
    for file in ("encoder", "depth", "pose_encoder", "pose"):
        states[file] = {
            k: torch.from_numpy(v) for k, v in oracles.state_dict(f"depth_{name}_{file}").items()
        }
        plain = {"height": 64, "width": 96, "use_stereo": True} if file == "encoder" else {}
        torch.save(states[file] | plain, folder / f"{file}.pth")
    model = croco_jax.load(folder)
    image, following = (patches.normalize(NETWORKS[key]) for key in ("image", "next_image"))

    def everything(net):
        return (
            net.encoder((NETWORKS["image"] / 255 - 0.45) / 0.225),
            net(image),
            net.motion(image, following),
        )

    features, outputs, motion = jax.jit(lambda v: model.module.apply(v, method=everything))(
        model.variables
    )
    for n, x in enumerate(features):
        NETWORKS.check(f"{name}/features/{n}", x[..., ::16])
    for n, x in enumerate(outputs):
        NETWORKS.check(f"{name}/disp/{n}", jax.nn.sigmoid(x))
    NETWORKS.check(f"{name}/axisangle", motion.reshape(2, 2, 1, 6)[..., :3])
    NETWORKS.check(f"{name}/translation", motion.reshape(2, 2, 1, 6)[..., 3:])

    cli("export", folder, f"--out={tmp_path / 'one.safetensors'}")
    cli("export", tmp_path / "one.safetensors", f"--out={tmp_path / 'again'}")
    for file, theirs in states.items():
        ours = torch.load(tmp_path / "again" / f"{file}.pth")
        if file == "encoder":
            assert [ours.pop(key) for key in ("height", "width", "use_stereo")] == [64, 96, True]
        unused = {k: torch.zeros_like(v) for k, v in theirs.items() if ".fc." in k}
        torch.testing.assert_close(ours, theirs | unused, rtol=0, atol=0)
    if name == "resnet50":
        return
    assert_trees_equal(croco_jax.load(tmp_path / "again").variables, model.variables)
    cli("export", folder, f"--out={tmp_path / 'again'}")
    for name in ("pose.pth", "pose_encoder.pth"):
        (folder / name).unlink()
    cli("export", folder, out := f"--out={tmp_path / 'stereo'}")
    (tmp_path / "stereo" / "pose.pth").write_text("mine")
    assert "'pose.pth' that this command did not write" in cli.refuses("export", folder, out)
    assert "give its folder" in cli.refuses(
        "export", folder / "encoder.pth", f"--out={tmp_path / 'x.pth'}"
    )

    depth = model.predict(NETWORKS["image"])["depth"]
    np.testing.assert_allclose(depth, 5.4 / monodepth.inverse_depth(outputs[0][..., 0]), rtol=1e-5)
    predict = jax.jit(lambda batch: model.task.forward(model.variables, batch))
    NETWORKS.check(
        "resnet18/post_processed",
        model.task.inverse_depths(lambda b: jax.device_get(predict(b)), NETWORKS["image"], True),
    )
    trained, state = jax.jit(lambda v: model.module.apply(v, image, mutable=["batch_stats"]))(
        model.variables
    )
    NETWORKS.check("resnet18/train/disp", jax.nn.sigmoid(trained[0]))
    for key, x in state["batch_stats"]["encoder"]["stage4_1"]["norm2"].items():
        NETWORKS.check(f"resnet18/train/running_{key}", x)
