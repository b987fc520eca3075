"""Deciding the parts that each source gets: one for its split, or two if frames are held out."""

import collections
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from croco_jax.data import splits
from croco_jax.data.pairs import dataset
from croco_jax.data.pairs.parts import Part
from croco_jax.data.pairs.plans import Source
from croco_jax.data.pairs.reconstructed import Reconstructed
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.sources import Capture
from croco_jax.data.pairs.unposed import Footage
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import InputError

IN_TIME = (Capture, Footage, Reconstructed)  # Sources whose frames have an order and numbers.


class Order(NamedTuple):
    """For one part."""

    source: Source
    identity: str
    settings: PairSettings


def _split_of(source: Source, share: float, earlier: Sequence[Part]) -> str:
    """A scene that was held out by the same share keeps its split, even under another name."""
    path = source.place.rpartition("#")[0] or source.place
    for part in earlier:
        as_in_format_1 = not part.identity and part.split == splits.of_scene(path, share, True)
        if not part.settings.get("hold_out_frames") and (
            part.hold_out_scenes == share or as_in_format_1
        ):
            return part.split
    return splits.of_scene(path, share)


def _settings_of(
    source: Source, given: PairSettings, earlier: Sequence[Part]
) -> list[PairSettings]:
    frames, scenes = given.hold_out_frames, given.hold_out_scenes
    if frames is None and scenes is None and earlier:  # What was held out stays so.
        frames, scenes = earlier[0].settings.get("hold_out_frames"), earlier[0].hold_out_scenes
        chosen = [earlier[0].split]
    else:
        chosen = [_split_of(source, scenes, earlier) if scenes else TRAIN]
    if frames and not isinstance(source, IN_TIME):
        raise InputError(f"--hold_out_frames: {source.name} has no frames; use --hold_out_scenes")
    shares = {"hold_out_frames": frames or None, "hold_out_scenes": scenes or None}
    return [
        given.model_copy(update=shares | {"split": split})
        for split in ([TRAIN, VALIDATION] if frames else chosen)
    ]


def _renamed(source: Source, given: PairSettings, orphans: Sequence[Part]) -> list[Part]:
    """Finds a source's parts among those of release 0.4.0, which knew it by its name alone."""
    if not isinstance(source, Capture | Footage):  # Only their content hash is a strong one.
        return []
    found = []
    for stored in {json.dumps(part.settings) for part in orphans}:
        with contextlib.suppress(InputError):  # It is raised again when the part is made.
            content = source.plan(PairSettings.checked(json.loads(stored), "")).content
            found += [part for part in orphans if part.content == content]
    return [part._replace(hold_out_scenes=given.hold_out_scenes) for part in found]


def orders(
    sources: Mapping[str, Source], settings: PairSettings, existing: Sequence[Part] = ()
) -> list[Order]:
    """`sources` are keyed by their identity, and `existing` are the dataset's parts so far."""
    known = collections.defaultdict(list)
    for part in existing:
        known[part.folder.name.removesuffix("-validation")].append(part)
        known[part.identity].append(part)
    named = {p.folder for s in sources.values() for p in known[dataset.part_name(s.place)]}
    orphans = [part for part in known[""] if part.folder not in named]
    if not settings.hold_out_scenes and all(part.split == TRAIN for part in orphans):
        orphans = []  # No split could change.
    result = []
    for identity, source in sources.items():
        earlier = known[dataset.part_name(source.place)] or known[identity]
        earlier = earlier or _renamed(source, settings, orphans)
        result += [Order(source, identity, own) for own in _settings_of(source, settings, earlier)]
    return result
