"""The parts of a pair dataset: which ones each source gets, and making those that are out of date.

A part holds the pairs of one source in one split. A source has one part, or two if some of its
frames are held out. A part is written in a scratch folder, and moved into the dataset when whole.
"""

import collections
import contextlib
import functools
import json
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.data import pair_dataset, splits
from croco_jax.data.pair_dataset import Part, WrittenShard
from croco_jax.data.records import scratch
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import DamagedFileError, InputError, UnusableFileError
from croco_jax.prepare.pairs import homography
from croco_jax.prepare.pairs.from_colmap import ColmapSource
from croco_jax.prepare.pairs.from_rgbd import RgbdSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.plan import BuildContext, MakeRecords, PairSettings, PairSource, Plan
from croco_jax.utils import buckets, files, host, messages
from croco_jax.utils.stage import Stage, run_once

_log = logging.getLogger(__name__)

SCRATCH = ".scratch"
SEQUENCE_SOURCES = (RgbdSource, VideoSource, ColmapSource)  # Their frames are ordered and numbered.
# Only these have a `Plan.content` that is strong enough to recognise a moved source by.
RECOGNISED_BY_CONTENT = (RgbdSource, VideoSource)
_VALIDATION_SUFFIX = "-validation"


class PartSpec(NamedTuple):
    """The description of one part that a dataset should have.

    Attributes:
        source: The scene that the pairs come from.
        identity: The result of `source.identity()`.
        settings: The user's settings, with this part's split.
    """

    source: PairSource
    identity: str
    settings: PairSettings

    def folder(self, out: Path) -> Path:
        """Returns this part's folder in the dataset `out`."""
        return part_folder(out, self.source.place, self.settings.split)


def part_folder(out: Path, place: str, split: str = TRAIN) -> Path:
    """Returns the folder in the dataset `out` for one `split` of the source with this `place`."""
    suffix = _VALIDATION_SUFFIX if split == VALIDATION else ""
    return out / pair_dataset.PARTS / (pair_dataset.part_name(place) + suffix)


def part_folders(out: Path, place: str) -> list[Path]:
    """Returns a source's `part_folder` for training and for validation, which need not exist."""
    return [part_folder(out, place, split) for split in (TRAIN, VALIDATION)]


def is_part_folder(path: Path) -> bool:
    """Returns whether `path` has a name that `part_folder` could have given it."""
    return bool(re.fullmatch(rf"[\w-]*-[0-9a-f]{{8}}({_VALIDATION_SUFFIX})?", path.name))


def base_name(part: Part) -> str:
    """Returns the name of a part's folder without its split, which a source's two parts share."""
    return part.folder.name.removesuffix(_VALIDATION_SUFFIX)


def discard(out: Path, folder: Path) -> None:
    """Marks the dataset `out` as unfinished, and takes the part in `folder` out of it in one step.

    A local part moves to the scratch folder, which is deleted later. In a bucket, the manifest is
    deleted first.
    """
    (out / pair_dataset.UNFINISHED).touch()
    if not folder.exists():
        return
    if buckets.is_bucket_path(folder):
        (folder / pair_dataset.MANIFEST).unlink(missing_ok=True)
        if folder.exists():  # In a bucket, a folder disappears with its last file.
            host.map_in_threads(lambda file: file.unlink(), folder.iterdir())
        return
    trash = out / SCRATCH / f"{folder.name}.old"
    shutil.rmtree(trash, ignore_errors=True)
    trash.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError):  # Two commands may finish together.
        folder.rename(trash)


def _scene_split(source: PairSource, fraction: float, earlier: Sequence[Part]) -> str:
    """Returns a scene's split when `fraction` of the scenes is held out.

    If one of its `earlier` parts was split by the same fraction, the scene keeps that split, even
    if it has been renamed since.
    """
    path = source.place.rpartition("#")[0] or source.place
    for part in earlier:
        # Release 0.4.0 stored neither identity nor fraction, and split scenes by another rule.
        split_by_0_4 = not part.identity and part.split == splits.split_scene(path, fraction, True)
        same_fraction = part.hold_out_scenes == fraction or split_by_0_4
        if same_fraction and not part.settings.get("hold_out_frames"):
            return part.split
    return splits.split_scene(path, fraction)


def _settings_per_part(
    source: PairSource, settings: PairSettings, earlier: Sequence[Part]
) -> list[PairSettings]:
    """Returns the settings of each part of a source, given the parts that it had `earlier`."""
    frames, scenes = settings.hold_out_frames, settings.hold_out_scenes
    if frames is None and scenes is None and earlier:  # Without a flag, the split stays as it is.
        frames, scenes = earlier[0].settings.get("hold_out_frames"), earlier[0].hold_out_scenes
        scene_split = earlier[0].split
    else:
        scene_split = _scene_split(source, scenes, earlier) if scenes else TRAIN
    if frames and not isinstance(source, SEQUENCE_SOURCES):
        raise InputError(f"--hold_out_frames: {source.name} has no frames; use --hold_out_scenes")
    fractions = {"hold_out_frames": frames or None, "hold_out_scenes": scenes or None}
    part_splits = [TRAIN, VALIDATION] if frames else [scene_split]
    return [settings.model_copy(update=fractions | {"split": split}) for split in part_splits]


