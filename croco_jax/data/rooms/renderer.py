"""Rendering images, depth, normals and labels of a mesh, by casting rays with Embree."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose

FIELD_OF_VIEW = 60.0  # Degrees, as in the paper.


class TexturedMesh(NamedTuple):
    """A triangle mesh with one texture atlas and semantic labels.

    Attributes:
        triangles: The corners of each face, in metres.
        uv: Each corner's (column, row) in pixels of `texture`.
        texture: The RGB atlas.
        labels: The class of each face.
    """

    triangles: Float[np.ndarray, "f 3 3"]
    uv: Float[np.ndarray, "f 3 2"]
    texture: UInt8[np.ndarray, "h w 3"]
    labels: Int[np.ndarray, " f"]

    def colors(self, face: np.ndarray, u: np.ndarray, v: np.ndarray) -> images.Image:
        """Returns RGB [h, w, 3] at barycentric `u` and `v` [h, w] of the faces `face` [h, w]."""
        origin, along_u, along_v = (self.uv[:, corner].take(face, axis=0) for corner in range(3))
        uv = origin + (along_u - origin) * u[..., None]
        uv += (along_v - origin) * v[..., None]
        return sampling.sample_at(self.texture, uv[..., 0], uv[..., 1])


def square_camera(size: int) -> Camera:
    """Returns the intrinsics of a rendered view of `size` x `size` pixels."""
    return Camera.from_field_of_view(FIELD_OF_VIEW, (size, size))


class Renderer:
    """A renderer of square views of one mesh.

    A view is given by its 4x4 `cam_from_world`, with OpenCV's axes, and its `size` in pixels per
    side. A ray that hits nothing gives black, depth 0 and label 0.

    Args:
        mesh: A `TexturedMesh`, or a `meshes.ColoredMesh`, which has no labels to render.
    """

    def __init__(self, mesh: Any):
        from embreex import mesh_construction, rtcore_scene

        self._mesh = mesh
        self._scene = rtcore_scene.EmbreeScene(robust=True)
        mesh_construction.TriangleMesh(self._scene, mesh.triangles.astype(np.float32))

    def _cast(self, cam_from_world: Pose, size: int) -> dict[str, np.ndarray]:
        world_from_cam = np.linalg.inv(cam_from_world).astype(np.float32)
        # Directions have z = 1 in the camera's frame, so the distance along one is the depth.
        rays = square_camera(size).unproject(np.ones((size, size), np.float32)).reshape(-1, 3)
        origins = np.tile(world_from_cam[:3, 3], (len(rays), 1))
        hits = self._scene.run(origins, rays @ world_from_cam[:3, :3].T, output=1)
        is_hit = hits["geomID"] >= 0
        return {"is_hit": is_hit.reshape(size, size)} | {
            key: np.where(is_hit, hits[key], 0).reshape(size, size)
            for key in ("primID", "tfar", "u", "v")
        }

    def distances(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Returns the distance to the first surface along each ray, or infinity if there is none.

        `origins` and the unit `directions` are [n, 3], in the world frame.
        """
        hits = self._scene.run(origins.astype(np.float32), directions.astype(np.float32), output=1)
        return np.where(hits["geomID"] >= 0, hits["tfar"], np.inf)

    def depth(self, cam_from_world: Pose, size: int) -> Float[np.ndarray, "h w"]:
        """Renders z in metres."""
        return self._cast(cam_from_world, size)["tfar"]

    def labels(self, cam_from_world: Pose, size: int) -> UInt8[np.ndarray, "h w"]:
        """Renders the class of each pixel."""
        hits = self._cast(cam_from_world, size)
        return (self._mesh.labels[hits["primID"]] * hits["is_hit"]).astype(np.uint8)

    def normals(self, cam_from_world: Pose, size: int) -> Float[np.ndarray, "h w 3"]:
        """Renders unit normals in the camera's frame and facing the camera, as Taskonomy's are."""
        hits = self._cast(cam_from_world, size)
        a, b, c = self._mesh.triangles.swapaxes(0, 1)
        normals = (np.cross(b - a, c - a) @ cam_from_world[:3, :3].T)[hits["primID"]]
        away = (normals * square_camera(size).unproject(hits["tfar"])).sum(axis=-1, keepdims=True)
        return -np.sign(away) * normals / np.linalg.norm(normals, axis=-1, keepdims=True)

    def image(self, cam_from_world: Pose, size: int) -> images.Image:
        """Renders the RGB image, with four rays per pixel for anti-aliasing."""
        hits = self._cast(cam_from_world, 2 * size)
        pixels = self._mesh.colors(hits["primID"], hits["u"], hits["v"])
        return sampling.resize(pixels * hits["is_hit"][..., None], (size, size))
