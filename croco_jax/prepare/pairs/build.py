"""What lets a person judge a pair dataset: its table, a contact sheet and a histogram.

Building a pair dataset out of parts, by one command or by several side by side.

The `rooms` section of a config, with which a run renders its own pairs.
"""

import collections
import csv
import io
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from croco_jax.data import pair_dataset
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.records import scratch
from croco_jax.data.sources import NERFSTUDIO
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import parts, plan
from croco_jax.prepare.pairs.from_rgbd import RgbdSource, RoomSource
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.parts import SCRATCH, discard, is_part_folder, make_parts, part_folder
from croco_jax.prepare.pairs.plan import PairSettings, PairSource
from croco_jax.utils import buckets, files, host, output_folder
from croco_jax.utils.output_folder import JobShard

_log = logging.getLogger(__name__)

TABLE, SHEET, HISTOGRAM = "pairs.csv", "contact_sheet.png", "overlap_histogram.png"
_ROWS, _PAIRS_A_ROW, _WIDTH = 6, 3, 224


def _contact_sheet(dataset: PairDataset) -> images.Image:
    count = min(len(dataset), _ROWS * _PAIRS_A_ROW)
    cells, captions = [], []
    for index in np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist():
        record = dataset[index]
        for encoded in (record.first, record.second):
            image = images.read_image(encoded)
            height = max(1, round(image.shape[0] * _WIDTH / image.shape[1]))
            cells.append(sampling.resize(image, (height, _WIDTH)))
        overlap = "" if math.isnan(record.overlap) else f", overlap {record.overlap:.2f}"
        scene = record.scene.rpartition("/")[2][-20:]
        captions += [f"{scene} {record.first_index}", f"with {record.second_index}{overlap}"]
    rows = [
        slice(start, start + 2 * _PAIRS_A_ROW) for start in range(0, 2 * count, 2 * _PAIRS_A_ROW)
    ]
    return visualization.image_grid([cells[row] for row in rows], [captions[row] for row in rows])


def write_summary(folder: Path, found: list[pair_dataset.Part]) -> None:
    """The table's rows are in the order of the dataset's records."""
    tables = host.map_in_threads(lambda part: (part.folder / TABLE).read_bytes().decode(), found)
    rows = "".join(table.removeprefix(pair_dataset.CSV_HEADER) for table in tables)
    dataset = PairDataset(folder, found)
    overlaps = np.array([float(row[2]) for row in csv.reader(io.StringIO(rows)) if row[2]])
    title = f"{len(dataset):,} pairs"
    if len(overlaps) < len(dataset):
        title += f", {len(dataset) - len(overlaps):,} of unknown overlap"
    contents = {
        TABLE: (pair_dataset.CSV_HEADER + rows).encode(),
        SHEET: images.encode_png(_contact_sheet(dataset)),
        HISTOGRAM: visualization.histogram_png(overlaps, "overlap", title),
    }
    output_folder.publish(folder, contents)


_OUTPUTS = (
    pair_dataset.PARTS,
    pair_dataset.UNFINISHED,
    TABLE,
    SHEET,
    HISTOGRAM,
    SCRATCH,
)


def _refuse_nested(out: Path, sources: Sequence[PairSource]) -> None:
    """A scene and one of its sequences would give the same pairs twice."""
    places = {source.place for source in sources}
    for capture in (source for source in sources if isinstance(source, RgbdSource)):
        for folder in (capture.folder.resolve().parent, *files.list_folder(capture.folder)):
            place = str(folder.resolve()) if folder.is_dir() else capture.place
            made = [part_folder(out, place, split) for split in (TRAIN, VALIDATION)]
            if place != capture.place and (place in places or any(p.exists() for p in made)):
                raise InputError(
                    f"{capture.folder}: shares frames with {folder}, which is also a source of "
                    f"{out}; use one of the two, and delete any {made[0]}*"
                )


def _refuse_split_projects(out: Path, sources: Sequence[PairSource]) -> None:
    """Release 0.4.0 took each folder of a nerfstudio project for a scene."""
    for source in sources:
        if isinstance(source, VideoSource) and source.location.layout == NERFSTUDIO:
            places = (f"{f.resolve()}#footage" for f in files.list_folder(source.location.path))
            made = (part_folder(out, p, split) for p in places for split in (TRAIN, VALIDATION))
            if stale := [str(folder) for folder in made if folder.exists()]:
                raise InputError(
                    f"{source.location.path}: is one scene, and {out} has its folders as several. "
                    f"Choose another --out, or delete {', '.join(stale)}"
                )


def _make_own(out: Path, orders: Sequence[parts.PartSpec], alone: bool) -> None:
    results = list(make_parts(out, orders))
    barren = [(o, why) for o, why in zip(orders, results, strict=True) if isinstance(why, str)]
    reasons = [
        f"{source.name} gives no {'validation ' * (own.split == VALIDATION)}pairs: {why}"
        for (source, _, own), why in barren
    ]
    replaced = any(part_folder(out, s.place, own.split).exists() for (s, _, own), _ in barren)
    if len(barren) == len(orders) and (alone or replaced):  # Likely a wrong flag: drop nothing.
        raise InputError("\n".join(reasons[:5]))
    for ((source, _, own), _), reason in zip(barren, reasons, strict=True):
        _log.warning(reason)
        discard(out, part_folder(out, source.place, own.split))


