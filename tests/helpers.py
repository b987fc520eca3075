"""Small models, and captures whose overlaps are known in closed form."""

import json
import subprocess
import sys
import time

import jax
import numpy as np
import PIL.Image
import pytest

from croco_jax import config, tasks
from croco_jax.errors import InputError, RunError
from croco_jax.utils import files
from croco_jax.weights import downloads

DINOV2 = "facebook/dinov2-small"
SMALL = {
    "steps": 6,
    "log_every": 2,
    "eval_every": 3,
    "checkpoint_every": 2,
    "data.batch_size": 8,
    "task.image_size": (32, 32),
    "task.crop_ratio": 0.875,
    "task.color_jitter": 0.4,
    "task.mask_ratio": 0.75,
    "model.encoder.width": 16,
    "model.encoder.depth": 1,
    "model.decoder.width": 16,
    "model.decoder.depth": 1,
}
TIMINGS = {"examples_per_second", "input_wait_share", "peak_memory_bytes", "wall_seconds"}

# Cameras look at a wall 2 m away and see 2.56 m of it.
HEIGHT, WIDTH, FOCAL, DISTANCE = 96, 128, 100.0, 2.0
INTRINSICS = np.array([[FOCAL, 0, 63.5], [0, FOCAL, 47.5], [0, 0, 1]])


def wall_overlap(baseline):
    """Points up to 5 cm beyond the other view's edge still have a neighbour in it."""
    return min(1, 1 - (abs(baseline) - 0.05) / (WIDTH / FOCAL * DISTANCE))


def wall_image(x):
    v, u = np.indices((HEIGHT, WIDTH))
    along = (u - 63.5) / FOCAL * DISTANCE + x
    waves = [np.sin(7 * along), np.cos(3 * along + v / 9), np.sin(v / 5 + along)]
    return (127 + 120 * np.stack(waves, -1)).astype(np.uint8)


def wall_pose(x):
    """Returns camera-to-world. The world is rotated, so an inverted pose gives other overlaps."""
    return np.array([[0, 0, 1, 1], [1, 0, 0, x], [0, 1, 0, 3], [0, 0, 0, 1.0]])


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".txt":
        np.savetxt(path, array)
    else:
        PIL.Image.fromarray(array).save(path)


def wall_depth(units_per_metre=1000):
    return np.full((HEIGHT, WIDTH), DISTANCE * units_per_metre, np.uint16)


def write_seven_scenes(folder, xs):
    save(folder / "camera-intrinsics.txt", INTRINSICS)
    for n, x in enumerate(xs):
        stem = folder / "seq-01" / f"frame-{n:06d}"
        save(stem.with_suffix(".color.png"), wall_image(x))
        save(stem.with_suffix(".depth.png"), wall_depth())
        save(stem.with_suffix(".pose.txt"), wall_pose(x))
    return folder


def write_scannet(folder, xs):
    padded = np.eye(4)
    padded[:3, :3] = INTRINSICS
    save(folder / "intrinsic" / "intrinsic_depth.txt", padded)
    for n, x in enumerate(xs):
        save(folder / "color" / f"{n}.jpg", wall_image(x).repeat(2, 0).repeat(2, 1))
        save(folder / "depth" / f"{n}.png", wall_depth())
        save(folder / "pose" / f"{n}.txt", wall_pose(x))
    return folder


def write_tum(folder, xs):
    save(folder / "camera-intrinsics.txt", INTRINSICS)
    lists = {name: ["# made for a test"] for name in ("rgb", "depth", "groundtruth")}
    for n, x in enumerate(xs):
        moment = 1305031102.175304 + n
        for kind, at, image in (("rgb", 0, wall_image(x)), ("depth", 0.012, wall_depth(5000))):
            name = f"{kind}/{moment + at:.6f}.png"
            save(folder / name, image)
            lists[kind].append(f"{moment + at:.6f} {name}")
        for at in (-0.03, 0.03):  # Only interpolation gives x.
            lists["groundtruth"].append(f"{moment + at:.4f} 1 {x + 10 * at:.4f} 3 0.5 0.5 0.5 0.5")
    for name, lines in lists.items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return folder


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def make_config(name="pretrain/tiny", overrides=SMALL):
    loaded = config.load(name)
    for key, value in overrides.items():
        config.override(loaded, key, str(value))
    return loaded.to_dict()


def make_task(overrides=None, **compute):
    return tasks.build(make_config(overrides=SMALL | (overrides or {})), tasks.Compute(**compute))


def random_batch(size=8, shape=(32, 32), patches=16, visible=4):
    rng = np.random.default_rng(0)
    first, second = rng.integers(256, size=(2, size, *shape, 3), dtype=np.uint8)
    order = rng.permuted(np.tile(np.arange(patches, dtype=np.int32), (size, 1)), axis=1)
    return {"first": first, "second": second, "visible": np.sort(order[:, :visible])}


def command(*arguments):
    return [sys.executable, "-m", "croco_jax", *map(str, arguments)]


def kill_when(arguments, condition):
    """Starts a command and sends it SIGKILL once `condition()` holds."""
    with subprocess.Popen(arguments) as process:
        try:
            wait_until(lambda: condition() or process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == -9


def copy_folder(source, url):
    target = files.any_path(url)
    for file in source.rglob("*"):
        if file.is_file():
            (target / file.relative_to(source)).write_bytes(file.read_bytes())
    return target


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


def wait_until(condition, seconds=300, every=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(every)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return {line["step"]: line["loss"] for line in read_metrics(run)}


def assert_trees_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def _is_network_failure(error):
    """Tells whether Hugging Face could not be reached, or refuses or lacks the model."""
    from huggingface_hub import errors

    # A mirror answers 403 or 404 for a model that it lacks. The hub answers 401 for a wrong name.
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status in (403, 404, 429) or status >= 500
    # The client raises the first for a failed lookup; a transfer fails with its HTTP library's.
    lost = (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError)
    return isinstance(error, lost) or any(
        base.__name__ == "TransportError" for base in type(error).__mro__
    )


def fetched(repository):
    """Downloads a model and returns its folder. Only a network failure skips the test."""
    try:
        downloads.hub_file(repository, "config.json")
        return downloads.hub_file(repository, "model.safetensors").parent
    except (InputError, RunError) as error:
        if not _is_network_failure(error.__cause__):
            raise
        pytest.skip(str(error))


def to_torch(images):
    """Converts channels-last uint8 images to what PyTorch models take."""
    import torch

    normalised = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(normalised, dtype=torch.float32).permute(0, 3, 1, 2)
