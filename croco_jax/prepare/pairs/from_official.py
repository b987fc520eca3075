"""Pairs in the layouts of CroCo's official data: Habitat renderings and crops of real images."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.readers import official_pairs
from croco_jax.data.readers.official_pairs import ListedPair
from croco_jax.data.sources import scene_name
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.plan import BuildContext, MakeRecords, PairSettings, Plan

_log = logging.getLogger(__name__)

_PAIRS_PER_SHARD = 5000
_JPEG_SIGNATURE = b"\xff\xd8"


@dataclasses.dataclass(frozen=True)
class OfficialPairsSource:
    """The `PairSource` for one Habitat scene or one set of real crops.

    Attributes:
        name: The scene's name in records.
        folder: The folder of the scene or of the set.
        root: The folder that the user named.
        pairs: The paths of the images, relative to `root`.
    """

    name: str
    folder: Path
    root: Path
    pairs: list[ListedPair]

    @property
    def place(self) -> str:
        """The resolved path of the folder, and which of the two layouts it has."""
        return f"{self.folder.resolve()}#{'habitat' if self.pairs[0].is_habitat else 'crops'}"

    def identity(self) -> str:
        """Hashes a sample of the images."""
        return plan.identity_of_files([self.root / name for pair in self.pairs for name in pair])

    def plan(self, settings: PairSettings) -> Plan:
        """Filters the pairs by overlap, draws up to `max_pairs` of them, and plans their shards."""
        overlaps = official_pairs.read_overlaps(self.root, self.pairs)
        # An unknown overlap is NaN, which is not below anything, so such pairs are kept.
        chosen = [n for n, overlap in enumerate(overlaps) if not overlap < settings.min_overlap]
        reason = "none of its images can be read" if chosen else "all are below --min_overlap"
        # A set of crops does not say which of its many scenes a pair shows, so it is not capped.
        default_cap = plan.PAIRS_PER_SCENE if self.pairs[0].is_habitat else len(chosen)
        max_pairs = settings.max_pairs or default_cap
        if len(chosen) > max_pairs:
            rng = np.random.default_rng(settings.seed)
            chosen = sorted(rng.choice(chosen, max_pairs, replace=False).tolist())
        names = [name for n in chosen for name in self.pairs[n]]
        hashes = plan.source_hashes((self.root / name for name in names), str(overlaps), names)
        shards: list[MakeRecords] = [
            functools.partial(self._records, chosen[n : n + _PAIRS_PER_SHARD], overlaps, settings)
            for n in range(0, len(chosen), _PAIRS_PER_SHARD)
        ]
        return Plan(*hashes, shards, reason, plan.file_ids(self.root))

    def _records(
        self,
        chosen: list[int],
        overlaps: list[float],
        settings: PairSettings,
        context: BuildContext,
    ) -> Iterator[PairRecord]:
        def encode(name: str) -> bytes:
            image = images.read_image(self.root / name)
            content = (self.root / name).read_bytes()
            if min(image.shape[:2]) <= settings.size and content.startswith(_JPEG_SIGNATURE):
                return content  # Encoding it again would only lose quality.
            return images.encode_jpeg(sampling.shrink(image, settings.size))

        def record(n: int) -> PairRecord | None:
            try:
                first, second = map(encode, self.pairs[n])
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return None
            return PairRecord(
                first, second, self.name, *self.pairs[n], 2 * n, 2 * n + 1, overlaps[n]
            )

        context.report(f"pair {chosen[0]}/{len(self.pairs)}")
        return filter(None, context.pool.map(record, chosen))


def group_pairs(pairs: list[ListedPair], base: Path, root: Path) -> Iterator[OfficialPairsSource]:
    """Groups pairs into one source for each Habitat scene and each set of crops.

    Args:
        pairs: Paths of images, which are absolute or relative to `base`.
        base: The folder of the index that lists them, or `root`.
        root: The folder that the user named, to which the sources' paths will be relative.
    """
    groups: dict[tuple[str, bool], list[ListedPair]] = collections.defaultdict(list)
    prefix = "" if base == root else f"{base.relative_to(root).as_posix()}/"
    for listed in pairs:
        folder = listed.first.rpartition("/")[0]
        if not listed.is_habitat:
            crops = re.match(r".*_crops(?=/|$)", folder, re.IGNORECASE)
            folder = crops[0] if crops else ""
        pair = ListedPair(*(name if name.startswith("/") else prefix + name for name in listed))
        groups[folder.lstrip("/"), listed.is_habitat].append(pair)
    for (folder, _), group in groups.items():
        yield OfficialPairsSource(scene_name(base / folder, root), base / folder, root, group)
