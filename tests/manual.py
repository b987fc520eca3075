"""The manual's pages, and small stand-ins for the files that its commands name."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np

from croco_jax import config
from croco_jax.cli.main import main
from tests import helpers, labelled, rigs, walks
from tests.helpers import flags, save, write_scannet, write_seven_scenes, write_tum

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NOT_OURS = {"stereoflow/train.py", "stereoflow/test.py"}
SMALL = {"steps": 1, "data.batch_size": 4, "task.image_size": (32, 32), "model.patch_size": 8}
SMALL |= {"model.resnet.width": 4}
for stack in ("encoder", "decoder"):
    SMALL |= {f"model.{stack}.width": 16, f"model.{stack}.depth": 1, f"model.{stack}.heads": 2}
STEPS = [0.05 * n for n in range(4)]


def blocks(page):
    """Returns a page's code blocks as (language, text)."""
    return re.findall(r"```(\w*)\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def _views(count):
    return [walks.image(walks.pose(step)) for step in range(count)]


def _video(path, count=5, repeats=3):
    walks.save_video(path, np.repeat(_views(count), repeats, axis=0))


def _kitchen(path):
    write_seven_scenes(path, STEPS * 3)
    for file in list(path.glob("seq-01/*")):  # Frames 760 to 870.
        number = int(file.name[6:12])
        file.rename(file.with_name(f"frame-{760 + 10 * number:06d}{file.name[12:]}"))


def _manifest(path):
    """Writes the manifest that own-data.md shows, and its files."""
    [text] = [block for language, block in blocks("own-data.md") if language == "csv"]
    path.write_text(text)
    for n, row in enumerate(text.splitlines()[1:]):
        image, depth, *_ = row.split(",")
        save(path.parent / image, labelled.texture(n, (480, 640)))
        save(path.parent / depth, np.full((480, 640), 2000, np.uint16))


def _kitti_raw(path):
    rigs.write_rig(path / "drive", count=1)
    (path.parent / "splits/eigen").mkdir(parents=True)
    (path.parent / "splits/eigen/test_files.txt").write_text("day/drive 9 l\n")
    for image in list(path.glob("drive/*/*.png")):
        image.rename(image.with_name("9.png"))


def _challenge(path):
    walks.save(path.with_name("test_images"), _views(3))
    rows = [f"{n}.png,1,2021-03-15 09:00:0{n}\n" for n in range(3)]
    path.write_text("Filename,TrajectoryId,Timestamp\n" + "".join(rows))
    np.savetxt(path.with_name("camera-intrinsics.txt"), walks.CAMERA.matrix)


def _own_layout(path):
    for name in ("before", "after"):
        save(path / "scene" / f"{name}.png", labelled.texture(0))
    labelled.write_map(path / "scene/motion.flo", np.zeros((40, 48, 2), np.float32))


def write_own_scan(folder, xs=tuple(0.05 * n for n in range(7))):
    for n, x in enumerate(xs):
        save(folder / f"{n}.png", helpers.wall_image(x))
        np.save(folder / f"{n}.npy", helpers.wall_depth() / np.float32(1000))
    poses = [np.linalg.inv(helpers.wall_pose(x)) for x in xs]
    camera = helpers.INTRINSICS[[0, 1, 0, 1], [0, 1, 2, 2]]
    np.savez(folder / "scan.npz", cam_from_world=poses, fx_fy_cx_cy=camera)


def shrinking(words):
    """Flags that make a command's model, images and run small."""
    name = next((word[9:] for word in words if word.startswith("--config=")), None)
    if words[1] not in ("train", "benchmark", "plan", "run"):
        return []
    keys = config.flatten(config.load(name).to_dict())
    small = {key: value for key, value in SMALL.items() if key in keys}
    if name == "depth/dinov2_small":  # Its weights fit only its own sizes.
        small |= {"init_from": "", "freeze": ""}
    if "model.resnet.width" in keys:
        small |= {"task.image_size": (64, 64), "init_from": ""}
    return flags(small | ({"task.image_size": (48, 64)} if keys.get("task.short_side") else {}))


def train(workdir, name, data, *more):
    words = ["croco-jax", "train", f"--config={name}", f"--config.data.path={data}", *more]
    main([*words[1:], f"--workdir={workdir}", *shrinking(words)])
    return workdir


def _depth_model(path):
    footage = rigs.write_rig(path.with_name("rig"), count=1)
    train(path, "depth_hints/tiny", footage, "--config.task.hint_loss=none")


def write_plugins(folder):
    """Writes the files that extending.md shows, and the inputs that its commands name."""
    for _, block in blocks("extending.md"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
    _own_layout(folder / "mine")
    write_own_scan(folder / "my_scans" / "wall")
    save(folder / "photo.jpg", labelled.texture(0))


def install_plugin(name, source):
    """Lays out the one-module package `name`, with its entry point, as pip would."""
    site = Path("site-packages").absolute()
    (info := site / f"{name}-1.dist-info").mkdir(parents=True)
    (site / f"{name}.py").write_text(source)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "top_level.txt").write_text(name)
    (info / "entry_points.txt").write_text(f"[croco_jax.plugins]\n{name} = {name}\n")
    sys.path.append(str(site))
    importlib.invalidate_caches()


def givens(pairs, unseen_pairs, run):
    """Returns the function that makes each file that the manual's commands name."""
    return {
        "walk.mp4": _video,
        "drive.mp4": _video,
        "videos": lambda path: _video(path / "clip.mp4"),
        **dict.fromkeys(["holiday", "photos"], lambda path: walks.save(path, _views(3))),
        "kitti/sequences/00": lambda path: walks.save(path / "image_0", _views(3)),
        "data/submission_format.csv": _challenge,
        "7scenes/redkitchen": _kitchen,
        "kitchen/frames.csv": _manifest,
        **dict.fromkeys(["scannet/scans", "scans"], lambda path: write_scannet(path, STEPS)),
        "tum": lambda path: write_tum(path, STEPS),
        "MPI-Sintel": labelled.write_chairs,
        "footage": lambda path: rigs.write_rig(path, count=1),
        "kitti_raw": _kitti_raw,
        # A path takes precedence over a download, so tiny weights stand in for the released ones.
        "DUSt3R_ViTLarge_BaseDecoder_512_dpt": lambda path: path.symlink_to(
            ROOT / "tests/oracles/dust3r_tiny_linear_hub"
        ),
        "runs/r50": _depth_model,
        "runs/depth": lambda path: train(path, "depth/tiny", "rooms:1"),
        "runs/pointmap": lambda path: train(path, "pointmap/tiny", "rooms:1"),
        "runs/stereo": lambda path: train(path, "stereo/tiny", "rooms:1"),
        **dict.fromkeys(["left", "right"], lambda path: save(path / "0.png", labelled.texture(0))),
        **dict.fromkeys(
            ["a.jpg", "b.jpg", "left.jpg", "right.jpg", "photo.jpg"],
            lambda path: save(path, labelled.texture(0)),
        ),
        **dict.fromkeys(["pairs/habitat", "pairs/mine"], lambda path: path.symlink_to(pairs)),
        "pairs/unseen": lambda path: path.symlink_to(unseen_pairs),
        **dict.fromkeys(["runs/b16", "runs/demo"], lambda path: path.symlink_to(run)),
    }
