"""Building a pair dataset, with one command or with several in parallel.

`build` makes the sources' parts, removes those that they replace, and writes a summary by which a
person can judge the pairs. `render_rooms` builds the datasets of a config's `rooms` section.
"""

import collections
import contextlib
import logging
import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

from croco_jax.data import pair_dataset
from croco_jax.data.pair_dataset import PairDataset, Part
from croco_jax.data.records import scratch
from croco_jax.data.rooms import MAX_COUNT
from croco_jax.data.sources import NERFSTUDIO
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.formats import images, tables, visualization
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import parts
from croco_jax.prepare.pairs.from_mesh import RoomSource
from croco_jax.prepare.pairs.from_rgbd import RgbdSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.parts import PartSpec
from croco_jax.prepare.pairs.plan import NO_PARALLAX, PairSettings, PairSource
from croco_jax.utils import buckets, files, host, output_folder
from croco_jax.utils.output_folder import JobShard

_log = logging.getLogger(__name__)

_TABLE, _CONTACT_SHEET, _HISTOGRAM = "pairs.csv", "contact_sheet.png", "overlap_histogram.png"
_OUTPUTS = (
    pair_dataset.PARTS,
    pair_dataset.UNFINISHED,
    _TABLE,
    _CONTACT_SHEET,
    _HISTOGRAM,
    parts.SCRATCH,
)
_GRID_ROWS, _PAIRS_PER_ROW, _THUMBNAIL_WIDTH = 6, 3, 224


def build(
    sources: Mapping[str, PairSource],
    out: Path,
    settings: PairSettings,
    shard: JobShard | None = None,
) -> dict[str, Any]:
    """Adds the pairs of some sources to a dataset, in place of any that they gave before.

    Args:
        sources: Each source under its identity, as `inputs.find_sources` returns them.
        out: The dataset's folder, local or in a bucket.
        settings: The user's settings.
        shard: Which of several parallel commands this is. The last to finish completes the dataset.

    Returns:
        The result that `croco-jax pairs` prints.
    """
    shard = shard or JobShard()
    is_sharded, unfinished = shard.total > 1, out / pair_dataset.UNFINISHED
    parts.part_specs(sources, settings)  # Refuses impossible settings before anything is written.
    _restore_marker(out)
    with output_folder.held(out, pair_dataset.MARKER, _OUTPUTS, shard):
        _require_marker(out)
        _refuse_nested_captures(out, sources.values())
        _refuse_split_projects(out, sources.values())

        was_interrupted = not is_sharded and unfinished.exists()
        specs = parts.part_specs(sources, settings, *pair_dataset.survey_parts(out))
        shard_identities = set(shard.select(list(sources)))
        shard_specs = [spec for spec in specs if spec.identity in shard_identities]
        if is_sharded:
            unfinished.touch()
        made = _update_parts(out, shard_specs, is_sharded)
        incomplete = {"pairs": _count_pairs(made), "complete": False}
        if not shard.finish(out, [list(sources), settings.model_dump()]):
            _log.info("This shard is done. The last one to finish completes the dataset")
            return incomplete

        _remove_replaced_parts(out, specs, was_interrupted)
        _refuse_damaged_others(out, specs)
        try:
            all_parts = pair_dataset.read_parts(out)
            _write_summary(out, all_parts)
        except DamagedFileError as error:
            if not is_sharded:
                raise
            _log.warning(f"This shard is done, but a part of another shard is not. {error}")
            return incomplete
        _report_splits(out, specs, all_parts)
        unfinished.unlink(missing_ok=True)
        scratch_folder = scratch(out, parts.SCRATCH)
        # A shard that has just been started again may be using the rest of the scratch folder.
        disposable = list(scratch_folder.glob("*.old")) if is_sharded else [scratch_folder]
        for folder in disposable:
            shutil.rmtree(folder, ignore_errors=True)
    result = _result(out, all_parts)
    if is_sharded:
        result["complete"] = True
    return result


