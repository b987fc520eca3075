"""Deciding the parts that each source gets: one for its split, or two if frames are held out.

Making the parts of a pair dataset that are missing or out of date.
"""

import collections
import contextlib
import functools
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.data import pair_dataset, splits
from croco_jax.data.pair_dataset import Part
from croco_jax.data.records import scratch
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import InputError, UnusableFileError
from croco_jax.prepare.pairs import homography
from croco_jax.prepare.pairs.from_colmap import ColmapSource
from croco_jax.prepare.pairs.from_rgbd import RgbdSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, PairSource
from croco_jax.utils import buckets, files, host, messages
from croco_jax.utils.stage import Stage, run_once

_log = logging.getLogger(__name__)

IN_TIME = (RgbdSource, VideoSource, ColmapSource)  # Sources whose frames have an order and numbers.


class PartSpec(NamedTuple):
    """For one part."""

    source: PairSource
    identity: str
    settings: PairSettings


def _split_of(source: PairSource, share: float, earlier: Sequence[Part]) -> str:
    """A scene that was held out by the same share keeps its split, even under another name."""
    path = source.place.rpartition("#")[0] or source.place
    for part in earlier:
        as_in_format_1 = not part.identity and part.split == splits.split_scene(path, share, True)
        if not part.settings.get("hold_out_frames") and (
            part.hold_out_scenes == share or as_in_format_1
        ):
            return part.split
    return splits.split_scene(path, share)


