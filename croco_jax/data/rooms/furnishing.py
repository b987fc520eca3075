"""Generating random furnished rooms, with procedural textures.

The floor is z = 0, z points up, and lengths are in metres. A texture function takes the size of its
surface in `metres`, and returns RGB from 0 to 1.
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

_TEXTURE_SIDE = 256  # Pixels of a texture.
_CLEARANCE = 0.35  # Metres between a camera and any wall or furniture.

Texture = Float[np.ndarray, "side side 3"]


class Label(enum.IntEnum):
    """The semantic classes of a room's surfaces. 0 is left for pixels that show nothing."""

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
    """A generated room.

    Attributes:
        mesh: All its surfaces.
        walkable: The points (x, y) of the floor, 5 cm apart, above which a camera may stand.
    """

    mesh: TexturedMesh
    walkable: Float[np.ndarray, "n 2"]


_Object = tuple[Label, trimesh.Trimesh]


def _color(rng: np.random.Generator, saturation: float = 0.7) -> Float[np.ndarray, "3"]:
    hsv = [rng.uniform(0, 360), rng.uniform(0.1, saturation), rng.uniform(0.3, 1)]
    return cv2.cvtColor(np.array([[hsv]], np.float32), cv2.COLOR_HSV2RGB)[0, 0]


def _noise(rng: np.random.Generator, rows: int, columns: int) -> Float[np.ndarray, "side side"]:
    """Returns smooth noise with a standard deviation of about 1."""
    coarse = rng.standard_normal((rows, columns), np.float32)
    return sampling.resize(coarse, (_TEXTURE_SIDE, _TEXTURE_SIDE))


def _blend(rng: np.random.Generator, weight: np.ndarray) -> Texture:
    """Blends a random light colour, at `weight` 0, with a darker one, at 1."""
    light, dark = 0.35 + 0.65 * _color(rng), 0.75 * _color(rng)
    return light + (dark - light) * weight.clip(0, 1)[..., None]


def _repeats(rng: np.random.Generator, metres: float) -> int:
    return max(2, round(metres / rng.uniform(0.3, 0.8)))


def _marble(rng: np.random.Generator, metres: float) -> Texture:
    cells = _repeats(rng, metres) + 1
    octaves = sum(_noise(rng, cells * k, cells * k) / k for k in (1, 2, 4))
    return _blend(rng, 0.5 + 0.35 * np.asarray(octaves))


def _blotches(rng: np.random.Generator, metres: float) -> Texture:
    cells = 2 * _repeats(rng, metres)
    return _blend(rng, 0.5 + 6 * _noise(rng, cells, cells))


def _tiles(rng: np.random.Generator, metres: float) -> Texture:
    count = _repeats(rng, metres)
    cells = np.arange(_TEXTURE_SIDE) * count // _TEXTURE_SIDE
    return _blend(rng, rng.random((count, count))[cells[:, None], cells])


