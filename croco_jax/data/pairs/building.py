"""Building a pair dataset, a part for each source, and only the parts that are out of date."""

import concurrent.futures
import functools
import logging
import multiprocessing
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from croco_jax import files, host
from croco_jax.data.pairs import dataset, parts, summary
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.sources import Source, Workshop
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


def _part_folder(out: Path, source: Source) -> Path:
    slug = re.sub(
        r"[^A-Za-z0-9_-]+", "_", Path(source.place.rpartition("#")[0] or source.place).name
    )
    return out / dataset.PARTS / f"{slug[:60]}-{files.digest(source.place)[:8]}"


def _discard(out: Path, part: Path) -> None:
    """Takes a part out of the dataset in one step; the scratch folder is removed later."""
    (out / dataset.UNFINISHED).touch()
    if part.exists():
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
    folder, plan = _part_folder(out, source), source.plan(settings)
    chosen = settings.model_dump()
    signature = files.digest([parts.FORMAT, source.name, plan.content, plan.freshness, chosen])
    if folder.exists() and (part := parts.Part.read(folder)).signature == signature:
        return part

    stage = Stage(out / _SCRATCH / folder.name, signature)
    draft, shards = stage.folder / "part", []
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
    _discard(out, folder)
    folder.parent.mkdir(exist_ok=True)
    draft.rename(folder)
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
            processes, multiprocessing.get_context("spawn"), host.end_with_parent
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

        results = list(_make_parts(out, settings, sources))
        made = {result.folder: result for result in results if isinstance(result, parts.Part)}
        barren = [(s, why) for s, why in zip(sources, results, strict=True) if isinstance(why, str)]
        reasons = [f"{source.name} gives no pairs: {why}" for source, why in barren]
        if not made:
            raise InputError("\n".join(reasons[:5]))
        for (source, _), reason in zip(barren, reasons, strict=True):
            _log.warning(reason)
            _discard(out, _part_folder(out, source))
        # A source that was moved must not be in the dataset twice.
        identities = {(Path(part.scene).name, part.content) for part in made.values()}
        for part in dataset.read_parts(out):
            if part.folder not in made and (Path(part.scene).name, part.content) in identities:
                _discard(out, part.folder)

        found = dataset.read_parts(out)
        summary.write_summary(out, found)
        (out / dataset.UNFINISHED).unlink(missing_ok=True)
        shutil.rmtree(out / _SCRATCH, ignore_errors=True)
    if len(found) > len(made):
        _log.info(f"{out} also holds {len(found) - len(made)} scenes that were added before")
    return {
        "pairs": sum(sum(part.shards) for part in found),
        "scenes": len(found),
        "contact_sheet": str(out / summary.SHEET),
        "histogram": str(out / summary.HISTOGRAM),
    }
