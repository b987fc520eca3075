"""The sources of pairs in a manifest, which are those of captures and photos under other names."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from croco_jax.data import sources, splits
from croco_jax.data.readers.manifest import INTRINSICS, Manifest
from croco_jax.data.readers.official_pairs import ListedPair
from croco_jax.data.scene import evenly_spaced
from croco_jax.errors import InputError
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.from_official import OfficialPairsSource
from croco_jax.prepare.pairs.from_rgbd import RgbdSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.plan import PairSettings, PairSource, Plan
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_RGBD_COLUMNS = ("depth", "pose", *INTRINSICS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ManifestScene:
    """The name, place and identity of the scene whose rows are `listed`."""

    listed: Manifest

    @property
    def place(self) -> str:
        """The scene, as if it were a folder beside the manifest, and the manifest's name."""
        path = self.listed.path
        return f"{path.parent.resolve()}/{self.listed.rows[0].scene}#{path.name.replace('#', '')}"

    @property
    def name(self) -> str:
        """The manifest's name, followed by the scene's."""
        return _name(self.listed)

    def identity(self) -> str:
        """Hashes a sample of the scene's files."""
        rows, columns = self.listed.rows, ("image", "second", "depth", "pose")
        sample = evenly_spaced(rows, 16)
        paths = ([row.file(c) for row in sample if c in row.cells] for c in columns)
        return files.digest([len(rows), list(map(plan.identity_of_files, paths))])

    def _with_cells(self, planned: Plan) -> Plan:
        """Makes a plan stale when a cell or a pose file changes."""
        cells = [row.cells for row in self.listed.rows]
        poses = [files.size_and_mtime(Path(row["pose"])) for row in cells if "pose" in row]
        return planned._replace(freshness=files.digest([planned.freshness, cells, poses]))


def _name(scene: Manifest) -> str:
    return f"{scene.path.name}/{scene.rows[0].scene}".rstrip("/")


@dataclasses.dataclass(frozen=True)
class _PosedDepth(_ManifestScene, RgbdSource):
    """Rows with depth, poses and intrinsics."""

    def plan(self, settings: PairSettings) -> Plan:
        """Plans pairs by co-visibility."""
        return self._with_cells(super().plan(settings))


@dataclasses.dataclass(frozen=True)
class _Photos(_ManifestScene, VideoSource):
    """Rows whose overlap has to be found by matching."""

    def plan(self, settings: PairSettings) -> Plan:
        """Plans pairs by `settings.method`."""
        return self._with_cells(super().plan(settings))


@dataclasses.dataclass(frozen=True)
class _GivenPairs(OfficialPairsSource):
    """Rows that name both images of a pair."""

    scene: _ManifestScene

    @property
    def place(self) -> str:
        """The place of its `scene`."""
        return self.scene.place

    def plan(self, settings: PairSettings) -> Plan:
        """Plans all pairs, unless the user limits them."""
        limit = {"max_pairs": settings.max_pairs or len(self.pairs)}
        return super().plan(settings.model_copy(update=limit))


def _given_pairs(scene: Manifest) -> _GivenPairs:
    pairs = [
        ListedPair(row.name, row.file("second").relative_to(scene.root).as_posix())
        for row in scene.having("second").rows
        if row.file("image")
    ]
    return _GivenPairs(_name(scene), scene.root, scene.root, pairs, _ManifestScene(listed=scene))


def require_same_rows(first: PairSource, other: PairSource) -> None:
    """Refuses two splits of one scene of a manifest, since a scene makes only one part."""
    is_listed = isinstance(first, _ManifestScene | _GivenPairs)
    if is_listed and first is not other and first.identity() != other.identity():
        raise InputError(f"{first.name}: is named with two splits; give each its own --out")


def _without_held_out(listed: Manifest) -> Manifest:
    """Leaves out the rows for validation and testing, on which pre-training must not train."""
    rows = [row for row in listed.rows if row.split not in (splits.VALIDATION, splits.TEST)]
    if not 0 < len(rows) < len(listed.rows):
        return listed
    _log.info(
        f"{listed.path}: left out its {len(listed.rows) - len(rows)} rows for validation and "
        f"testing; {listed.path}@all takes them too"
    )
    return listed._replace(rows=rows)


def sources_in(listed: Manifest, split_is_named: bool) -> Iterator[PairSource]:
    """Yields a source for each scene of a manifest, by the most telling columns that it fills.

    Args:
        listed: The manifest's rows.
        split_is_named: Whether the user has chosen them with `@SPLIT`. If not, held-out rows are
            left out.
    """
    if not split_is_named:
        listed = _without_held_out(listed)
    if listed.has("depth") and not listed.has("second") and listed.lacks(*_RGBD_COLUMNS):
        _log.warning(
            f"{listed.path}: has depth but no {listed.lacks(*_RGBD_COLUMNS)}, so pairs are found "
            "by matching its images"
        )
    for scene in listed.scenes():
        if scene.has(*_RGBD_COLUMNS):
            frames = scene.having("depth").single_images()
            yield _PosedDepth(sources.listed_scene(frames), listed=frames)
        elif scene.has("second"):
            yield _given_pairs(scene)
        else:
            frames = scene.without("depth")
            yield _Photos(sources.listed_scene(frames), listed=frames)
