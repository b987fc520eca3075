"""The temporary SQLite database from which COLMAP's mappers read a view graph.

COLMAP creates the tables, but the rows are inserted with `sqlite3`: COLMAP's own writer aborts the
process when the disk is full. A database in memory would serve only `IncrementalPipeline.run`,
which holds the GIL, so windows could not be reconstructed in parallel.
"""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from croco_jax.errors import RunError
from croco_jax.geometry.cameras import Lens
from croco_jax.localization.view_graph import Pair, ViewGraph

_CAMERA = int(pycolmap.SensorType.CAMERA)
# How COLMAP reports that it cannot open the database, or save a mapper's models beside it.
_WRITE_FAILURES = ("No registered database factory", "SQLite error", "Could not open")


@contextlib.contextmanager
def temporary(
    graph: ViewGraph,
    keypoints: Mapping[int, np.ndarray],
    matches: Mapping[Pair, np.ndarray],
    names: Sequence[str],
    lenses: Sequence[Lens],
) -> Iterator[Path]:
    """Yields the path of a database, in a temporary folder of its own.

    Args:
        graph: The verified pairs.
        keypoints: The [n, 2] keypoints of each frame that is in a pair.
        matches: Each pair's [m, 2] matches, as indices of keypoints.
        names: The path of every frame of the sequence, from the image folder.
        lenses: The lens of every frame of the sequence. Frames with equal ones share a camera.

    Raises:
        RunError: If a write into that folder fails, here or in the `with` block.
    """
    with tempfile.TemporaryDirectory(prefix="croco-jax-") as folder:
        path = Path(folder, "database.db")
        try:
            pycolmap.Database.open(path).close()
            with contextlib.closing(sqlite3.connect(path)) as database, database:
                database.execute("PRAGMA synchronous=OFF")
                _insert_images(database, keypoints, names, lenses)
                _insert_pairs(database, graph, matches)
            yield path
        except (sqlite3.OperationalError, RuntimeError, ValueError) as error:
            from_sqlite = isinstance(error, sqlite3.OperationalError)
            if not from_sqlite and not any(text in str(error) for text in _WRITE_FAILURES):
                raise
            raise RunError(
                f"{tempfile.gettempdir()}: COLMAP cannot write its temporary files there, as "
                "happens when the disk is full. Make room, or set TMPDIR to another folder, and "
                "run the same command again"
            ) from error


def _insert(database: sqlite3.Connection, table: str, **row: Any) -> None:
    # A file's name may be any bytes, and COLMAP reads them as text.
    values = ", ".join("CAST(? AS TEXT)" if column == "name" else "?" for column in row)
    database.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({values})", [*row.values()])


def _matrix(values: np.ndarray, dtype: type) -> dict[str, Any]:
    """Returns the columns in which COLMAP stores a matrix."""
    return {"rows": len(values), "cols": values.shape[1], "data": values.astype(dtype).tobytes()}


def _insert_images(
    database: sqlite3.Connection,
    keypoints: Mapping[int, np.ndarray],
    names: Sequence[str],
    lenses: Sequence[Lens],
) -> None:
    """Inserts each camera as a rig of its own, and each image as one frame of that rig."""
    camera_ids: dict[Lens, int] = {}
    for frame, points in keypoints.items():
        if (lens := lenses[frame]) not in camera_ids:
            camera_id = camera_ids[lens] = len(camera_ids) + 1
            camera = lens.to_colmap()
            _insert(
                database,
                "cameras",
                camera_id=camera_id,
                model=int(camera.model),
                width=camera.width,
                height=camera.height,
                params=camera.params.tobytes(),
                prior_focal_length=True,
            )
            _insert(
                database, "rigs", rig_id=camera_id, ref_sensor_id=camera_id, ref_sensor_type=_CAMERA
            )
        image_id, camera_id, name = frame + 1, camera_ids[lens], os.fsencode(names[frame])
        _insert(database, "images", image_id=image_id, name=name, camera_id=camera_id)
        _insert(database, "frames", frame_id=image_id, rig_id=camera_id)
        sensor = {"sensor_id": camera_id, "sensor_type": _CAMERA}
        _insert(database, "frame_data", frame_id=image_id, data_id=image_id, **sensor)
        _insert(database, "keypoints", image_id=image_id, **_matrix(points + 0.5, np.float32))


def _insert_pairs(
    database: sqlite3.Connection, graph: ViewGraph, matches: Mapping[Pair, np.ndarray]
) -> None:
    kinds = pycolmap.TwoViewGeometryConfiguration
    for (first, second), edge in graph.items():
        pose = pycolmap.Rigid3d(edge.second_from_first[:3])
        _insert(
            database,
            "two_view_geometries",
            pair_id=pycolmap.image_pair_to_pair_id(first + 1, second + 1),
            config=int(kinds.PANORAMIC if edge.stationary else kinds.CALIBRATED),
            qvec=np.roll(pose.rotation.quat, 1).tobytes(),  # From xyzw to wxyz.
            tvec=pose.translation.tobytes(),
            **_matrix(matches[first, second], np.uint32),
        )