def _tidy(out: Path, orders: Sequence[parts.PartSpec]) -> list[pair_dataset.Part]:
    """Takes out what the orders' parts replace, and gives all that are left."""
    ordered = {part_folder(out, source.place, own.split) for source, _, own in orders}
    # A scene must not stay in a split that it has left, nor be here twice because it was moved.
    twins = {part_folder(out, s.place, split) for s, *_ in orders for split in (TRAIN, VALIDATION)}
    found = pair_dataset.read_parts(out)
    # A part without an identity has a hash of its images, and one of its source's file sizes.
    identities = {order.identity for order in orders}
    names = {(Path(p.scene).name, p.content) for p in found if p.folder in ordered}
    digests = {part.digest for part in found if part.folder in ordered}
    of_frames = {
        part_folder(out, s.place, own.split)
        for s, _, own in orders
        if isinstance(s, RgbdSource | VideoSource)
    }
    contents = {part.content for part in found if part.folder in of_frames}
    for part in found:
        moved = part.identity in identities or (
            not part.identity
            and (
                part.digest in digests
                or part.content in contents
                or (Path(part.scene).name, part.content) in names
            )
        )
        if part.folder not in ordered and (moved or part.folder in twins):
            discard(out, part.folder)
    found = pair_dataset.read_parts(out)
    if buckets.is_bucket_path(out):  # What an earlier command has left half uploaded.
        for torn in {*files.list_folder(out / pair_dataset.PARTS)} - {
            part.folder for part in found
        }:
            if is_part_folder(torn):
                discard(out, torn)
    if earlier := sum(part.folder not in ordered for part in found):
        _log.info(f"{out} also holds {earlier} scenes that were added before, in their splits")
    settings = orders[0].settings
    if settings.hold_out_scenes or settings.hold_out_frames:
        for split in {TRAIN, VALIDATION} - {part.split for part in found}:
            _log.warning(f"The split '{split}' has no pairs; hold out another share")
    return found


def _result(out: Path, found: list[pair_dataset.Part]) -> dict[str, Any]:
    pairs = sum(sum(part.shards) for part in found)
    held_out = sum(sum(part.shards) for part in found if part.split == VALIDATION)
    counts = sum((collections.Counter(part.counts) for part in found), collections.Counter())
    if flat := counts[plan.NO_PARALLAX]:
        _log.warning(
            f"{flat} of the {pairs} pairs have no parallax, as in a pan or before a flat wall, "
            "and teach little"
        )
    return {
        "pairs": pairs,
        **({"validation_pairs": held_out} if held_out else {}),
        "scenes": len({part.folder.name.removesuffix("-validation") for part in found}),
        **counts,
        "contact_sheet": str(out / SHEET),
        "histogram": str(out / HISTOGRAM),
    }


def build(
    sources: Mapping[str, PairSource],
    out: Path,
    settings: PairSettings,
    share: JobShard | None = None,
) -> dict[str, Any]:
    """Adds the pairs of `sources` to the dataset in `out`, replacing their earlier ones.

    `sources` are keyed by their identity. Of several commands with a `share` each, the last to
    finish completes the dataset.
    """
    share = share or JobShard()
    parts.part_specs(sources, settings)  # Refuses impossible settings before anything is written.
    with output_folder.held(out, pair_dataset.MARKER, _OUTPUTS, share):
        if not (out / pair_dataset.MARKER).exists():
            files.write_json(out / pair_dataset.MARKER, {"format": pair_dataset.FORMAT})
        files.check_format(
            out / pair_dataset.MARKER,
            files.read_json(out / pair_dataset.MARKER),
            pair_dataset.FORMAT,
        )
        _refuse_nested(out, list(sources.values()))
        _refuse_split_projects(out, list(sources.values()))
        orders = parts.part_specs(sources, settings, pair_dataset.read_parts(out, whole=False))
        own_sources = set(share.select(list(sources)))
        own_orders = [order for order in orders if order.identity in own_sources]
        if share.total > 1:
            (out / pair_dataset.UNFINISHED).touch()
        _make_own(out, own_orders, share.total == 1)
        if not share.finish(out, [list(sources), settings.model_dump()]):
            _log.info("This shard is done. The last one to finish completes the dataset")
            own = (part_folder(out, source.place, o.split) for source, _, o in own_orders)
            made = [
                pair_dataset.Part.read(folder)
                for folder in own
                if (folder / pair_dataset.MANIFEST).exists()
            ]
            return {"pairs": sum(sum(part.shards) for part in made), "complete": False}
        found = _tidy(out, orders)
        write_summary(out, found)
        (out / pair_dataset.UNFINISHED).unlink(missing_ok=True)
        left = scratch(out, SCRATCH)  # A shard that has just begun again may be using it.
        for folder in [left] if share.total == 1 else left.glob("*.old"):
            shutil.rmtree(folder, ignore_errors=True)
    return _result(out, found) | ({"complete": True} if share.total > 1 else {})


class RoomSettings(PairSettings):
    count: pydantic.PositiveInt
    unseen: pydantic.PositiveInt  # Further rooms, for validation.


class RoomDatasets(NamedTuple):
    training: Path
    unseen: Path


def render_rooms(section: Mapping[str, Any], folder: Path, write: bool = True) -> RoomDatasets:
    """Without `write`, only says where another host puts them."""
    settings = RoomSettings.checked(section, "rooms.")
    # Other settings get other folders, which leaves the data of an existing run as it is.
    folder /= files.digest(settings.stored())[:8]
    rendered = RoomDatasets(folder / "training", folder / "unseen")
    rooms = [RoomSource(number) for number in range(settings.count + settings.unseen)]
    if write:
        for some, out in zip(
            (rooms[: settings.count], rooms[settings.count :]), rendered, strict=True
        ):
            build({room.identity(): room for room in some}, out, settings)
    return rendered
