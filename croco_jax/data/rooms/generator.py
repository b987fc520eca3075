"""Procedural surface patterns.

Random furnished rooms. The floor is z = 0, z points up, and lengths are metres.
"""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import trimesh
from jaxtyping import Float

from croco_jax.data.rooms.renderer import TexturedMesh
from croco_jax.geometry import sampling

SIDE = 256

Texture = Float[np.ndarray, "side side 3"]


def color(rng: np.random.Generator, saturation: float = 0.7) -> Float[np.ndarray, "3"]:
    hsv = [rng.uniform(0, 360), rng.uniform(0.1, saturation), rng.uniform(0.3, 1)]
    return cv2.cvtColor(np.array([[hsv]], np.float32), cv2.COLOR_HSV2RGB)[0, 0]


def _noise(rng: np.random.Generator, rows: int, columns: int) -> Float[np.ndarray, "side side"]:
    """Smooth, of about unit deviation."""
    coarse = rng.standard_normal((rows, columns), np.float32)
    return sampling.resize(coarse, (SIDE, SIDE))


def _blend(rng: np.random.Generator, share: np.ndarray) -> Texture:
    """From a light colour to a darker one."""
    light, dark = 0.35 + 0.65 * color(rng), 0.75 * color(rng)
    return light + (dark - light) * share.clip(0, 1)[..., None]


def _repeats(rng: np.random.Generator, metres: float) -> int:
    return max(2, round(metres / rng.uniform(0.3, 0.8)))


def marble(rng: np.random.Generator, metres: float) -> Texture:
    cells = _repeats(rng, metres) + 1
    octaves = sum(_noise(rng, cells * k, cells * k) / k for k in (1, 2, 4))
    return _blend(rng, 0.5 + 0.35 * np.asarray(octaves))


def blotches(rng: np.random.Generator, metres: float) -> Texture:
    cells = 2 * _repeats(rng, metres)
    return _blend(rng, 0.5 + 6 * _noise(rng, cells, cells))


def tiles(rng: np.random.Generator, metres: float) -> Texture:
    count = _repeats(rng, metres)
    cells = np.arange(SIDE) * count // SIDE
    return _blend(rng, rng.random((count, count))[cells[:, None], cells])


