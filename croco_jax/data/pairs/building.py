"""Building a pair dataset, a part for each source, and only the parts that are out of date."""

import concurrent.futures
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
from croco_jax.data.pairs import dataset, parts, records, summary
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.sources import Capture, Source, Workshop
from croco_jax.data.shards import scratch
from croco_jax.data.stage import Stage
from croco_jax.errors import InputError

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


def _part_folder(out: Path, place: str) -> Path:
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(place.rpartition("#")[0] or place).name)
    return out / dataset.PARTS / f"{slug[:60]}-{files.digest(place)[:8]}"


def _refuse_nested(out: Path, sources: Sequence[Source]) -> None:
    """A scene and one of its sequences would give the same pairs twice."""
    places = {source.place for source in sources}
    for capture in (source for source in sources if isinstance(source, Capture)):
        for folder in (capture.folder.resolve().parent, *files.listing(capture.folder)):
            place = str(folder.resolve()) if folder.is_dir() else capture.place
            if place != capture.place and (place in places or _part_folder(out, place).exists()):
                raise InputError(
                    f"{capture.folder}: shares frames with {folder}, which is also a source of "
                    f"{out}; use one of the two, and delete any {_part_folder(out, place)}"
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
        part.rename(trash)


def _make_part(
    out: Path,
    settings: PairSettings,
    threads: int,
    source: Source,
    report: Callable[[str], None] = lambda _: None,
) -> parts.Part | str:
    """The source's part or, if it gives no pairs, the reason."""
    out = files.any_path(out)  # A new process has yet to set up its access to a bucket.
    folder, plan = _part_folder(out, source.place), source.plan(settings)
    chosen = settings.model_dump()
    signature = files.digest([parts.FORMAT, source.name, plan.content, plan.freshness, chosen])
    old = parts.Part.read(folder) if (folder / parts.RECEIPT).exists() else None
    if old and old.signature == signature:
        return old

    stage = Stage(scratch(out, _SCRATCH) / folder.name, signature)
    draft, shards = stage.folder / "part", []
    records.features()  # While TFDS is being imported, the imports of other threads fail.
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for index, make in enumerate(plan.shards):
            path = parts.shard_path(draft, index, len(plan.shards))
            receipt = stage.folder / f"shard-{index}.json"
            if not (receipt.exists() and path.exists()):
                made = make(Workshop(stage, pool, report))
                files.write_json(receipt, parts.write_shard(path, made))
            shards.append(parts.Shard(*files.read_json(receipt)))
    lengths, digest = [s.length for s in shards], files.digest([s.digest for s in shards])
    if not any(lengths):
        stage.clear()
        return plan.why_none
    part = parts.Part(draft, source.name, lengths, digest, plan.content, signature, chosen)
    parts.describe(part, shards)
    if old:
        now = json.loads(json.dumps(chosen))  # Tuples become lists, as when stored.
        changes = [f"{key} was {was}" for key, was in old.settings.items() if now.get(key) != was]
        why = ", ".join(changes) or "its files have changed"
        _log.warning(f"{source.name}: replacing its {sum(old.shards)} earlier pairs ({why})")
    _discard(out, folder)
    files.move_folder(draft, folder, last=parts.RECEIPT)
    stage.clear()
    return part._replace(folder=folder)


def _make_parts(
    out: Path, settings: PairSettings, sources: Sequence[Source]
) -> Iterator[parts.Part | str]:
    """In the order of `sources`: a process for each, or all cores on a single one."""
    processes = min(host.cores(), len(sources))
    make = functools.partial(_make_part, out, settings, host.cores() // processes)
    with host.progress_bar("pairs", "scene", total=len(sources)) as bar:

        def report(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        if processes == 1:
            for source in sources:
                yield make(source, report)
                bar.update()
            return
        pool = concurrent.futures.ProcessPoolExecutor(
            processes, multiprocessing.get_context("spawn"), host.start_worker
        )
        try:
            for result in pool.map(make, sources):
                yield result
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)


def build(sources: Sequence[Source], out: Path, settings: PairSettings) -> dict[str, Any]:
    """Adds the pairs of `sources` to the dataset in `out`, replacing their earlier ones."""
    with files.output_folder(out, dataset.MARKER, _OUTPUTS):
        if not (out / dataset.MARKER).exists():
            files.write_json(out / dataset.MARKER, {"format": parts.FORMAT})
        files.check_format(
            out / dataset.MARKER, files.read_json(out / dataset.MARKER), parts.FORMAT
        )

        _refuse_nested(out, sources)
        results = list(_make_parts(out, settings, sources))
        made = {result.folder: result for result in results if isinstance(result, parts.Part)}
        barren = [(s, why) for s, why in zip(sources, results, strict=True) if isinstance(why, str)]
        reasons = [f"{source.name} gives no pairs: {why}" for source, why in barren]
        if not made:
            raise InputError("\n".join(reasons[:5]))
        for (source, _), reason in zip(barren, reasons, strict=True):
            _log.warning(reason)
            _discard(out, _part_folder(out, source.place))
        # A source that was moved must not be in the dataset twice.
        identities = {(Path(part.scene).name, part.content) for part in made.values()}
        for part in dataset.read_parts(out):
            if part.folder not in made and (Path(part.scene).name, part.content) in identities:
                _discard(out, part.folder)

        found = dataset.read_parts(out)
        if buckets.holds(out):  # What an earlier command has left half uploaded.
            for torn in {*files.listing(out / dataset.PARTS)} - {part.folder for part in found}:
                _discard(out, torn)
        summary.write_summary(out, found)
        (out / dataset.UNFINISHED).unlink(missing_ok=True)
        shutil.rmtree(scratch(out, _SCRATCH), ignore_errors=True)
    if len(found) > len(made):
        _log.info(f"{out} also holds {len(found) - len(made)} scenes that were added before")
    return {
        "pairs": sum(sum(part.shards) for part in found),
        "scenes": len(found),
        "contact_sheet": str(out / summary.SHEET),
        "histogram": str(out / summary.HISTOGRAM),
    }
