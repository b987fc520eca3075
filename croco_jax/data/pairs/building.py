"""Building a pair dataset, a part for each source, and only the parts that are out of date."""

import collections
import concurrent.futures
import contextlib
import functools
import json
import logging
import multiprocessing
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from croco_jax import buckets, files, host
from croco_jax.data.jobs import Share
from croco_jax.data.pairs import dataset, parts, plans, records, splitting, summary, transformed
from croco_jax.data.pairs.plans import Source, Workshop
from croco_jax.data.pairs.settings import TRAIN, VALIDATION, PairSettings
from croco_jax.data.pairs.sources import Capture
from croco_jax.data.pairs.unposed import Footage
from croco_jax.data.shards import scratch
from croco_jax.data.stage import Stage
from croco_jax.errors import InputError, UnusableFileError

_log = logging.getLogger(__name__)

_SCRATCH = ".scratch"
_OUTPUTS = (
    dataset.PARTS,
    dataset.UNFINISHED,
    summary.TABLE,
    summary.SHEET,
    summary.HISTOGRAM,
    _SCRATCH,
)


def _part_folder(out: Path, place: str, split: str = TRAIN) -> Path:
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(place.rpartition("#")[0] or place).name)
    return (
        out
        / dataset.PARTS
        / f"{slug[:60]}-{files.digest(place)[:8]}{'-validation' * (split == VALIDATION)}"
    )


def _refuse_nested(out: Path, sources: Sequence[Source]) -> None:
    """A scene and one of its sequences would give the same pairs twice."""
    places = {source.place for source in sources}
    for capture in (source for source in sources if isinstance(source, Capture)):
        for folder in (capture.folder.resolve().parent, *files.listing(capture.folder)):
            place = str(folder.resolve()) if folder.is_dir() else capture.place
            made = [_part_folder(out, place, split) for split in (TRAIN, VALIDATION)]
            if place != capture.place and (place in places or any(p.exists() for p in made)):
                raise InputError(
                    f"{capture.folder}: shares frames with {folder}, which is also a source of "
                    f"{out}; use one of the two, and delete any {made[0]}*"
                )


def _discard(out: Path, part: Path) -> None:
    """Takes a part out of the dataset in one step; the scratch folder is removed later."""
    (out / dataset.UNFINISHED).touch()
    if part.exists() and buckets.holds(part):
        (part / parts.RECEIPT).unlink(missing_ok=True)
        files.for_each(lambda file: file.unlink(), part.iterdir() if part.exists() else ())
    elif part.exists():
        trash = out / _SCRATCH / f"{part.name}.old"
        shutil.rmtree(trash, ignore_errors=True)
        trash.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Two shards may finish together.
            part.rename(trash)


def _make_part(
    out: Path,
    threads: int,
    order: splitting.Order,
    report: Callable[[str], None] = lambda _: None,
) -> parts.Part | str:
    """The source's part or, if it gives no pairs, the reason."""
    out = files.any_path(out)  # A new process has yet to set up its access to a bucket.
    source, settings = order
    folder, chosen = _part_folder(out, source.place, settings.split), settings.stored()
    if settings.method == "transformed":
        plan = transformed.plan(source, settings, enlarge=not isinstance(source, Footage))
    else:
        plan = source.plan(settings)
    signature = files.digest([parts.FORMAT, source.name, plan.content, plan.freshness, chosen])
    old = parts.Part.read(folder) if (folder / parts.RECEIPT).exists() else None
    if old and old.signature == signature:
        return old

    stage = Stage(scratch(out, _SCRATCH) / folder.name, signature)
    draft, shards = stage.folder / "part", []
    records.features()  # While TFDS is being imported, the imports of other threads fail.
    with host.thread_pool(threads) as pool:
        for index, make in enumerate(plan.shards):
            path = parts.shard_path(draft, index, len(plan.shards))
            receipt = stage.folder / f"shard-{index}.json"
            if not (receipt.exists() and path.exists()):
                shop = Workshop(stage, pool, report, collections.Counter())
                try:
                    shard = parts.write_shard(path, make(shop))
                except UnusableFileError as error:  # One among thousands must not stop the rest.
                    stage.clear()
                    if old:
                        raise
                    return str(error)
                files.write_json(receipt, shard._replace(counts=+shop.counts))
            shards.append(parts.Shard(*files.read_json(receipt)))
    lengths, digest = [s.length for s in shards], files.digest([s.digest for s in shards])
    if not any(lengths):
        stage.clear()
        return plan.why_none
    counts = sum((collections.Counter(s.counts) for s in shards), collections.Counter())
    shots = parts.shots_of(shards[0].table) if settings.method == "consecutive" else []
    part = parts.Part(
        draft, source.name, lengths, digest, plan.content, signature, chosen, counts, shots
    )
    parts.describe(part, shards)
    if old:
        now = json.loads(json.dumps(chosen))  # Tuples become lists, as when stored.
        was = PairSettings().model_dump() | old.settings
        changes = [
            f"{k} was {was[k]}" for k in now | old.settings if now.get(k) != old.settings.get(k)
        ]
        why = ", ".join(changes) or "its files have changed"
        _log.warning(f"{source.name}: replacing its {sum(old.shards)} earlier pairs ({why})")
    _discard(out, folder)
    files.move_folder(draft, folder, last=parts.RECEIPT)
    stage.clear()
    return part._replace(folder=folder)


