"""A camera that walks about a rendered room, with its true poses and warps."""

import csv
import functools
import itertools

import av
import cv2
import numpy as np
import PIL.Image
from scipy.spatial.transform import Rotation

from croco_jax.data.rooms import furnishing, renderer
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.geometry import rigid
from tests import helpers

SIZE = 320
CAMERA = renderer.square_camera(SIZE)
INTRINSICS = f"--intrinsics={','.join(map(str, CAMERA))}"


@functools.cache
def room(number=0):
    made = furnishing.furnish(number)
    return renderer.Renderer(made.mesh), made.walkable.mean(axis=0)


def pose(step, number=0):
    """Returns `cam_from_world` on an uneven circle round the middle, looking across the room."""
    angle = 0.16 * step + 0.08 * np.sin(1.3 * step)
    around = np.array([np.cos(angle), np.sin(angle), 0])
    eye = np.append(room(number)[1], 1.7 + 0.1 * np.sin(0.7 * step)) + around * (
        0.9 + 0.1 * np.sin(0.37 * step)
    )
    target = eye - 3 * around + [0, 0, -0.6]
    return np.linalg.inv(rigid.look_at(eye, target, np.array([0, 0, 1.0])))


def loop(count, number=0):
    """Returns `count` poses that go once round the room, looking ahead, back to their start."""
    poses = []
    for angle in np.linspace(0, 2 * np.pi, count):
        around = np.array([np.cos(angle), np.sin(angle), 0])
        eye = np.append(room(number)[1], 1.7 + 0.1 * np.sin(5 * angle)) + 1.2 * around
        ahead = np.cross([0, 0, 1], around) - 0.5 * around + [0, 0, -0.25]
        poses.append(rigid.look_at(eye, eye + ahead, np.array([0, 0, 1.0])))
    return np.linalg.inv(poses)


def image(cam_from_world, number=0):
    return room(number)[0].image(cam_from_world, SIZE)


@functools.cache
def views(count):
    """Images of the walk's first steps. Do not change them."""
    return [image(pose(step)) for step in range(count)]


def through_lens(cam_from_world, rays):
    """Renders what is seen along `rays` [h, w, 3], from six pinhole views around the camera."""
    result = np.zeros((*rays.shape[:2], 3), np.uint8)
    best = np.zeros(rays.shape[:2])
    for x, y in itertools.product((-40, 0, 40), (-20, 20)):
        turn = Rotation.from_euler("yx", (x, y), degrees=True).as_matrix()
        turned = rays @ turn.T
        at = np.nan_to_num(CAMERA.project(turned)).astype(np.float32)
        seen = cv2.remap(image(rigid.pose(turn, np.zeros(3)) @ cam_from_world), at, None, 1)
        nearest = (turned[..., 2] > best) & ((at > 0) & (at < SIZE - 1)).all(axis=-1)
        result[nearest], best[nearest] = seen[nearest], turned[nearest][:, 2]
    return result


def save_capture(folder, steps, number=0, size=64, change=lambda pose: pose, units=1000):
    """Saves an RGB-D capture in the 7-Scenes layout. `change` spoils each camera-to-world pose."""
    renderer = room(number)[0]
    helpers.save(folder / "camera-intrinsics.txt", square_camera(size).matrix)
    for n, step in enumerate(steps):
        stem, own = folder / "seq-01" / f"frame-{n:06d}", pose(step, number)
        depth = (renderer.depth(own, size) * units).round().astype(np.uint16)
        helpers.save(stem.with_suffix(".color.png"), renderer.image(own, size))
        helpers.save(stem.with_suffix(".depth.png"), depth)
        helpers.save(stem.with_suffix(".pose.txt"), change(np.linalg.inv(own)))
    return folder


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
    """Saves the frames as a video at 10 frames a second."""
    path.parent.mkdir(exist_ok=True)
    plain = path.with_name("plain.avi")
    size = pictures[0].shape[1::-1]
    writer = cv2.VideoWriter(str(plain), cv2.VideoWriter.fourcc(*"MJPG"), 10, size)
    for pixels in pictures:
        writer.write(pixels[..., ::-1].copy())
    writer.release()
    return plain.rename(path)


def motions(out):
    """Returns the rows of `motions.csv`, and their `second_from_first`."""
    with (out / "motions.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    table = np.array([list(row.values())[2:9] for row in rows], float)
    return rows, rigid.pose(
        Rotation.from_quat(table[:, :4], scalar_first=True).as_matrix(), table[:, 4:]
    )


def trajectory(path):
    """Returns the timestamps and the `world_from_cam` in a TUM file."""
    table = np.loadtxt(path, ndmin=2)
    return table[:, 0], rigid.pose(Rotation.from_quat(table[:, 4:]).as_matrix(), table[:, 1:4])


def trajectory_error(world_from_cam, poses):
    """Returns the RMS distance from the true `poses`, after alignment by a similarity."""
    ours, true = world_from_cam[:, :3, 3], np.linalg.inv(poses)[:, :3, 3]
    ours, true = ours - ours.mean(axis=0), true - true.mean(axis=0)
    turned = Rotation.align_vectors(true, ours)[0].apply(ours)
    aligned = turned * np.sum(turned * true) / np.sum(turned**2)
    return float(np.sqrt(np.square(aligned - true).sum(axis=-1).mean()))


def errors(ours, poses, scale=None):
    """Returns the challenge's errors, in radians and metres, by default at equal median steps."""
    true = np.array(poses[1:]) @ np.linalg.inv(poses[:-1])
    lengths = [np.median(np.linalg.norm(m[:, :3, 3], axis=1)) for m in (true, ours)]
    ours = rigid.pose(ours[:, :3, :3], ours[:, :3, 3] * (scale or lengths[0] / lengths[1]))
    error = np.linalg.inv(ours) @ true
    return Rotation.from_matrix(error[:, :3, :3]).magnitude(), np.linalg.norm(
        error[:, :3, 3], axis=1
    )


def damage_frame(path, number):
    """Overwrites one packet of a video with zeros."""
    with av.open(str(path)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][number]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))