def _has_parts(out: Path) -> bool:
    """Tells whether `out` has a part, finished or not. A name such as scan-20240101 is no proof."""

    def part_folders(name: str) -> list[Path]:
        entries = files.list_folder(out / name) if (out / name).is_dir() else []
        return list(filter(parts.is_part_folder, entries))

    return bool(part_folders(parts.SCRATCH)) or any(
        (folder / name).exists()
        for folder in part_folders(pair_dataset.PARTS)
        for name in (pair_dataset.MANIFEST, pair_dataset.IMAGE_IDS)
    )


def _restore_marker(out: Path) -> None:
    """Writes `dataset.json` again if it is damaged or missing, and parts show `out` to be ours."""
    marker = out / pair_dataset.MARKER
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, DamagedFileError):
        stored = files.read_record(marker)
        is_later = (
            isinstance(version := stored.get("format"), int) and version > pair_dataset.FORMAT
        )
        if is_later or stored == {"format": pair_dataset.FORMAT}:
            return
    if _has_parts(out):
        _log.warning(f"{marker}: is damaged or missing, so it is written again")
        files.write_record(marker, {"format": pair_dataset.FORMAT})


def _require_marker(out: Path) -> None:
    """Writes `dataset.json` into a new dataset, and refuses the user's or a later release's."""
    marker = out / pair_dataset.MARKER
    if not marker.exists():
        files.write_record(marker, {"format": pair_dataset.FORMAT})
    try:
        files.check_format(marker, files.read_record(marker), pair_dataset.FORMAT)
    except DamagedFileError as error:
        raise InputError(
            f"{marker}: was not written by croco-jax, or is damaged; move it, or choose another "
            "--out"
        ) from error


def _refuse_nested_captures(out: Path, sources: Collection[PairSource]) -> None:
    """Refuses a scene together with one of its sequences, which would give the same pairs twice."""
    places = {source.place for source in sources}
    for capture in (s for s in sources if isinstance(s, RgbdSource) and s.folder.is_dir()):
        parent_and_children = [capture.folder.resolve().parent, *files.list_folder(capture.folder)]
        for folder in parent_and_children:
            if not folder.is_dir() or (place := str(folder.resolve())) == capture.place:
                continue
            its_parts = parts.part_folders(out, place)
            if place in places or any(part.exists() for part in its_parts):
                raise InputError(
                    f"{capture.folder}: shares frames with {folder}, which is also a source of "
                    f"{out}; use one of the two, and delete any {its_parts[0]}*"
                )


def _refuse_split_projects(out: Path, sources: Collection[PairSource]) -> None:
    """Refuses a nerfstudio project whose folders release 0.4.0 has stored as separate scenes."""
    for source in sources:
        if isinstance(source, VideoSource) and source.location.layout == NERFSTUDIO:
            places = (f"{f.resolve()}#footage" for f in files.list_folder(source.location.path))
            folders = (f for place in places for f in parts.part_folders(out, place))
            if stale := [str(folder) for folder in folders if folder.exists()]:
                raise InputError(
                    f"{source.location.path}: is one scene, and {out} has its folders as several. "
                    f"Choose another --out, or delete {', '.join(stale)}"
                )


def _update_parts(out: Path, specs: Sequence[PartSpec], is_sharded: bool) -> list[Part]:
    """Makes and returns the parts of `specs`, and discards the old version of any now empty."""
    results = list(parts.make_parts(out, specs))
    empty: list[tuple[Path, str]] = []
    for spec, result in zip(specs, results, strict=True):
        if isinstance(result, str):
            what = "validation pairs" if spec.settings.split == VALIDATION else "pairs"
            empty.append((spec.folder(out), f"{spec.source.name} gives no {what}: {result}"))
    # If all are empty, a flag is probably wrong, and nothing must be dropped. One shard among many
    # may have got only empty sources, which is harmless as long as it has nothing to drop.
    would_drop = any(folder.exists() for folder, _ in empty)
    if len(empty) == len(specs) and (would_drop or not is_sharded):
        raise InputError("\n".join(message for _, message in empty[:5]))
    for folder, message in empty:
        _log.warning(message)
        parts.discard(out, folder)
    return [result for result in results if isinstance(result, Part)]