def _settings_of(
    source: PairSource, given: PairSettings, earlier: Sequence[Part]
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


def _renamed(source: PairSource, given: PairSettings, orphans: Sequence[Part]) -> list[Part]:
    """Finds a source's parts among those of release 0.4.0, which knew it by its name alone."""
    if not isinstance(source, RgbdSource | VideoSource):  # Only their content hash is a strong one.
        return []
    found = []
    for stored in {json.dumps(part.settings) for part in orphans}:
        with contextlib.suppress(InputError):  # It is raised again when the part is made.
            content = source.plan(PairSettings.checked(json.loads(stored), "")).content
            found += [part for part in orphans if part.content == content]
    return [part._replace(hold_out_scenes=given.hold_out_scenes) for part in found]


def part_specs(
    sources: Mapping[str, PairSource], settings: PairSettings, existing: Sequence[Part] = ()
) -> list[PartSpec]:
    """`sources` are keyed by their identity, and `existing` are the dataset's parts so far."""
    known = collections.defaultdict(list)
    for part in existing:
        known[part.folder.name.removesuffix("-validation")].append(part)
        known[part.identity].append(part)
    named = {p.folder for s in sources.values() for p in known[pair_dataset.part_name(s.place)]}
    orphans = [part for part in known[""] if part.folder not in named]
    if not settings.hold_out_scenes and all(part.split == TRAIN for part in orphans):
        orphans = []  # No split could change.
    result = []
    for identity, source in sources.items():
        earlier = known[pair_dataset.part_name(source.place)] or known[identity]
        earlier = earlier or _renamed(source, settings, orphans)
        result += [
            PartSpec(source, identity, own) for own in _settings_of(source, settings, earlier)
        ]
    return result


SCRATCH = ".scratch"


def part_folder(out: Path, place: str, split: str = TRAIN) -> Path:
    suffix = "-validation" if split == VALIDATION else ""
    return out / pair_dataset.PARTS / (pair_dataset.part_name(place) + suffix)


def is_part_folder(path: Path) -> bool:
    return bool(re.fullmatch(r"[\w-]*-[0-9a-f]{8}(-validation)?", path.name))


def discard(out: Path, part: Path) -> None:
    """Takes a part out of the dataset in one step; the scratch folder is removed later."""
    (out / pair_dataset.UNFINISHED).touch()
    if part.exists() and buckets.is_bucket_path(part):
        (part / pair_dataset.MANIFEST).unlink(missing_ok=True)
        host.map_in_threads(lambda file: file.unlink(), part.iterdir() if part.exists() else ())
    elif part.exists():
        trash = out / SCRATCH / f"{part.name}.old"
        shutil.rmtree(trash, ignore_errors=True)
        trash.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Two shards may finish together.
            part.rename(trash)


def _make_part(
    out: Path,
    threads: int,
    order: PartSpec,
    report: Callable[[str], None] = lambda _: None,
) -> pair_dataset.Part | str:
    """The source's part or, if it gives no pairs, the reason."""
    out = files.any_path(out)  # A new process has yet to set up its access to a bucket.
    source, identity, settings = order
    folder, chosen = part_folder(out, source.place, settings.split), settings.stored()
    old = pair_dataset.Part.read(folder) if (folder / pair_dataset.MANIFEST).exists() else None
    try:
        if settings.method == "transformed":
            plan = homography.plan(source, settings, enlarge=not isinstance(source, VideoSource))
        else:
            plan = source.plan(settings)
    except UnusableFileError as error:  # One among thousands must not stop the rest.
        if old:
            raise
        return str(error)
    signature = files.digest(
        [pair_dataset.FORMAT, source.name, plan.content, plan.freshness, chosen]
    )
    decided: dict[str, Any] = {"identity": identity, "hold_out_scenes": settings.hold_out_scenes}
    if old and old.signature == signature:
        if (kept := old._replace(**decided)) != old and (old.identity or settings.hold_out_scenes):
            pair_dataset.write_manifest(kept)
        return old

    stage = Stage(scratch(out, SCRATCH) / folder.name, signature)
    draft = stage.folder / "part"
    pair_dataset.features()  # While TFDS is being imported, the imports of other threads fail.
    with host.thread_pool(threads) as pool:

        def write(path: Path, make: Callable[[BuildContext], Any]) -> dict[str, Any]:
            context = BuildContext(stage, pool, report, collections.Counter())
            shard = pair_dataset.write_shard(path, make(context))
            return shard._replace(counts=+context.counts)._asdict()

        def write_once(index: int) -> pair_dataset.WrittenShard:
            path = pair_dataset.shard_path(draft, index, len(plan.shards))
            compute = functools.partial(write, path, plan.shards[index])
            record = stage.folder / f"{path.name}.json"
            return pair_dataset.WrittenShard(
                **run_once(record, signature, compute, lambda _: [path])
            )

        try:
            shards = [write_once(index) for index in range(len(plan.shards))]
        except UnusableFileError as error:
            stage.clear()
            if old:
                raise
            return str(error)
    lengths, digest = [s.length for s in shards], files.digest([s.digest for s in shards])
    if not any(lengths):
        stage.clear()
        return plan.why_none
    counts = sum((collections.Counter(s.counts) for s in shards), collections.Counter())
    shots = pair_dataset.shots_of(shards[0].table) if settings.method == "consecutive" else []
    part = pair_dataset.Part(
        draft,
        source.name,
        lengths,
        digest,
        plan.content,
        signature,
        chosen,
        counts,
        shots,
        **decided,
    )
    pair_dataset.write_part_metadata(part, shards, plan.image_id)
    if old:
        now = json.loads(json.dumps(chosen))  # Tuples become lists, as when stored.
        was = PairSettings().model_dump() | old.settings
        changes = [
            f"{k} was {was[k]}" for k in now | old.settings if now.get(k) != old.settings.get(k)
        ]
        why = ", ".join(changes) or "its files have changed"
        _log.warning(f"{source.name}: replacing its {sum(old.shards)} earlier pairs ({why})")
    discard(out, folder)
    files.move_folder(draft, folder, last=pair_dataset.MANIFEST)
    stage.clear()
    return part._replace(folder=folder)


def make_parts(out: Path, orders: Sequence[PartSpec]) -> Iterator[pair_dataset.Part | str]:
    """In their order: a process for each, or all cores on a single one."""
    processes = max(1, min(host.cores(), len(orders)))
    make = functools.partial(_make_part, out, host.cores() // processes)
    with (
        messages.progress_bar("pairs", "scene", total=len(orders)) as bar,
        host.process_map(processes) as run,
    ):

        def report(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        for result in run(
            make if processes > 1 else functools.partial(make, report=report), orders
        ):
            yield result
            bar.update()
