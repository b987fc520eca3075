"""Scores the pairs that `croco-jax pairs` mines from colour alone, by withheld poses and depth.

    python benchmarks/pair_recall.py 7scenes/redkitchen/seq-01 --start=100 --every=2 --degrade
    python benchmarks/pair_recall.py rooms:7 --side=360 --degrade

The source is a 7-Scenes sequence, or a walk through a built-in room. `--degrade` takes away
contrast, and adds motion blur and sensor noise. The number of pairs is not capped.
"""

import argparse
import contextlib
import csv
import itertools
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from croco_jax.data.readers import seven_scenes
from croco_jax.data.rooms import furnishing, renderer
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry import covisibility, rigid, sampling
from croco_jax.prepare.pairs import build, inputs
from croco_jax.prepare.pairs.plan import PairSettings

Frame = tuple[images.Image, covisibility.Surface]


def captured_frames(folder: Path, selected: slice) -> list[Frame]:
    views = seven_scenes.read(folder, folder)
    return [
        (
            view.read_image(),
            covisibility.Surface(
                view.read_depth()[::4, ::4], view.depth_camera.strided(4), view.cam_from_world
            ),
        )
        for view in views[selected]
    ]


def rendered_frames(number: int, selected: slice, side: int, plain: bool = False) -> list[Frame]:
    """Walks once round the middle of a room in 60 steps, looking across it."""
    room = furnishing.furnish(number)
    scene, frames = renderer.Renderer(room.mesh), []
    for step in range(60)[selected]:
        angle = step * np.pi / 30
        heading = angle + 0.3 * np.sin(0.5 * step)
        eye = np.append(room.walkable.mean(axis=0) + np.array([np.cos(angle), np.sin(angle)]), 1.7)
        target = eye - [np.cos(heading), np.sin(heading), 0.2 + 0.1 * np.sin(0.7 * step)]
        pose = np.linalg.inv(rigid.look_at(eye, target, np.array([0, 0, 1.0])))
        surface = covisibility.Surface(scene.depth(pose, 160), renderer.square_camera(160), pose)
        image = scene.image(pose, side)
        if plain:
            bare = scene.labels(pose, side) <= furnishing.Label.CEILING
            shade = 180 + 20 * (scene.normals(pose, side) @ pose[:3, :3] @ [0.3, 0.6, 1.0])
            image[bare] = shade[bare, None]
        frames.append((image, surface))
    return frames


def degrade(image: images.Image, rng: np.random.Generator) -> images.Image:
    """Halves the contrast, blurs along a line of 2 to 8% of the short side, and adds noise."""
    length, angle = rng.uniform(0.02, 0.08) * min(image.shape[:2]), rng.uniform(0, np.pi)
    radius = int(length / 2) + 1
    line = np.linspace(-0.5, 0.5, 200)[:, None] * length * [np.cos(angle), np.sin(angle)]
    kernel = np.zeros((2 * radius + 1,) * 2)
    np.add.at(kernel, tuple((radius + line).round().astype(int).T), 1 / len(line))
    blurred = cv2.filter2D(image.astype(np.float32), -1, kernel)
    return (64 + blurred / 2 + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


def true_overlaps(frames: list[Frame]) -> np.ndarray:
    """Returns the co-visibility of every two frames, with zeros on the diagonal."""
    overlaps = np.zeros((len(frames),) * 2)
    for a, b in itertools.combinations(range(len(frames)), 2):
        overlaps[a, b] = overlaps[b, a] = covisibility.overlap(frames[a][1], frames[b][1])
    return overlaps


def score(folder: Path, ground_truth: np.ndarray, min_overlap: float) -> dict[str, float]:
    """Mines the photos `0.jpg`, `1.jpg`, ... in `folder`, and compares with `ground_truth`."""
    settings, rows = PairSettings(min_overlap=min_overlap, max_pairs=100_000), []
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
        start = time.process_time()
        build.build(inputs.find_sources([str(folder)]), Path(scratch), settings)
        with Path(scratch, "pairs.csv").open() as table:
            rows = list(csv.DictReader(table))
    result = {"pairs": len(rows), "cpu_seconds": time.process_time() - start}
    result["possible"] = int((ground_truth >= min_overlap).sum() // 2)
    if rows:
        true = np.array(
            [ground_truth[int(Path(r["first"]).stem), int(Path(r["second"]).stem)] for r in rows]
        )
        error = np.array([float(row["overlap"]) for row in rows]) - true
        result |= {
            "recall": np.sum(true >= min_overlap) / max(1, result["possible"]),
            "reach_min_overlap": np.mean(true >= min_overlap),
            "reach_0.3": np.mean(true >= 0.3),
            "median_error": np.median(error),
            "mean_absolute_error": np.abs(error).mean(),
        }
    return {key: round(float(value), 3) for key, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a 7-Scenes sequence, or rooms:NUMBER")
    parser.add_argument("--start", type=int, help="the position of the first frame to use")
    parser.add_argument("--stop", type=int, help="the position after the last one")
    parser.add_argument("--every", type=int, default=1, help="keep every n-th frame")
    parser.add_argument("--side", type=int, default=240, help="the photos' short side")
    parser.add_argument("--degrade", action="store_true")
    parser.add_argument("--plain", action="store_true", help="blank walls, floor and ceiling")
    parser.add_argument("--min_overlap", type=float, default=0.5)
    flags = parser.parse_args()
    selected, rng = slice(flags.start, flags.stop, flags.every), np.random.default_rng(0)
    if flags.source.startswith("rooms:"):
        room = int(flags.source.removeprefix("rooms:"))
        frames = rendered_frames(room, selected, flags.side, flags.plain)
    else:
        frames = captured_frames(Path(flags.source), selected)
    with tempfile.TemporaryDirectory() as scratch:
        for number, (image, _) in enumerate(frames):
            photo = sampling.shrink(image, flags.side)
            photo = degrade(photo, rng) if flags.degrade else photo
            Path(scratch, f"{number}.jpg").write_bytes(images.encode_jpeg(photo))
        print(json.dumps(score(Path(scratch), true_overlaps(frames), flags.min_overlap)))


if __name__ == "__main__":
    main()