def _remove_replaced_parts(out: Path, specs: Sequence[PartSpec], was_interrupted: bool) -> None:
    """Discards the parts that those of `specs` replace.

    A scene must not stay in a split that it has left, nor be stored twice because it was moved. If
    an earlier command `was_interrupted`, a part that it had half uploaded goes too.
    """
    current = {spec.folder(out) for spec in specs}
    in_any_split = {f for spec in specs for f in parts.part_folders(out, spec.source.place)}
    with_strong_content = {
        spec.folder(out) for spec in specs if isinstance(spec.source, parts.RECOGNISED_BY_CONTENT)
    }
    existing, unreadable = pair_dataset.survey_parts(out)
    identities = {spec.identity for spec in specs}
    digests = {part.digest for part in existing if part.folder in current}
    contents = {part.content for part in existing if part.folder in with_strong_content}
    named_contents = {(Path(p.scene).name, p.content) for p in existing if p.folder in current}

    def was_moved(part: Part) -> bool:
        if part.identity:
            return part.identity in identities
        # A part of release 0.4.0 has only a hash of its images and one of its source's file sizes.
        return (
            part.digest in digests
            or part.content in contents
            or (Path(part.scene).name, part.content) in named_contents
        )

    for part in existing:
        if part.folder not in current and (was_moved(part) or part.folder in in_any_split):
            parts.discard(out, part.folder)
    may_be_uploads = was_interrupted and buckets.is_bucket_path(out)
    for folder in unreadable.keys() - current:
        is_upload = may_be_uploads and not (folder / pair_dataset.MANIFEST).exists()
        if folder in in_any_split or (is_upload and parts.is_part_folder(folder)):
            parts.discard(out, folder)


def _refuse_damaged_others(out: Path, specs: Sequence[PartSpec]) -> None:
    """Names the damaged parts that cannot be made again, because `specs` lack their sources.

    They are kept, and the dataset counts as finished, since training can use most of their pairs.
    """
    current = {spec.folder(out) for spec in specs}
    existing, unreadable = pair_dataset.survey_parts(out)
    others = [part for part in existing if part.folder not in current]
    errors = [error for folder, error in unreadable.items() if folder not in current]
    errors += filter(None, host.map_in_threads(parts.damage_of, others))
    if errors:
        (out / pair_dataset.UNFINISHED).unlink(missing_ok=True)
        raise DamagedFileError(
            "\n".join(map(str, errors[:5]))
            + f"\nThe given sources are done, but {len(errors)} of the other parts cannot be made "
            "again without theirs. Give those sources too, or delete those parts' folders"
        )


def _report_splits(out: Path, specs: Sequence[PartSpec], all_parts: Sequence[Part]) -> None:
    """Tells the user of scenes from earlier commands, and of a split that has no pairs."""
    current = {spec.folder(out) for spec in specs}
    if earlier := sum(part.folder not in current for part in all_parts):
        _log.info(f"{out} also holds {earlier} scenes that were added before, in their splits")
    settings = specs[0].settings
    if settings.hold_out_scenes or settings.hold_out_frames:
        for split in {TRAIN, VALIDATION} - {part.split for part in all_parts}:
            _log.warning(f"The split '{split}' has no pairs; hold out another fraction")


def _contact_sheet(dataset: PairDataset) -> images.Image:
    """Returns an image grid of pairs that are evenly spaced through the dataset."""
    count = min(len(dataset), _GRID_ROWS * _PAIRS_PER_ROW)
    cells, captions = [], []
    for index in np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist():
        record = dataset[index]
        for encoded in (record.first, record.second):
            image = images.read_image(encoded)
            height = max(1, round(image.shape[0] * _THUMBNAIL_WIDTH / image.shape[1]))
            cells.append(sampling.resize(image, (height, _THUMBNAIL_WIDTH)))
        overlap = "" if math.isnan(record.overlap) else f", overlap {record.overlap:.2f}"
        scene = record.scene.rpartition("/")[2][-20:]
        captions += [f"{scene} {record.first_index}", f"with {record.second_index}{overlap}"]
    columns = 2 * _PAIRS_PER_ROW
    rows = [slice(start, start + columns) for start in range(0, len(cells), columns)]
    return visualization.image_grid([cells[row] for row in rows], [captions[row] for row in rows])


