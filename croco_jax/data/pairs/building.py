"""Building a pair dataset out of parts, by one command or by several side by side."""

import collections
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from croco_jax import buckets, files
from croco_jax.data.jobs import Share
from croco_jax.data.pairs import dataset, parts, plans, splitting, summary
from croco_jax.data.pairs.making import SCRATCH, discard, is_part_folder, make_parts, part_folder
from croco_jax.data.pairs.plans import Source
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.sources import Capture
from croco_jax.data.pairs.unposed import Footage
from croco_jax.data.shards import scratch
from croco_jax.data.sources import NERFSTUDIO
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

_OUTPUTS = (
    dataset.PARTS,
    dataset.UNFINISHED,
    summary.TABLE,
    summary.SHEET,
    summary.HISTOGRAM,
    SCRATCH,
)


def _refuse_nested(out: Path, sources: Sequence[Source]) -> None:
    """A scene and one of its sequences would give the same pairs twice."""
    places = {source.place for source in sources}
    for capture in (source for source in sources if isinstance(source, Capture)):
        for folder in (capture.folder.resolve().parent, *files.listing(capture.folder)):
            place = str(folder.resolve()) if folder.is_dir() else capture.place
            made = [part_folder(out, place, split) for split in (TRAIN, VALIDATION)]
            if place != capture.place and (place in places or any(p.exists() for p in made)):
                raise InputError(
                    f"{capture.folder}: shares frames with {folder}, which is also a source of "
                    f"{out}; use one of the two, and delete any {made[0]}*"
                )


def _refuse_split_projects(out: Path, sources: Sequence[Source]) -> None:
    """Release 0.4.0 took each folder of a nerfstudio project for a scene."""
    for source in sources:
        if isinstance(source, Footage) and source.location.layout == NERFSTUDIO:
            places = (f"{f.resolve()}#footage" for f in files.listing(source.location.path))
            made = (part_folder(out, p, split) for p in places for split in (TRAIN, VALIDATION))
            if stale := [str(folder) for folder in made if folder.exists()]:
                raise InputError(
                    f"{source.location.path}: is one scene, and {out} has its folders as several. "
                    f"Choose another --out, or delete {', '.join(stale)}"
                )


def _make_own(out: Path, orders: Sequence[splitting.Order], alone: bool) -> None:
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


def _tidy(out: Path, orders: Sequence[splitting.Order]) -> list[parts.Part]:
    """Takes out what the orders' parts replace, and gives all that are left."""
    ordered = {part_folder(out, source.place, own.split) for source, _, own in orders}
    # A scene must not stay in a split that it has left, nor be here twice because it was moved.
    twins = {part_folder(out, s.place, split) for s, *_ in orders for split in (TRAIN, VALIDATION)}
    found = dataset.read_parts(out)
    # A part without an identity has a hash of its images, and one of its source's file sizes.
    identities = {order.identity for order in orders}
    names = {(Path(p.scene).name, p.content) for p in found if p.folder in ordered}
    digests = {part.digest for part in found if part.folder in ordered}
    of_frames = {
        part_folder(out, s.place, own.split)
        for s, _, own in orders
        if isinstance(s, Capture | Footage)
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
    found = dataset.read_parts(out)
    if buckets.holds(out):  # What an earlier command has left half uploaded.
        for torn in {*files.listing(out / dataset.PARTS)} - {part.folder for part in found}:
            if is_part_folder(torn):
                discard(out, torn)
    if earlier := sum(part.folder not in ordered for part in found):
        _log.info(f"{out} also holds {earlier} scenes that were added before, in their splits")
    settings = orders[0].settings
    if settings.hold_out_scenes or settings.hold_out_frames:
        for split in {TRAIN, VALIDATION} - {part.split for part in found}:
            _log.warning(f"The split '{split}' has no pairs; hold out another share")
    return found


def _result(out: Path, found: list[parts.Part]) -> dict[str, Any]:
    pairs = sum(sum(part.shards) for part in found)
    held_out = sum(sum(part.shards) for part in found if part.split == VALIDATION)
    counts = sum((collections.Counter(part.counts) for part in found), collections.Counter())
    if flat := counts[plans.NO_PARALLAX]:
        _log.warning(
            f"{flat} of the {pairs} pairs have no parallax, as in a pan or before a flat wall, "
            "and teach little"
        )
    return {
        "pairs": pairs,
        **({"validation_pairs": held_out} if held_out else {}),
        "scenes": len({part.folder.name.removesuffix("-validation") for part in found}),
        **counts,
        "contact_sheet": str(out / summary.SHEET),
        "histogram": str(out / summary.HISTOGRAM),
    }


def build(
    sources: Mapping[str, Source], out: Path, settings: PairSettings, share: Share | None = None
) -> dict[str, Any]:
    """Adds the pairs of `sources` to the dataset in `out`, replacing their earlier ones.

    `sources` are keyed by their identity. Of several commands with a `share` each, the last to
    finish completes the dataset.
    """
    share = share or Share()
    splitting.orders(sources, settings)  # Refuses impossible settings before anything is written.
    with share.output_folder(out, dataset.MARKER, _OUTPUTS):
        if not (out / dataset.MARKER).exists():
            files.write_json(out / dataset.MARKER, {"format": parts.FORMAT})
        files.check_format(
            out / dataset.MARKER, files.read_json(out / dataset.MARKER), parts.FORMAT
        )
        _refuse_nested(out, list(sources.values()))
        _refuse_split_projects(out, list(sources.values()))
        orders = splitting.orders(sources, settings, dataset.read_parts(out, whole=False))
        own_sources = set(share.of(list(sources)))
        own_orders = [order for order in orders if order.identity in own_sources]
        if share.among > 1:
            (out / dataset.UNFINISHED).touch()
        _make_own(out, own_orders, share.among == 1)
        if not share.finish(out, [list(sources), settings.model_dump()]):
            _log.info("This shard is done. The last one to finish completes the dataset")
            own = (part_folder(out, source.place, o.split) for source, _, o in own_orders)
            made = [parts.Part.read(folder) for folder in own if (folder / parts.RECEIPT).exists()]
            return {"pairs": sum(sum(part.shards) for part in made), "complete": False}
        found = _tidy(out, orders)
        summary.write_summary(out, found)
        (out / dataset.UNFINISHED).unlink(missing_ok=True)
        left = scratch(out, SCRATCH)  # A shard that has just begun again may be using it.
        for folder in [left] if share.among == 1 else left.glob("*.old"):
            shutil.rmtree(folder, ignore_errors=True)
    return _result(out, found) | ({"complete": True} if share.among > 1 else {})
