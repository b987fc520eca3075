"""Loading the mesh of a real place for rendering: its colours, its up axis and its floor."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from croco_jax.data.rooms import renderer
from croco_jax.errors import UnusableFileError, system_failure
from croco_jax.geometry import sampling

_log = logging.getLogger(__name__)

SUFFIXES = (".glb", ".ply", ".obj")
_FLOOR_SAMPLES = 4000  # Points that are sampled in search of the floor.
_HEADROOM, _CLEARANCE, _LEVEL_TOLERANCE = 1.9, 0.3, 0.15  # Metres.


class ColoredMesh(NamedTuple):
    """A triangle mesh with vertex colours, textures, or both.

    Attributes:
        triangles: The corners of each face.
        corners: For each corner, its RGB from 0 to 255 or, on a textured face, its (u, v, 0), with
            v pointing down.
        texture: For each face, its index in `textures`, or -1 if it has none.
        textures: RGB images.
    """

    triangles: Float[np.ndarray, "f 3 3"]
    corners: Float[np.ndarray, "f 3 3"]
    texture: np.ndarray
    textures: list[np.ndarray]

    def colors(self, face: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Returns RGB [h, w, 3] at barycentric `u` and `v` [h, w] of the faces `face` [h, w]."""
        weights = np.stack([1 - u - v, u, v], axis=-1).astype(np.float32)
        values = np.einsum("hwk,hwkc->hwc", weights, self.corners[face])
        texture = self.texture[face]
        pixels = values.clip(0, 255).round().astype(np.uint8)
        for number in np.unique(texture[texture >= 0]):
            image, rows = self.textures[number], np.nonzero(texture == number)[0]
            band = slice(rows[0], rows[-1] + 1)
            x, y = (values[band, :, n] % 1 * image.shape[1 - n] - 0.5 for n in (0, 1))
            sampled = sampling.sample_at(image, x, y)
            np.copyto(pixels[band], sampled, where=(texture[band] == number)[..., None])
        return pixels


def _corner_values(
    mesh: Any, textures: dict[int, tuple[int, np.ndarray]]
) -> tuple[np.ndarray, int] | None:
    """Returns a trimesh's `ColoredMesh.corners` and texture index, or None if it has no colour."""
    visual = mesh.visual
    if visual.kind == "texture":
        image = getattr(
            visual.material, "baseColorTexture", getattr(visual.material, "image", None)
        )
        if image is not None and visual.uv is not None and min(image.size) > 2:
            if id(image) not in textures:
                textures[id(image)] = len(textures), np.asarray(image.convert("RGB"))
            uv = np.pad(visual.uv * [1, -1] + [0, 1], ((0, 0), (0, 1)))
            return uv[mesh.faces], textures[id(image)][0]
        colors = visual.vertex_attributes.get("color")  # As glTF has them beside a material.
        if colors is None:
            return None
        scale = 255 / np.iinfo(colors.dtype).max if colors.dtype.kind == "u" else 255
        colors = colors[:, :3] * scale
        return colors[mesh.faces], -1
    if visual.kind == "face":
        return visual.face_colors[:, None, :3].repeat(3, axis=1), -1
    return (visual.vertex_colors[mesh.faces, :3], -1) if visual.kind else None