def _make_parts(out: Path, orders: Sequence[splitting.Order]) -> Iterator[parts.Part | str]:
    """In their order: a process for each, or all cores on a single one."""
    processes = max(1, min(host.cores(), len(orders)))
    make = functools.partial(_make_part, out, host.cores() // processes)
    with host.progress_bar("pairs", "scene", total=len(orders)) as bar:

        def report(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        if processes == 1:
            for order in orders:
                yield make(order, report)
                bar.update()
            return
        pool = concurrent.futures.ProcessPoolExecutor(
            processes, multiprocessing.get_context("spawn"), host.start_worker
        )
        try:
            for result in pool.map(make, orders):
                yield result
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)


def _make_own(out: Path, orders: Sequence[splitting.Order], alone: bool) -> None:
    results = list(_make_parts(out, orders))
    barren = [(o, why) for o, why in zip(orders, results, strict=True) if isinstance(why, str)]
    reasons = [
        f"{source.name} gives no {'validation ' * (own.split == VALIDATION)}pairs: {why}"
        for (source, own), why in barren
    ]
    replaced = any(_part_folder(out, s.place, own.split).exists() for (s, own), _ in barren)
    if len(barren) == len(orders) and (alone or replaced):  # Likely a wrong flag: drop nothing.
        raise InputError("\n".join(reasons[:5]))
    for ((source, own), _), reason in zip(barren, reasons, strict=True):
        _log.warning(reason)
        _discard(out, _part_folder(out, source.place, own.split))


def _tidy(out: Path, orders: Sequence[splitting.Order]) -> list[parts.Part]:
    """Takes out what the orders' parts replace, and gives all that are left."""
    ordered = {_part_folder(out, source.place, own.split) for source, own in orders}
    # A scene must not stay in a split that it has left, nor be here twice because it was moved.
    twins = {_part_folder(out, s.place, split) for s, _ in orders for split in (TRAIN, VALIDATION)}
    found = dataset.read_parts(out)
    identities = {(Path(part.scene).name, part.content) for part in found if part.folder in ordered}
    for part in found:
        moved = (Path(part.scene).name, part.content) in identities
        if part.folder not in ordered and (moved or part.folder in twins):
            _discard(out, part.folder)
    found = dataset.read_parts(out)
    if buckets.holds(out):  # What an earlier command has left half uploaded.
        for torn in {*files.listing(out / dataset.PARTS)} - {part.folder for part in found}:
            _discard(out, torn)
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
    sources: Sequence[Source], out: Path, settings: PairSettings, share: Share | None = None
) -> dict[str, Any]:
    """Adds the pairs of `sources` to the dataset in `out`, replacing their earlier ones.

    Of several commands with a `share` each, the last to finish completes the dataset.
    """
    share, orders = share or Share(), splitting.orders(sources, settings)
    with share.output_folder(out, dataset.MARKER, _OUTPUTS):
        if not (out / dataset.MARKER).exists():
            files.write_json(out / dataset.MARKER, {"format": parts.FORMAT})
        files.check_format(
            out / dataset.MARKER, files.read_json(out / dataset.MARKER), parts.FORMAT
        )
        _refuse_nested(out, sources)
        if share.among > 1:
            (out / dataset.UNFINISHED).touch()
        _make_own(out, share.of(orders), share.among == 1)
        if not share.finish(out, [[source.name for source in sources], settings.model_dump()]):
            _log.info("This shard is done. The last one to finish completes the dataset")
            own = (_part_folder(out, source.place, o.split) for source, o in share.of(orders))
            made = [parts.Part.read(folder) for folder in own if (folder / parts.RECEIPT).exists()]
            return {"pairs": sum(sum(part.shards) for part in made), "complete": False}
        found = _tidy(out, orders)
        summary.write_summary(out, found)
        (out / dataset.UNFINISHED).unlink(missing_ok=True)
        left = scratch(out, _SCRATCH)  # A shard that has just begun again may be using it.
        for folder in [left] if share.among == 1 else left.glob("*.old"):
            shutil.rmtree(folder, ignore_errors=True)
    return _result(out, found) | ({"complete": True} if share.among > 1 else {})
