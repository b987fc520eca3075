"""Submaps: the parts of the windows' COLMAP models whose poses have one measured scale."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pycolmap
import scipy.sparse.csgraph

from croco_jax.formats import colmap_files
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap, repair
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.view_graph import ViewGraph
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_MIN_COMMON_POINTS = 5  # Two frames with this many points in common hold each other in place.


def reconstruct_windows(
    windows: Sequence[ViewGraph],
    names: Sequence[str],
    lenses: Sequence[Lens],
    options: colmap.MapperOptions,
    stage: Stage,
    check_pairs: bool = True,
) -> list[Path]:
    """Reconstructs the windows in parallel, and returns the folders of their models.

    Args:
        windows: The view graph of each window.
        names: The path of each frame, from `options.image_folder`.
        lenses: The lens of each frame.
        options: The options of COLMAP.
        stage: Caches each window's models.
        check_pairs: Whether to repair a model that does not explain a pair's matches.
    """

    def reconstruct(window: ViewGraph) -> list[Path]:
        def write_models(folder: Path) -> None:
            for number, model in enumerate(colmap.reconstruct(window, names, lenses, options)):
                checked = repair.repaired(model, window, options) if check_pairs else model
                colmap_files.write_model(checked, folder / str(number))

        key = files.digest(
            [check_pairs, *((pair, edge.fingerprint) for pair, edge in window.items())]
        )
        return files.list_folder(stage.subfolder(key, write_models))

    with host.thread_pool() as pool:
        results = pool.map(reconstruct, windows)
        bar = messages.progress_bar(
            "reconstruct", "window", iterable=results, total=len(windows), delay=3
        )
        return [folder for folders in bar for folder in folders]


def read_submaps(folders: Sequence[Path], split: bool) -> list[Reconstruction]:
    """Reads COLMAP's models as submaps, the largest first.

    Args:
        folders: The folders of the models.
        split: Whether to split each model where its scale is not constrained.
    """
    submaps = [Reconstruction.from_colmap(pycolmap.Reconstruction(folder)) for folder in folders]
    if split:
        submaps = [part for model in submaps for part in _rigid_parts(model)]
    return sorted(submaps, key=lambda submap: -len(submap.cam_from_world))


def _rigid_parts(model: Reconstruction) -> Iterator[Reconstruction]:
    """Cuts a model at each frame without which its other frames would fall apart.

    The parts share only that camera, so their relative scale is arbitrary. They are the biconnected
    components of the graph of frames with common points.
    """
    frames, linked = (
        np.array(list(model.cam_from_world)),
        model.covisibility() >= _MIN_COMMON_POINTS,
    )

    def components(members: np.ndarray) -> list[np.ndarray]:
        among = linked[members][:, members]
        count, labels = scipy.sparse.csgraph.connected_components(among, directed=False)
        return [members[labels == label] for label in range(count)]

    parts = components(np.arange(len(frames)))
    for hinge in range(len(frames)):
        # A hinge is in one part until its own turn.
        index = next(n for n, part in enumerate(parts) if hinge in part)
        if len(part := parts[index]) > 2:
            sides = components(part[part != hinge])
            parts[index : index + 1] = [np.union1d(side, [hinge]) for side in sides]
    return (model.with_frames(frames[part].tolist()) for part in parts if len(part) > 1)