def planks(rng: np.random.Generator, metres: float) -> Texture:
    count = 2 * _repeats(rng, metres)
    shades = rng.random(count)[np.arange(SIDE) * count // SIDE]
    return _blend(rng, shades + 0.12 * _noise(rng, 4, 4 * count))


def shapes(rng: np.random.Generator, metres: float) -> Texture:
    """Discs and polygons on a plain ground: paintings, rugs and wallpaper."""
    side = 2 * SIDE  # Drawn large, then shrunk, for smooth edges.
    canvas = np.empty((side, side, 3), np.float32)
    canvas[:] = 0.4 + 0.6 * color(rng, 0.4)
    count = _repeats(rng, metres)
    for _ in range(3 * count**2):
        centre, radius = rng.uniform(0, side, 2), rng.uniform(0.15, 0.6) * side / count
        corners = rng.choice([3, 4, 24])
        angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        outline = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        cv2.fillConvexPoly(canvas, outline.astype(np.int32), color(rng, 0.9).tolist())
    return sampling.resize(canvas, (SIDE, SIDE))


def any_pattern(rng: np.random.Generator, metres: float) -> Texture:
    """A pattern for a surface that is about `metres` across."""
    return (marble, blotches, tiles, planks, shapes, shapes)[rng.integers(6)](rng, metres)


_CLEARANCE = 0.35  # Between a camera and any wall or furniture.


class Label(enum.IntEnum):
    """0 is left for "nothing"."""

    WALL = 1
    FLOOR = 2
    CEILING = 3
    PICTURE = 4
    RUG = 5
    TABLE = 6
    CHAIR = 7
    SOFA = 8
    SHELF = 9
    CABINET = 10
    LAMP = 11
    ORNAMENT = 12


class Room(NamedTuple):
    mesh: TexturedMesh
    walkable: Float[np.ndarray, "n 2"]  # Floor points, 5 cm apart, at which a camera may stand.


Piece = tuple[Label, trimesh.Trimesh]


def _box(low: tuple[float, ...], high: tuple[float, ...]) -> trimesh.Trimesh:
    return trimesh.creation.box(bounds=[low, high])


def _joined(meshes: list[trimesh.Trimesh]) -> trimesh.Trimesh:
    return sum(meshes[1:], meshes[0])


def _slab_on_legs(width: float, depth: float, height: float) -> trimesh.Trimesh:
    legs = [
        _box((x, y, 0), (x + 0.06, y + 0.06, height - 0.05))
        for x in (0, width - 0.06)
        for y in (0, depth - 0.06)
    ]
    return _joined([_box((0, 0, height - 0.05), (width, depth, height)), *legs])


def _ornament(rng: np.random.Generator, x: float, y: float, z: float) -> Piece:
    radius = rng.uniform(0.08, 0.15)
    shape = (
        trimesh.creation.icosphere(2, radius),
        trimesh.creation.cylinder(radius * 0.7, 2.2 * radius, sections=16),
        trimesh.creation.box([2 * radius] * 3),
    )[rng.integers(3)]
    return Label.ORNAMENT, shape.apply_translation([x, y, z - shape.bounds[0, 2]])


def _table(rng: np.random.Generator) -> Iterator[Piece]:
    width, depth, height = rng.uniform([0.9, 0.6, 0.7], [1.7, 1.0, 0.95])
    yield Label.TABLE, _slab_on_legs(width, depth, height)
    for x in np.arange(0.2, width - 0.15, 0.45):
        yield _ornament(rng, x, rng.uniform(0.2, depth - 0.2), height)


def _chair(rng: np.random.Generator) -> Iterator[Piece]:
    back = _box((0, 0, 0.45), (0.5, 0.05, rng.uniform(0.85, 1.2)))
    yield Label.CHAIR, _slab_on_legs(0.5, 0.5, 0.45) + back


def _sofa(rng: np.random.Generator) -> Iterator[Piece]:
    width = rng.uniform(1.4, 2.2)
    seat, back = _box((0.2, 0.25, 0), (width - 0.2, 0.85, 0.45)), _box((0, 0, 0), (width, 0.25, 1))
    arms = [_box((x, 0.25, 0), (x + 0.2, 0.9, 0.65)) for x in (0, width - 0.2)]
    yield Label.SOFA, _joined([seat, back, *arms])


def _shelf(rng: np.random.Generator) -> Iterator[Piece]:
    width, levels = rng.uniform(0.8, 1.5), np.arange(rng.integers(4, 6)) * 0.48
    boards = [_box((0, 0, z), (width, 0.36, z + 0.04)) for z in levels]
    sides = [_box((x, 0, 0), (x + 0.04, 0.38, levels[-1] + 0.04)) for x in (-0.04, width)]
    yield Label.SHELF, _joined(boards + sides)
    for z in levels[:-1]:
        yield _ornament(rng, rng.uniform(0.2, width - 0.2), 0.18, z + 0.04)


def _cabinet(rng: np.random.Generator) -> Iterator[Piece]:
    width, depth, height = rng.uniform([0.6, 0.4, 0.9], [1.4, 0.6, 2.0])
    yield Label.CABINET, _box((0, 0, 0), (width, depth, height))
    yield _ornament(rng, width / 2, depth / 2, height)


def _lamp(rng: np.random.Generator) -> Iterator[Piece]:
    height = rng.uniform(1.2, 1.7)
    pole = trimesh.creation.cylinder(0.03, segment=np.outer([0, height], [0, 0, 1]), sections=8)
    shade = trimesh.creation.cone(0.25, 0.4, sections=16).apply_translation([0, 0, height - 0.1])
    yield Label.LAMP, pole + shade


_AGAINST_A_WALL = (_sofa, _shelf, _cabinet)
_FURNITURE: tuple[Callable[[np.random.Generator], Iterator[Piece]], ...] = (
    *_AGAINST_A_WALL,
    _table,
    _chair,
    _lamp,
)


def _wall_frames(size: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Each wall's length and `world_from_wall`, whose x runs along it and y into the room."""
    for side, corner in enumerate([(0, 0), (size[0], 0), (size[0], size[1]), (0, size[1])]):
        frame = trimesh.transformations.rotation_matrix(side * np.pi / 2, [0, 0, 1])
        frame[:2, 3] = corner
        yield size[side % 2], frame


def _shell(rng: np.random.Generator, size: np.ndarray) -> Iterator[Piece]:
    width, depth, height = size
    yield Label.FLOOR, _box((-0.1, -0.1, -0.1), (width + 0.1, depth + 0.1, 0))
    yield Label.CEILING, _box((-0.1, -0.1, height), (width + 0.1, depth + 0.1, height + 0.1))
    x, y = rng.uniform(0.5, size[:2] - 2.3)
    yield Label.RUG, _box((x, y, 0), (x + 1.8, y + 1.5, 0.01))
    for length, frame in _wall_frames(size):
        yield Label.WALL, _box((-0.1, -0.1, 0), (length + 0.1, 0, height)).apply_transform(frame)
        for left in np.arange(0.3, length - 1.3, 1.4):
            if rng.random() < 0.7:
                low, across, up = rng.uniform([0.9, 0.5, 0.5], [1.4, 1.2, 1.0])
                picture = _box((left, 0, low), (left + across, 0.03, low + up))
                yield Label.PICTURE, picture.apply_transform(frame)


def _furniture(rng: np.random.Generator, size: np.ndarray) -> tuple[list[Piece], list[np.ndarray]]:
    """Pieces that do not touch, and the rectangles of floor (low and high corner) they take."""
    pieces: list[Piece] = []
    taken: list[np.ndarray] = []
    walls = list(_wall_frames(size))
    for _ in range(round(size[0] * size[1] / 2)):
        make = _FURNITURE[rng.integers(len(_FURNITURE))]
        length, frame = walls[rng.integers(4)]
        place = np.eye(4)
        if make not in _AGAINST_A_WALL:
            place = trimesh.transformations.rotation_matrix(rng.uniform(0, 2 * np.pi), [0, 0, 1])
        place[:2, 3] = (
            rng.uniform(0, length),
            0.05 if make in _AGAINST_A_WALL else rng.uniform(0.4, 2),
        )
        group = [(label, mesh.apply_transform(frame @ place)) for label, mesh in make(rng)]
        low, high = area = group[0][1].bounds[:, :2]
        inside = (low > 0).all() and (high < size[:2]).all()
        if inside and not any(
            (low < other[1]).all() and (high > other[0]).all() for other in taken
        ):
            pieces += group
            taken.append(area)
    return pieces, taken


def _textured(rng: np.random.Generator, pieces: list[Piece]) -> TexturedMesh:
    """Each piece gets a pattern, in three shades: one for the faces that look along each axis."""
    side, per_row = SIDE, 8
    atlas = np.zeros((side * -(-len(pieces) // per_row), side * 3 * per_row, 3), np.uint8)
    shades = np.array([0.72, 0.88, 1.0]) * 255
    coordinates = []
    for index, (label, mesh) in enumerate(pieces):
        metres = float(mesh.extents.max())
        pattern = shapes if label in (Label.PICTURE, Label.RUG) else any_pattern
        texture = pattern(rng, metres).clip(0, 1)
        row, column = np.multiply(divmod(index, per_row), (side, 3 * side))
        atlas[row : row + side, column : column + 3 * side] = np.hstack(
            [texture * s for s in shades]
        )
        axis = np.abs(mesh.face_normals).argmax(axis=1)
        across = np.array([[1, 2], [0, 2], [0, 1]])[axis]
        flat = np.take_along_axis(mesh.triangles - mesh.bounds[0], across[:, None], axis=2)
        corner = np.stack([column + axis * side, np.full_like(axis, row)], axis=-1)
        coordinates.append(corner[:, None] + 1 + flat / metres * (side - 3))
    return TexturedMesh(
        triangles=np.concatenate([mesh.triangles for _, mesh in pieces]),
        uv=np.concatenate(coordinates).astype(np.float32),
        texture=atlas,
        labels=np.concatenate([np.full(len(mesh.faces), label) for label, mesh in pieces]),
    )


def _floor_plan(rng: np.random.Generator) -> tuple[np.ndarray, list[Piece], np.ndarray]:
    """The room's size, its furniture, and where a camera may stand."""
    size = rng.uniform([4.5, 4.5, 2.5], [8.0, 7.0, 3.2])
    furniture, taken = _furniture(rng, size)
    axes = (np.arange(_CLEARANCE, extent - _CLEARANCE, 0.05) for extent in size[:2])
    floor = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    for low, high in taken:
        floor = floor[~((floor > low - _CLEARANCE) & (floor < high + _CLEARANCE)).all(axis=1)]
    return size, furniture, floor


def walkable(number: int) -> Float[np.ndarray, "n 2"]:
    """That of `furnish(number)`, in a sixth of the time."""
    return _floor_plan(np.random.default_rng(number))[2]


def furnish(number: int) -> Room:
    """The room with this number, which is the same every time."""
    rng = np.random.default_rng(number)
    size, furniture, floor = _floor_plan(rng)
    return Room(_textured(rng, [*_shell(rng, size), *furniture]), floor)
