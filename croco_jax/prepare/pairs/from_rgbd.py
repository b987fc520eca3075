"""Pairs from posed RGB-D captures, whose overlap is computed from depth and poses."""

import dataclasses
import functools
import itertools
import logging
from pathlib import Path

import numpy as np

from croco_jax.data import sources, view_pairs
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.scene import View
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan

_log = logging.getLogger(__name__)

_BATCH_SIZE = 64  # Pairs whose images are encoded in parallel.


def _empty_reason(views: list[View], posed: int, settings: PairSettings) -> str:
    """Returns the likely cause if `views`, of which `posed` have a pose, give no pairs."""
    if posed < 2:
        within = " within --frames" if settings.frames else ""
        return f"{posed} frames have a pose{within}"
    if len(view_pairs.moving_views(views)) < 2:
        return (
            f"the camera stood still (it moved less than {view_pairs.STATIONARY_METRES * 100:g} cm "
            f"and turned less than {view_pairs.STATIONARY_DEGREES:g} degrees)"
        )
    return f"no two views overlap by {settings.min_overlap}; lower --min_overlap"


@dataclasses.dataclass(frozen=True)
class RgbdSource:
    """The `PairSource` for a capture in the 7-Scenes, ScanNet or TUM layout."""

    location: sources.SceneLocation

    @property
    def name(self) -> str:
        """The capture's path, starting with the folder that the user named."""
        return self.location.name

    @property
    def folder(self) -> Path:
        """The capture's folder."""
        return self.location.path

    @property
    def place(self) -> str:
        """The resolved path of the capture's folder."""
        return str(self.folder.resolve())

    def identity(self) -> str:
        """Hashes a sample of the capture's images, depth maps and poses."""
        return plan.identity_of_folder(self.folder)

    def plan(self, settings: PairSettings) -> Plan:
        """Opens and validates the capture, and plans one shard of co-visible pairs."""
        [scene] = sources.open_scenes([self.location])
        views = settings.select_frames(scene.views, lambda view: view.index)
        poses = [view.cam_from_world for view in views if view.cam_from_world is not None]
        if len(poses) < len(views):
            _log.info(f"{self.name}: left out {len(views) - len(poses)} frames without a pose")
        empty_reason = _empty_reason(views, len(poses), settings)
        geometry = [np.round(poses, 6).tolist(), [view.depth_camera for view in views]]
        paths = (path for view in views for path in view.files)
        hashes = plan.source_hashes(paths, geometry, [view.name for view in views])
        shard = functools.partial(self._records, views, settings)
        return Plan(*hashes, [shard], empty_reason, plan.file_ids(scene.root))

    def _records(
        self, views: list[View], settings: PairSettings, context: BuildContext
    ) -> list[PairRecord]:
        @functools.cache
        def encode(view: View) -> bytes:
            """Returns the view's JPEG, or no bytes if its image cannot be read."""
            try:
                return images.encode_jpeg(sampling.shrink(view.read_image(), settings.size))
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return b""

        max_pairs = settings.max_pairs or plan.PAIRS_PER_SCENE
        rng = np.random.default_rng(settings.seed)
        mined = view_pairs.mine(
            views, settings.min_overlap, max_pairs, rng, context.stage, context.pool, context.report
        )
        kept: list[view_pairs.MinedPair] = []
        while batch := list(itertools.islice(mined, min(_BATCH_SIZE, max_pairs - len(kept)))):
            list(context.pool.map(encode, {view for pair in batch for view in pair[:2]}))
            kept += [pair for pair in batch if encode(pair.first) and encode(pair.second)]
            context.report(f"{len(kept)} pairs")
        position = {view: n for n, view in enumerate(views)}
        kept.sort(key=lambda pair: (position[pair.first], position[pair.second]))
        return [
            plan.mined_record(self.name, pair, encode(pair.first), encode(pair.second))
            for pair in kept
        ]