def _mines_footage(source: PairSource, settings: PairSettings) -> bool:
    return isinstance(source, VideoSource) and settings.method == "mined"


def _with_miner(settings: PairSettings, earlier: Sequence[Part]) -> PairSettings:
    """Chooses the latest miner, unless the first one made an `earlier` part with these settings.

    That part must come out the same if its source has moved or its files are damaged, or else a
    run that trains on it could not resume.
    """
    stored = json.loads(json.dumps(settings.stored()))  # Tuples become lists, as when stored.
    if any(part.settings | {"split": ""} == stored | {"split": ""} for part in earlier):
        return settings
    return settings.model_copy(update={"miner": 2})


def _parts_by_content(
    source: PairSource, settings: PairSettings, orphans: Sequence[Part]
) -> list[Part]:
    """Finds a renamed source's parts among those of release 0.4.0, which have no identity."""
    if not isinstance(source, RECOGNISED_BY_CONTENT):
        return []
    matching = []
    for stored in {json.dumps(part.settings) for part in orphans}:
        with contextlib.suppress(InputError):  # It is raised again when the part is made.
            content = source.plan(PairSettings.checked(json.loads(stored), "")).content
            matching += [part for part in orphans if part.content == content]
    return [part._replace(hold_out_scenes=settings.hold_out_scenes) for part in matching]


def _guess_part(folder: Path, existing: Sequence[Part]) -> Part:
    """Returns a stand-in for a part whose manifest is lost, with the split that its name shows."""
    split = VALIDATION if folder.name.endswith(_VALIDATION_SUFFIX) else TRAIN
    fraction = next((part.hold_out_scenes for part in existing if part.hold_out_scenes), None)
    return Part(
        folder, "", [], "", "", "", {"split": split}, identity="?", hold_out_scenes=fraction
    )


def part_specs(
    sources: Mapping[str, PairSource],
    settings: PairSettings,
    existing: Sequence[Part] = (),
    damaged: Collection[Path] = (),
) -> list[PartSpec]:
    """Decides which parts the sources get, and in which splits.

    Args:
        sources: Each source under its identity.
        settings: The user's settings.
        existing: The parts that the dataset already has. Their scenes keep their splits, unless
            `settings` hold out another fraction.
        damaged: The folders of further parts, whose manifests cannot be read.
    """
    by_name, by_identity = collections.defaultdict(list), collections.defaultdict(list)
    for part in existing:
        by_name[base_name(part)].append(part)
        by_identity[part.identity].append(part)
    for folder in damaged:
        guess = _guess_part(folder, existing)
        by_name[base_name(guess)].append(guess)
    names = {pair_dataset.part_name(source.place) for source in sources.values()}
    orphans = [part for part in existing if not part.identity and base_name(part) not in names]
    may_change_split = settings.hold_out_scenes or any(part.split != TRAIN for part in orphans)
    specs = []
    for identity, source in sources.items():
        mines_footage = _mines_footage(source, settings)
        earlier = (
            by_name[pair_dataset.part_name(source.place)]
            or by_identity[identity]
            or _parts_by_content(
                source, settings, orphans if may_change_split or mines_footage else []
            )
        )
        for part_settings in _settings_per_part(source, settings, earlier):
            chosen = _with_miner(part_settings, earlier) if mines_footage else part_settings
            specs.append(PartSpec(source, identity, chosen))
    if kept := sum(_mines_footage(s.source, settings) and s.settings.miner == 1 for s in specs):
        _log.info(
            f"{kept} parts keep the pairs that an earlier release mined, so that training on them "
            "can resume. Another --out would get more pairs from plain or blurred footage"
        )
    return specs


def _plan_of(source: PairSource, settings: PairSettings) -> Plan:
    if settings.method == "transformed":
        return homography.plan(source, settings, enlarge=not isinstance(source, VideoSource))
    return source.plan(settings)


def _write_shards(
    plan: Plan, stage: Stage, draft: Path, threads: int, report: Callable[[str], None]
) -> list[WrittenShard]:
    """Writes a plan's shards into `draft`, except those that an interrupted build has finished."""
    pair_dataset.features()  # While TFDS is being imported, the imports of other threads fail.
    with host.thread_pool(threads) as pool:

        def write(path: Path, make_records: MakeRecords) -> dict[str, Any]:
            context = BuildContext(stage, pool, report, collections.Counter())
            shard = pair_dataset.write_shard(path, make_records(context))
            return shard._replace(counts=+context.counts)._asdict()  # The plus drops zero counts.

        def write_once(index: int) -> WrittenShard:
            path = pair_dataset.shard_path(draft, index, len(plan.shards))
            compute = functools.partial(write, path, plan.shards[index])
            record, signature = stage.folder / f"{path.name}.json", stage.folder.name
            return WrittenShard(**run_once(record, signature, compute, lambda _: [path]))

        return [write_once(index) for index in range(len(plan.shards))]