def _planks(rng: np.random.Generator, metres: float) -> Texture:
    count = 2 * _repeats(rng, metres)
    shades = rng.random(count)[np.arange(_TEXTURE_SIDE) * count // _TEXTURE_SIDE]
    return _blend(rng, shades + 0.12 * _noise(rng, 4, 4 * count))


def _shapes(rng: np.random.Generator, metres: float) -> Texture:
    """Returns discs and polygons on a plain background, for paintings, rugs and wallpaper."""
    side = 2 * _TEXTURE_SIDE  # Drawn large, then shrunk, for smooth edges.
    canvas = np.empty((side, side, 3), np.float32)
    canvas[:] = 0.4 + 0.6 * _color(rng, 0.4)
    count = _repeats(rng, metres)
    for _ in range(3 * count**2):
        centre, radius = rng.uniform(0, side, 2), rng.uniform(0.15, 0.6) * side / count
        corners = rng.choice([3, 4, 24])
        angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        outline = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        cv2.fillConvexPoly(canvas, outline.astype(np.int32), _color(rng, 0.9).tolist())
    return sampling.resize(canvas, (_TEXTURE_SIDE, _TEXTURE_SIDE))


def _any_pattern(rng: np.random.Generator, metres: float) -> Texture:
    patterns = _marble, _blotches, _tiles, _planks, _shapes, _shapes
    return patterns[rng.integers(len(patterns))](rng, metres)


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


def _ornament(rng: np.random.Generator, x: float, y: float, z: float) -> _Object:
    radius = rng.uniform(0.08, 0.15)
    shape = (
        trimesh.creation.icosphere(2, radius),
        trimesh.creation.cylinder(radius * 0.7, 2.2 * radius, sections=16),
        trimesh.creation.box([2 * radius] * 3),
    )[rng.integers(3)]
    return Label.ORNAMENT, shape.apply_translation([x, y, z - shape.bounds[0, 2]])


def _table(rng: np.random.Generator) -> Iterator[_Object]:
    width, depth, height = rng.uniform([0.9, 0.6, 0.7], [1.7, 1.0, 0.95])
    yield Label.TABLE, _slab_on_legs(width, depth, height)
    for x in np.arange(0.2, width - 0.15, 0.45):
        yield _ornament(rng, x, rng.uniform(0.2, depth - 0.2), height)


def _chair(rng: np.random.Generator) -> Iterator[_Object]:
    back = _box((0, 0, 0.45), (0.5, 0.05, rng.uniform(0.85, 1.2)))
    yield Label.CHAIR, _slab_on_legs(0.5, 0.5, 0.45) + back


def _sofa(rng: np.random.Generator) -> Iterator[_Object]:
    width = rng.uniform(1.4, 2.2)
    seat, back = _box((0.2, 0.25, 0), (width - 0.2, 0.85, 0.45)), _box((0, 0, 0), (width, 0.25, 1))
    arms = [_box((x, 0.25, 0), (x + 0.2, 0.9, 0.65)) for x in (0, width - 0.2)]
    yield Label.SOFA, _joined([seat, back, *arms])


def _shelf(rng: np.random.Generator) -> Iterator[_Object]:
    width, levels = rng.uniform(0.8, 1.5), np.arange(rng.integers(4, 6)) * 0.48
    boards = [_box((0, 0, z), (width, 0.36, z + 0.04)) for z in levels]
    sides = [_box((x, 0, 0), (x + 0.04, 0.38, levels[-1] + 0.04)) for x in (-0.04, width)]
    yield Label.SHELF, _joined(boards + sides)
    for z in levels[:-1]:
        yield _ornament(rng, rng.uniform(0.2, width - 0.2), 0.18, z + 0.04)


def _cabinet(rng: np.random.Generator) -> Iterator[_Object]:
    width, depth, height = rng.uniform([0.6, 0.4, 0.9], [1.4, 0.6, 2.0])
    yield Label.CABINET, _box((0, 0, 0), (width, depth, height))
    yield _ornament(rng, width / 2, depth / 2, height)


def _lamp(rng: np.random.Generator) -> Iterator[_Object]:
    height = rng.uniform(1.2, 1.7)
    pole = trimesh.creation.cylinder(0.03, segment=np.outer([0, height], [0, 0, 1]), sections=8)
    shade = trimesh.creation.cone(0.25, 0.4, sections=16).apply_translation([0, 0, height - 0.1])
    yield Label.LAMP, pole + shade


_AGAINST_A_WALL = (_sofa, _shelf, _cabinet)
_FURNITURE: tuple[Callable[[np.random.Generator], Iterator[_Object]], ...] = (
    *_AGAINST_A_WALL,
    _table,
    _chair,
    _lamp,
)


def _wall_frames(size: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Yields each wall's length and `world_from_wall`: x runs along it, and y into the room."""
    for side, corner in enumerate([(0, 0), (size[0], 0), (size[0], size[1]), (0, size[1])]):
        frame = trimesh.transformations.rotation_matrix(side * np.pi / 2, [0, 0, 1])
        frame[:2, 3] = corner
        yield size[side % 2], frame


def _shell(rng: np.random.Generator, size: np.ndarray) -> Iterator[_Object]:
    """Yields the floor, the ceiling, a rug, and the walls with their paintings."""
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


def _furniture(
    rng: np.random.Generator, size: np.ndarray
) -> tuple[list[_Object], list[np.ndarray]]:
    """Returns furniture that does not overlap, and its footprints (low and high corner)."""
    objects: list[_Object] = []
    footprints: list[np.ndarray] = []
    walls = list(_wall_frames(size))
    for _ in range(round(size[0] * size[1] / 2)):
        make = _FURNITURE[rng.integers(len(_FURNITURE))]
        length, frame = walls[rng.integers(4)]
        wall_from_object = np.eye(4)
        if make not in _AGAINST_A_WALL:
            wall_from_object = trimesh.transformations.rotation_matrix(
                rng.uniform(0, 2 * np.pi), [0, 0, 1]
            )
        wall_from_object[:2, 3] = (
            rng.uniform(0, length),
            0.05 if make in _AGAINST_A_WALL else rng.uniform(0.4, 2),
        )
        group = [
            (label, mesh.apply_transform(frame @ wall_from_object)) for label, mesh in make(rng)
        ]
        low, high = area = group[0][1].bounds[:, :2]
        inside = (low > 0).all() and (high < size[:2]).all()
        if inside and not any(
            (low < other[1]).all() and (high > other[0]).all() for other in footprints
        ):
            objects += group
            footprints.append(area)
    return objects, footprints


def _textured(rng: np.random.Generator, objects: list[_Object]) -> TexturedMesh:
    """Gives each object a pattern in three shades, one for the faces that look along each axis."""
    side, per_row = _TEXTURE_SIDE, 8
    atlas = np.zeros((side * -(-len(objects) // per_row), side * 3 * per_row, 3), np.uint8)
    shades = np.array([0.72, 0.88, 1.0]) * 255
    coordinates = []
    for index, (label, mesh) in enumerate(objects):
        metres = float(mesh.extents.max())
        pattern = _shapes if label in (Label.PICTURE, Label.RUG) else _any_pattern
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
        triangles=np.concatenate([mesh.triangles for _, mesh in objects]),
        uv=np.concatenate(coordinates).astype(np.float32),
        texture=atlas,
        labels=np.concatenate([np.full(len(mesh.faces), label) for label, mesh in objects]),
    )


def _floor_plan(rng: np.random.Generator) -> tuple[np.ndarray, list[_Object], np.ndarray]:
    """Returns the room's size, its furniture, and where a camera may stand."""
    size = rng.uniform([4.5, 4.5, 2.5], [8.0, 7.0, 3.2])
    furniture, footprints = _furniture(rng, size)
    axes = (np.arange(_CLEARANCE, extent - _CLEARANCE, 0.05) for extent in size[:2])
    floor = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    for low, high in footprints:
        floor = floor[~((floor > low - _CLEARANCE) & (floor < high + _CLEARANCE)).all(axis=1)]
    return size, furniture, floor


def walkable(number: int) -> Float[np.ndarray, "n 2"]:
    """Returns `furnish(number).walkable`, in a sixth of the time."""
    return _floor_plan(np.random.default_rng(number))[2]


def furnish(number: int) -> Room:
    """Generates the room with this `number`, which is the same every time."""
    rng = np.random.default_rng(number)
    size, furniture, floor = _floor_plan(rng)
    return Room(_textured(rng, [*_shell(rng, size), *furniture]), floor)