def _read(path: Path) -> ColoredMesh:
    import trimesh

    try:
        scene: Any = trimesh.load_scene(path, process=False)
    except Exception as error:  # Damage surfaces as almost any exception.
        if system_failure(error):
            raise
        raise UnusableFileError(f"{path}: cannot be read as a mesh ({error!r})") from error
    parts, textures, colored = [], {}, False  # type: ignore[var-annotated]
    for node in scene.graph.nodes_geometry:
        placement, name = scene.graph[node]
        if isinstance(mesh := scene.geometry[name], trimesh.Trimesh) and len(mesh.faces):
            if not (np.abs(mesh.vertices[mesh.faces]) < np.finfo("f4").max).all():
                raise UnusableFileError(f"{path}: some of its vertices are not finite")
            triangles = trimesh.transform_points(mesh.vertices, placement)[mesh.faces]
            corner_values = _corner_values(mesh, textures)
            values, texture = corner_values or (np.full(triangles.shape, 128), -1)
            # Exporters give a degenerate face texture coordinates that are not finite.
            values = np.nan_to_num(values.astype("f4"), posinf=0, neginf=0)
            parts.append((triangles.astype("f4"), values, np.full(len(values), texture)))
            colored |= bool(corner_values)
    if not parts:
        raise UnusableFileError(f"{path}: has no faces; a point cloud cannot be rendered")
    if not colored:
        raise UnusableFileError(
            f"{path}: has no colours, or its textures are missing or compressed (of HM3D, use "
            "the .glb and not the .basis.glb)"
        )
    triangles, corners, numbers = map(np.concatenate, zip(*parts, strict=True))
    if not np.isfinite(triangles).all():
        raise UnusableFileError(f"{path}: some of its vertices are not finite")
    return ColoredMesh(triangles, corners, numbers, [image for _, image in textures.values()])


def _area_vectors(triangles: np.ndarray) -> np.ndarray:
    """Returns each triangle's normal, with the triangle's area as its length."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def read(path: Path, up: str | None) -> ColoredMesh:
    """Reads a mesh in metres, and rotates it so that z points up.

    Args:
        path: A file with one of `SUFFIXES`.
        up: The file's up axis, such as "y" or "-z". If None, it is y or z, whichever more of the
            surface faces.
    """
    mesh = _read(path)
    if not 2 < (extent := float(np.ptp(mesh.triangles.reshape(-1, 3), axis=0).max())) < 200:
        raise UnusableFileError(
            f"{path}: is {extent:.3g} units across; it must be a place, in metres"
        )
    if up is None:
        facing = np.abs(_area_vectors(mesh.triangles)).sum(axis=0)
        up = "y" if facing[1] > facing[2] else "z"
        _log.info(f"{path.name}: {up} is taken to be up; else give --up")
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if up.startswith("-") else 1)
    upright = Rotation.align_vectors([0, 0, 1], axis)[0].as_matrix().astype(np.float32)
    return mesh._replace(triangles=mesh.triangles @ upright.T)


def floor(mesh: ColoredMesh, renderer: renderer.Renderer) -> Float[np.ndarray, "n 3"]:
    """Returns points of `mesh` where a person could stand: level, indoors, and with room around.

    `renderer` casts rays into the same mesh.
    """
    rng, areas = np.random.default_rng(0), _area_vectors(mesh.triangles).astype(float)
    level = np.abs(areas[:, 2]) * (np.abs(areas[:, 2]) > 0.9 * np.linalg.norm(areas, axis=-1))
    if not level.any():
        return np.zeros((0, 3))
    faces = mesh.triangles[rng.choice(len(level), _FLOOR_SAMPLES, p=level / level.sum())]
    points = np.einsum("nk,nkc->nc", rng.dirichlet([1, 1, 1], _FLOOR_SAMPLES), faces)

    def free_distance(height: float, direction: Any) -> np.ndarray:
        return renderer.distances(
            points + np.array([0, 0, height]), np.tile(direction, (len(points), 1))
        )

    around = [(np.cos(angle), np.sin(angle), 0) for angle in np.arange(12) * np.pi / 6]
    walls = np.array(
        [[free_distance(height, direction) for direction in around] for height in (0.5, 1.2, 1.7)]
    )
    below = free_distance(-0.05, (0, 0, -1))
    points = points[
        (free_distance(0.05, (0, 0, 1)) > _HEADROOM)
        & ~((below > 0.25) & (below < 1.5))  # Otherwise it is a table or a bed.
        & (walls.min(axis=(0, 1)) > _CLEARANCE)
        & (np.isfinite(walls[1]).mean(axis=0) >= 0.5)  # Otherwise it is the roof.
    ]
    # Furniture that was scanned from above alone has nothing below it, but a floor beside it.
    above = points[:, None, 2] - points[:, 2]
    lower = ((above > 2 * _LEVEL_TOLERANCE) & (above < 1.5)).sum(axis=1)
    beside = (np.abs(above) < _LEVEL_TOLERANCE).sum(axis=1)
    return points[beside > lower]