def _warn_of_replacement(old: Part, new: Part) -> None:
    current = json.loads(json.dumps(new.settings))  # Tuples become lists, as they do when stored.
    previous = PairSettings().model_dump() | old.settings
    changed = [key for key in current | old.settings if current.get(key) != old.settings.get(key)]
    reason = ", ".join(f"{key} was {previous.get(key)}" for key in changed) or (
        "its files have changed" if old.signature != new.signature else "they were damaged"
    )
    _log.warning(f"{new.scene}: replacing its {sum(old.shards)} earlier pairs ({reason})")


def damage_of(part: Part) -> DamagedFileError | None:
    """Returns the error that names a damaged or missing file of `part`, if it has one."""
    try:
        part.verify()
    except DamagedFileError as error:
        return error
    return None


def _warn_of_damage(error: DamagedFileError) -> None:
    _log.warning(f"{str(error).partition(f'; {pair_dataset.REMEDY}')[0]}; making this part again")


def _reuse(old: Part, spec: PartSpec) -> None:
    """Brings the manifest of an intact part, which `spec` would make again, up to date."""
    fraction = spec.settings.hold_out_scenes
    updated = old._replace(identity=spec.identity, hold_out_scenes=fraction)
    # A manifest of release 0.4.0 is left as it is, unless it must now record a split, or it is in a
    # bucket, where checksums save each later command from downloading the part to verify it.
    if not old.checksums and buckets.is_bucket_path(old.folder):
        pair_dataset.write_manifest(pair_dataset.with_checksums(updated))
    elif updated != old and (old.identity or fraction):
        pair_dataset.write_manifest(updated)


def _make_part(
    out: Path, threads: int, spec: PartSpec, report: Callable[[str], None] = lambda _: None
) -> Part | str:
    """Makes a part unless it is up to date and intact, and returns it or why it has no pairs.

    One unusable file among thousands must not stop the rest, so it only makes its part empty. It is
    an error if the part exists, whose pairs would otherwise be dropped.
    """
    out = files.any_path(out)  # A new process has yet to set up its access to a bucket.
    source, identity, settings = spec
    folder, stored_settings = spec.folder(out), settings.stored()
    old = pair_dataset.read_part(folder)
    try:
        plan = _plan_of(source, settings)
    except UnusableFileError as error:
        if old:
            raise
        return str(error)
    signature = files.digest(
        [pair_dataset.FORMAT, source.name, plan.content, plan.freshness, stored_settings]
    )
    if isinstance(old, Part) and old.signature == signature:
        if not (damage := damage_of(old)):
            _reuse(old, spec)
            return old
        _warn_of_damage(damage)
    elif isinstance(old, DamagedFileError):
        _warn_of_damage(old)

    stage = Stage(scratch(out, SCRATCH) / folder.name, signature)
    draft = stage.folder / "part"
    try:
        shards = _write_shards(plan, stage, draft, threads, report)
    except UnusableFileError as error:
        stage.clear()
        if old:
            raise
        return str(error)
    if not any(shard.length for shard in shards):
        stage.clear()
        return plan.empty_reason
    part = Part(
        folder=draft,
        scene=files.printable(source.name),
        shards=[shard.length for shard in shards],
        digest=files.digest([shard.digest for shard in shards]),
        content=plan.content,
        signature=signature,
        settings=stored_settings,
        counts=sum((collections.Counter(shard.counts) for shard in shards), collections.Counter()),
        shots=pair_dataset.shots_of(shards[0].table) if settings.method == "consecutive" else [],
        identity=identity,
        hold_out_scenes=settings.hold_out_scenes,
    )
    part = pair_dataset.write_part_metadata(part, shards, plan.image_id)
    if isinstance(old, Part) and (old.signature, old.digest) != (signature, part.digest):
        _warn_of_replacement(old, part)
    discard(out, folder)
    files.move_folder(draft, folder, last=pair_dataset.MANIFEST)
    stage.clear()
    return part._replace(folder=folder)


def make_parts(out: Path, specs: Sequence[PartSpec]) -> Iterator[Part | str]:
    """Makes the parts of the dataset `out` that are missing, damaged or out of date, on all cores.

    Several parts get a process each. A single one is made in this process, with threads.

    Yields:
        For each of `specs` in order, its part or the reason why it has no pairs.
    """
    processes = max(1, min(host.cores(), len(specs)))
    make = functools.partial(_make_part, out, host.cores() // processes)
    with (
        messages.progress_bar("pairs", "scene", total=len(specs)) as bar,
        host.process_map(processes) as run,
    ):

        def report(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        if processes == 1:  # Other processes cannot reach the progress bar.
            make = functools.partial(make, report=report)
        for result in run(make, specs):
            yield result
            bar.update()