def _write_summary(out: Path, all_parts: list[Part]) -> None:
    """Writes the table of pairs in the order of the records, a contact sheet and a histogram."""
    stored = host.map_in_threads(lambda part: part.read_file(pair_dataset.TABLE), all_parts)
    rows = "".join(table.decode().removeprefix(pair_dataset.CSV_HEADER) for table in stored)
    dataset = PairDataset(out, all_parts)
    overlaps = np.array([float(row[2]) for row in tables.decode_csv(rows) if row[2]])
    title = f"{len(dataset):,} pairs"
    if len(overlaps) < len(dataset):
        title += f", {len(dataset) - len(overlaps):,} of unknown overlap"
    contents = {
        _TABLE: (pair_dataset.CSV_HEADER + rows).encode(),
        _CONTACT_SHEET: images.encode_png(_contact_sheet(dataset)),
        _HISTOGRAM: visualization.histogram_png(overlaps, "overlap", title),
    }
    # Our heading shows an earlier summary to be ours, even if the list of our files is damaged.
    is_ours = False
    with contextlib.suppress(FileNotFoundError), (out / _TABLE).open("rb") as table:
        is_ours = table.read(len(pair_dataset.CSV_HEADER)) == pair_dataset.CSV_HEADER.encode()
    output_folder.publish(out, contents, replaces=contents if is_ours else None)


def _count_pairs(dataset_parts: Sequence[Part]) -> int:
    return sum(sum(part.shards) for part in dataset_parts)


def _result(out: Path, all_parts: Sequence[Part]) -> dict[str, Any]:
    result: dict[str, Any] = {"pairs": _count_pairs(all_parts)}
    if held_out := _count_pairs([part for part in all_parts if part.split == VALIDATION]):
        result["validation_pairs"] = held_out
    counts = sum((collections.Counter(part.counts) for part in all_parts), collections.Counter())
    if counts[NO_PARALLAX]:
        _log.warning(
            f"{counts[NO_PARALLAX]} of the {result['pairs']} pairs have no parallax, as in a pan "
            "or before a flat wall, and teach little"
        )
    return result | {
        "scenes": len({parts.base_name(part) for part in all_parts}),
        **counts,
        "contact_sheet": str(out / _CONTACT_SHEET),
        "histogram": str(out / _HISTOGRAM),
    }


class RoomSettings(PairSettings):
    """The `rooms` section of a config, with which a training run renders its own pairs.

    Attributes:
        count: The number of rooms for training.
        unseen: The number of further rooms for validation.
    """

    count: Annotated[int, pydantic.Field(gt=0, le=MAX_COUNT)]
    unseen: Annotated[int, pydantic.Field(gt=0, le=MAX_COUNT)]


class RoomDatasets(NamedTuple):
    """The folders of two pair datasets: the `training` rooms, and the `unseen` validation rooms."""

    training: Path
    unseen: Path


def render_rooms(section: Mapping[str, Any], folder: Path, write: bool = True) -> RoomDatasets:
    """Renders the pairs that a config's `rooms` section asks for, unless they are intact.

    Args:
        section: The values of `RoomSettings`.
        folder: The folder below which both datasets go.
        write: If False, only return the paths, to which another host writes.
    """
    settings = RoomSettings.checked(section, "rooms.")
    # Other settings get other folders, so the data of an existing run is never replaced.
    folder /= files.digest(settings.stored())[:8]
    datasets = RoomDatasets(folder / "training", folder / "unseen")
    if write:
        training = range(settings.count)
        unseen = range(settings.count, settings.count + settings.unseen)
        for numbers, out in ((training, datasets.training), (unseen, datasets.unseen)):
            build({room.identity(): room for room in map(RoomSource, numbers)}, out, settings)
    return datasets
