"""Stereo footage, with its hints and ground truth, as records for `pack.py`.

The stored format is described in `data/packed_footage.py`.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data import hints, image_ids, packed, packed_footage, sources, splits, stereo_frames
from croco_jax.data.hints import HintStore
from croco_jax.data.packed_footage import FootageIndex, SceneRow
from croco_jax.data.readers import manifest, stereo_footage
from croco_jax.data.scene import Scene, evenly_spaced
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.errors import InputError
from croco_jax.prepare import pack
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)

_ReadDepth = Callable[[], np.ndarray]


class _Pair(NamedTuple):
    """A stereo pair to be packed, by its `left` frame. See `packed_footage.PairRow`."""

    left: StereoFrame
    only_neighbour: bool
    has_hints: tuple[bool, bool]


def is_footage(source: str) -> bool:
    """Tells whether the folder or manifest `source` holds calibrated stereo footage."""
    if buckets.is_bucket_path(source):
        return False
    if not (root := files.local_path(source).resolve()).is_dir():
        return manifest.is_manifest(root) and manifest.read(root).has("second", "baseline")
    locations = sources.find_scenes(root, [sources.STEREO])
    return any(stereo_footage.is_calibrated(location.path, root) for location in locations)


def _serialize_pairs(
    store: HintStore | None, pairs: Sequence[_Pair]
) -> Iterator[tuple[bytes, tuple[str, int]]]:
    """Yields the record of each pair, with its source hash and its image id."""
    features = packed_footage.features()
    for left, _, has_hints in pairs:
        contents, source_hash = {}, hints.source_hash(left)
        for side, frame in enumerate(left.pair()):
            frame.rig.read(left.files[side], side)  # Refuses an unreadable image.
            contents[packed_footage.IMAGES[side]] = left.files[side].read_bytes()
            if store and has_hints[side]:
                contents[packed_footage.HINTS[side]] = store.read(frame, source_hash)
        values = source_hash, image_ids.image_id(left.files[0])
        yield packed_footage.serialize(features, contents), values


def _serialize_depths(readers: Sequence[_ReadDepth]) -> Iterator[tuple[bytes, None]]:
    features = packed_footage.features()
    for read in readers:
        contents = {packed_footage.DEPTH: packed_footage.encode_depth(read())}
        yield packed_footage.serialize(features, contents), None


def _pair_shard(store: HintStore | None, pairs: Sequence[_Pair]) -> pack.Shard:
    # A hint follows from its images, its rig and its settings, so its own file does not count.
    state = [
        [
            pair.left.name,
            *pair[1:],
            pair.left.rig.digest,
            *map(files.size_and_mtime, pair.left.files),
        ]
        for pair in pairs
    ]
    signature = files.digest([state, store and store.settings.digest])
    return pack.Shard(functools.partial(_serialize_pairs, store, pairs), len(pairs), signature)


def _depth_shard(frames_and_readers: Sequence[tuple[StereoFrame, Any]]) -> pack.Shard:
    state = [
        [frame.name, *(files.size_and_mtime(part) for part in read.args if isinstance(part, Path))]
        for frame, read in frames_and_readers
    ]
    serialize = functools.partial(_serialize_depths, [read for _, read in frames_and_readers])
    return pack.Shard(serialize, len(state), files.digest(state))


def _lefts(frames: Sequence[StereoFrame]) -> set[StereoFrame]:
    return {frame._replace(side=0) for frame in frames}


def _select(
    path: str, scenes: list[Scene], split: str | None
) -> tuple[list[StereoFrame], set[StereoFrame], bool]:
    """Returns the training frames, the pairs to pack, and whether those have a validation split."""

    def frames_of(name: str) -> list[StereoFrame]:
        return stereo_frames.frames_of(path, scenes, name, TRAIN)[1]

    has_validation = stereo_frames.has_split(scenes, VALIDATION)
    if not split:
        trained = frames_of(TRAIN if stereo_frames.has_split(scenes, TRAIN) else splits.ALL)
        return trained, _lefts(frames_of(splits.ALL)), has_validation
    # A run on DIR@SPLIT validates on the folder's validation split, unless it trains on that too.
    trained = frames_of(split)
    held_out = _lefts(frames_of(VALIDATION)) if has_validation else set()
    if not held_out or held_out & _lefts(trained):
        return trained, _lefts(trained), False
    return trained, _lefts(trained) | held_out, True


def _hinted_frames(
    store: HintStore, trained: list[StereoFrame], frames: list[StereoFrame]
) -> set[StereoFrame]:
    """Returns those of `frames` that have a hint, as all `trained` ones must."""
    store.require(trained)
    others = list(set(frames) - set(trained))
    found = [frame for frame, has in zip(others, store.have(others), strict=True) if has]
    if len(found) < len(others):
        _log.info(
            f"{store.folder}: lacks the hints of {len(others) - len(found)} images that are not "
            "for training, which are packed without any"
        )
    return {*trained, *found}


def _require_hints_stay(hints_path: str | None, earlier: FootageIndex) -> None:
    if earlier.hint_settings and not hints_path:
        raise InputError(
            "--out: holds this footage with its hints; give --hints=DIR, or choose another --out"
        )


def footage_contents(source: str, hints_path: str | None) -> tuple[pack.Contents, int]:
    """Returns stereo footage, ready for packing, and its number of stereo pairs.

    Args:
        source: A folder of stereo footage. Of `DIR@SPLIT`, only the split's pairs are packed, with
            the pair before and after each.
        hints_path: The folder that `croco-jax hints` wrote, or None to pack no hints.
    """
    path, split = splits.parse_path(source)
    scenes = stereo_frames.open_footage(path, hints.stored_baselines(hints_path))
    trained, selected, has_validation = _select(path, scenes, split)
    numbers = {scene: number for number, scene in enumerate(scenes)}

    def place(frame: StereoFrame) -> tuple[int, int, int]:
        return numbers[frame.scene], frame.position, frame.side

    frames = [frame for left in sorted(selected, key=place) for frame in left.pair()]
    store = HintStore(hints_path, "--hints") if hints_path else None
    hinted = _hinted_frames(store, trained, frames) if store else set()
    pairs = [
        _Pair(left, left not in selected, (left in hinted, left._replace(side=1) in hinted))
        for left in sorted(selected.union(*(left.neighbours() for left in selected)), key=place)
    ]
    readers = host.map_in_threads(lambda f: stereo_frames.ground_truth_reader(f, ""), frames)
    depths = [(frame, read) for frame, read in zip(frames, readers, strict=True) if read]
    shards = [_pair_shard(store, part) for part in pack.in_shards(pairs)]
    shards += map(_depth_shard, pack.in_shards(depths))
    is_list = bool(split and split.lower().endswith(splits.LISTS))
    listed = list(map(place, trained)) if is_list else []

    def describe(values: list[Any]) -> dict[str, Any]:
        rows = zip(pairs, values[: len(pairs)], strict=True)
        return {
            "root": str(scenes[0].root),
            "split": split,
            "listed": listed,
            "has_validation": has_validation,
            "hint_settings": store and store.settings.digest,
            "scenes": list(map(SceneRow.of, scenes)),
            "pairs": [(*place(pair.left)[:2], *pair[1:], *value) for pair, value in rows],
            "ground_truth": [place(frame) for frame, _ in depths],
        }

    names = [pair.left.name for pair in pairs]
    hashes = [hints.source_hash(pair.left) for pair in evenly_spaced(pairs, 8)]
    contents = pack.Contents(
        packed.FOOTAGE,
        FootageIndex,
        layout=", ".join(sorted({scene.layout for scene in scenes})),
        fingerprint=files.digest([names, hashes]),
        stamp=files.digest([[shard.signature for shard in shards], listed or split]),
        names=names,
        shards=shards,
        features=packed_footage.features,
        describe=describe,
        check_replaces=functools.partial(_require_hints_stay, hints_path),
    )
    return contents, len(selected)
