"""Making the parts of a pair dataset that are missing or out of date."""

import collections
import contextlib
import functools
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from croco_jax import buckets, files, host, messages, pools
from croco_jax.data.pairs import dataset, parts, records, splitting, transformed
from croco_jax.data.pairs.plans import Workshop
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.unposed import Footage
from croco_jax.data.shards import scratch
from croco_jax.data.splits import TRAIN, VALIDATION
from croco_jax.data.stage import Stage
from croco_jax.errors import UnusableFileError

_log = logging.getLogger(__name__)

SCRATCH = ".scratch"


def part_folder(out: Path, place: str, split: str = TRAIN) -> Path:
    suffix = "-validation" if split == VALIDATION else ""
    return out / dataset.PARTS / (dataset.part_name(place) + suffix)


def is_part_folder(path: Path) -> bool:
    return bool(re.fullmatch(r"[\w-]*-[0-9a-f]{8}(-validation)?", path.name))


def discard(out: Path, part: Path) -> None:
    """Takes a part out of the dataset in one step; the scratch folder is removed later."""
    (out / dataset.UNFINISHED).touch()
    if part.exists() and buckets.holds(part):
        (part / parts.RECEIPT).unlink(missing_ok=True)
        pools.for_each(lambda file: file.unlink(), part.iterdir() if part.exists() else ())
    elif part.exists():
        trash = out / SCRATCH / f"{part.name}.old"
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
    source, identity, settings = order
    folder, chosen = part_folder(out, source.place, settings.split), settings.stored()
    old = parts.Part.read(folder) if (folder / parts.RECEIPT).exists() else None
    try:
        if settings.method == "transformed":
            plan = transformed.plan(source, settings, enlarge=not isinstance(source, Footage))
        else:
            plan = source.plan(settings)
    except UnusableFileError as error:  # One among thousands must not stop the rest.
        if old:
            raise
        return str(error)
    signature = files.digest([parts.FORMAT, source.name, plan.content, plan.freshness, chosen])
    decided: dict[str, Any] = {"identity": identity, "hold_out_scenes": settings.hold_out_scenes}
    if old and old.signature == signature:
        if (kept := old._replace(**decided)) != old and (old.identity or settings.hold_out_scenes):
            parts.write_receipt(kept)
        return old

    stage = Stage(scratch(out, SCRATCH) / folder.name, signature)
    draft, shards = stage.folder / "part", []
    records.features()  # While TFDS is being imported, the imports of other threads fail.
    with pools.thread_pool(threads) as pool:
        for index, make in enumerate(plan.shards):
            path = parts.shard_path(draft, index, len(plan.shards))
            receipt = stage.folder / f"shard-{index}.json"
            if not (receipt.exists() and path.exists()):
                shop = Workshop(stage, pool, report, collections.Counter())
                try:
                    shard = parts.write_shard(path, make(shop))
                except UnusableFileError as error:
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
    parts.describe(part, shards, plan.image_id)
    if old:
        now = json.loads(json.dumps(chosen))  # Tuples become lists, as when stored.
        was = PairSettings().model_dump() | old.settings
        changes = [
            f"{k} was {was[k]}" for k in now | old.settings if now.get(k) != old.settings.get(k)
        ]
        why = ", ".join(changes) or "its files have changed"
        _log.warning(f"{source.name}: replacing its {sum(old.shards)} earlier pairs ({why})")
    discard(out, folder)
    files.move_folder(draft, folder, last=parts.RECEIPT)
    stage.clear()
    return part._replace(folder=folder)


def make_parts(out: Path, orders: Sequence[splitting.Order]) -> Iterator[parts.Part | str]:
    """In their order: a process for each, or all cores on a single one."""
    processes = max(1, min(host.cores(), len(orders)))
    make = functools.partial(_make_part, out, host.cores() // processes)
    with (
        messages.progress_bar("pairs", "scene", total=len(orders)) as bar,
        pools.process_map(processes) as run,
    ):

        def report(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        for result in run(
            make if processes > 1 else functools.partial(make, report=report), orders
        ):
            yield result
            bar.update()
