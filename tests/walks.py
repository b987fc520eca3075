"""A camera that walks about a rendered room, with its true poses and warps."""

import csv
import functools

import cv2
import numpy as np
import PIL.Image
from scipy.spatial.transform import Rotation

from croco_jax.data.rooms import furnishing, rendering
from croco_jax.geometry import rigid

SIZE = 320
CAMERA = rendering.camera(SIZE)
INTRINSICS = f"--intrinsics={','.join(map(str, CAMERA))}"


@functools.cache
def room(number=0):
    made = furnishing.furnish(number)
    return rendering.Renderer(made.mesh), made.walkable.mean(axis=0)


def pose(step, number=0):
    """`cam_from_world`. It circles the middle at an uneven pace, and looks across the room."""
    angle = 0.16 * step + 0.08 * np.sin(1.3 * step)
    around = np.array([np.cos(angle), np.sin(angle), 0])
    eye = np.append(room(number)[1], 1.7 + 0.1 * np.sin(0.7 * step)) + around * (
        0.9 + 0.1 * np.sin(0.37 * step)
    )
    target = eye - 3 * around + [0, 0, -0.6]
    return np.linalg.inv(rigid.look_at(eye, target, np.array([0, 0, 1.0])))


def image(cam_from_world, number=0):
    return room(number)[0].image(cam_from_world, SIZE)


def save(folder, pictures, poses=None, name="{}.png", **options):
    """Gives the arguments that name the frames and their truth."""
    folder.mkdir(parents=True, exist_ok=True)
    for n, pixels in enumerate(pictures):
        PIL.Image.fromarray(pixels).save(folder / name.format(n), **options)
    if poses is None:
        return [folder]
    np.savetxt(folder / "truth.txt", np.linalg.inv(poses)[:, :3].reshape(-1, 12))
    return [folder, f"--truth={folder / 'truth.txt'}"]


def save_video(path, pictures):
    """At 10 frames a second."""
    path.parent.mkdir(exist_ok=True)
    plain = path.with_name("plain.avi")
    writer = cv2.VideoWriter(str(plain), cv2.VideoWriter.fourcc(*"MJPG"), 10, (SIZE, SIZE))
    for pixels in pictures:
        writer.write(pixels[..., ::-1].copy())
    writer.release()
    return plain.rename(path)


def motions(out):
    """The rows of `motions.csv`, and their `second_from_first`."""
    with (out / "motions.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    table = np.array([list(row.values())[2:9] for row in rows], float)
    return rows, rigid.pose(
        Rotation.from_quat(table[:, :4], scalar_first=True).as_matrix(), table[:, 4:]
    )


def errors(ours, poses, scale=None):
    """The challenge's formula, in radians and metres. Unless told, the median steps are equated."""
    true = np.array(poses[1:]) @ np.linalg.inv(poses[:-1])
    lengths = [np.median(np.linalg.norm(m[:, :3, 3], axis=1)) for m in (true, ours)]
    ours = rigid.pose(ours[:, :3, :3], ours[:, :3, 3] * (scale or lengths[0] / lengths[1]))
    error = np.linalg.inv(ours) @ true
    return Rotation.from_matrix(error[:, :3, :3]).magnitude(), np.linalg.norm(
        error[:, :3, 3], axis=1
    )
