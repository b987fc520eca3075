"""Processes that fill batches in place.

Each fills its own rows of every batch, in a ring of a few batches. So memory does not grow with the
number of workers, nothing is copied between processes, and the ring, a file that is unlinked from
the start, cannot outlive a killed run. Grain's workers offer none of the three.

Batches for training and evaluation.

Order and augmentation depend only on the seed and on an example's position in the stream, so a
run resumes by seeking, and the number of threads, workers or hosts changes nothing.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from croco_jax.errors import InputError, RunError
from croco_jax.formats.images import UnreadableImageError
from croco_jax.utils import buckets, files, host

Example = dict[str, np.ndarray]
Source = Callable[[np.ndarray], Iterator[Example]]  # Gives those rows of batch after batch.

_RING = 4


def _as_arrays(memory: dict[str, Any], blank: Example) -> list[Example]:
    return [
        {
            name: np.frombuffer(memory[name], like.dtype).reshape(_RING, -1, *like.shape)[slot]
            for name, like in blank.items()
        }
        for slot in range(_RING)
    ]


def fill_batch(batch: Example, places: range, examples: Iterator[Example]) -> None:
    for place in places:
        for name, array in next(examples).items():
            batch[name][place] = array


def _work(parent: Connection, memory: dict[str, Any], job: bytes) -> None:
    # A scheduler signals every process, and the trainer needs batches until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.start_worker()
    # Before the job is unpickled, which imports JAX and OpenCV.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", OPENCV_FOR_THREADS_NUM="1")
    os.environ.pop("JAX_COORDINATOR_ADDRESS", None)
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        try:
            source, blank, rows, places = pickle.loads(job)
            examples = source(rows)
            for batch in itertools.cycle(_as_arrays(memory, blank)):
                parent.recv()
                fill_batch(batch, places, examples)
                parent.send(None)
        except Exception as error:
            error.add_note(f"In a loader process:\n{traceback.format_exc()}")
            parent.send(error)
            while True:  # Unread requests would reset the connection, and lose the error.
                parent.recv()


def worker_batches(
    source: Source, blank: Example, rows: np.ndarray, count: int, workers: int
) -> Generator[Example, None, None]:
    """`count` batches of `rows`. Each is overwritten once the next is asked for."""
    context = multiprocessing.get_context("spawn")
    memory = {
        n: context.RawArray("B", _RING * len(rows) * like.nbytes) for n, like in blank.items()
    }
    ring, pipes = _as_arrays(memory, blank), []
    bounds = np.linspace(0, len(rows), min(workers, len(rows)) + 1).astype(int).tolist()
    with contextlib.ExitStack() as stack:
        for start, stop in itertools.pairwise(bounds):
            ours, theirs = context.Pipe()
            job = pickle.dumps((source, blank, rows[start:stop], range(start, stop)))
            process = context.Process(target=_work, args=(theirs, memory, job), daemon=True)
            with theirs:
                process.start()
            pipes.append(stack.enter_context(ours))
            stack.callback(process.join)
            stack.callback(process.kill)
        asked = 0
        for number in range(count):
            try:
                for pipe, _ in itertools.product(pipes, range(asked, min(count, number + _RING))):
                    pipe.send(None)
                asked, errors = number + _RING, [pipe.recv() for pipe in pipes]
            except (EOFError, ConnectionError):
                raise RunError("a loader process has died, perhaps for lack of memory") from None
            if any(errors):
                raise next(filter(None, errors))
            yield ring[number % _RING]


Prepare = Callable[[Any, np.random.Generator], Example]

_ORDER, _AUGMENTATION, _SCHEDULE = 0, 1, 2  # Keep the random streams of one seed apart.
_RECORDS_UNDER_WAY = 128  # From a bucket: what one core uses in a tenth of a second.
# With more than so many and this share, a disk is gone or a dataset ruined.
_UNREADABLE_AT_FIRST, _UNREADABLE = 4, 0.01

_warn_once = functools.cache(logging.getLogger(__name__).warning)


class Dataset(Protocol):
    fingerprint: str

    def __len__(self) -> int: ...

    def __getitem__(self, index: int | slice) -> Any:
        """A record or, as from a list, several."""


@runtime_checkable
class Scheduled(Protocol):
    """A dataset whose training records also depend on the step that takes them."""

    def at_step(self, index: int, step: int, rng: np.random.Generator) -> Any: ...


class Mixture(NamedTuple):
    """Datasets and their shares of a batch. Without weights, every example is as likely."""

    datasets: list[Dataset]
    weights: list[float] | None
    in_bucket: bool = False

    @classmethod
    def open(cls, paths: str, open_dataset: Callable[[str], Dataset], key: str) -> "Mixture":
        """`paths` is the value of the config's `key`: `a,b` or, with weights, `a:3,b:1`."""
        entries = split_paths(paths, key)
        if not entries:
            raise InputError(f"{key} is not set; give a dataset with --config.{key}=DIR")
        weighted = any(weight is not None for _, weight in entries)
        weights = [weight or 1.0 for _, weight in entries] if weighted else None
        in_bucket = any(buckets.is_bucket_path(path) for path, _ in entries)
        return cls([open_dataset(path) for path, _ in entries], weights, in_bucket)

    @property
    def size(self) -> int:
        """The examples in an epoch."""
        return sum(map(len, self.datasets))

    def identity(self) -> str:
        """What decides the stream of examples, in words."""
        weights = [f", weight {w:g}" for w in self.weights or []] or [""] * len(self.datasets)
        return "; ".join(
            f"{len(dataset)} examples with fingerprint {dataset.fingerprint}{weight}"
            for dataset, weight in zip(self.datasets, weights, strict=True)
        )


def _is_local_folder(path: str) -> bool:
    return "://" not in path and bool(path.strip()) and files.local_path(path).is_dir()


def split_paths(paths: str, key: str) -> list[tuple[str, float | None]]:
    """Each dataset's path and weight. A local folder's name may hold a comma or a colon."""
    entries = [paths] if _is_local_folder(paths) else paths.split(",")
    return [_split_weight(entry.strip(), key) for entry in entries if entry.strip()]


def _split_weight(entry: str, key: str) -> tuple[str, float | None]:
    path, _, tail = entry.rpartition(":")
    try:
        weight = float(tail)
    except ValueError:
        return entry, None
    if not path or _is_local_folder(entry) or (path == "rooms" and not _is_local_folder(path)):
        return entry, None
    if not 0 < weight < math.inf:
        raise InputError(f"{key}: the weight of {path} must be a positive number, not {tail}")
    return path, weight


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """A dataset as lists of `size` neighbouring records. The last overlaps the one before."""

    dataset: Dataset
    size: int

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.size)

    def __getitem__(self, index: int) -> list[Any]:
        stop = min((index + 1) * self.size, len(self.dataset))
        start = max(0, stop - self.size)
        if isinstance(self.dataset, Scheduled):
            return [functools.partial(self.dataset.at_step, n) for n in range(start, stop)]
        return self.dataset[start:stop]


def _shuffled_blocks(mixture: Mixture, size: int, seed: int) -> Any:
    """A `grain.MapDataset` without end."""
    import grain

    def endless(dataset: Any, number: int) -> Any:
        # Grain shuffles epoch e with seed + e, so seeds 0 and 1 would share all but one epoch.
        scrambled = np.random.SeedSequence([seed, _ORDER, number]).generate_state(1)[0]
        return dataset.shuffle(int(scrambled)).repeat()

    sources = [grain.MapDataset.source(_Blocks(dataset, size)) for dataset in mixture.datasets]
    if mixture.weights is None:
        return endless(grain.MapDataset.concatenate(sources), 0)
    streams = [endless(source, number) for number, source in enumerate(sources)]
    return grain.MapDataset.mix(streams, mixture.weights)


class Stream(NamedTuple):
    """The training examples of `steps`. It can be sent to worker processes.

    Each row of the batch draws a block of `block_size` records, and takes one of them a step. So a
    block costs one request, and yet no batch has two examples from it.
    """

    mixture: Mixture
    prepare: Prepare
    batch_size: int
    seed: int
    steps: range
    block_size: int = 1

    def examples(self, rows: np.ndarray) -> Generator[Example, None, None]:
        """Reads only `rows` of each batch."""
        import grain

        size, own = self.block_size, rows.tolist()
        shuffled, first = _shuffled_blocks(self.mixture, size, self.seed), self.steps.start // size

        def read(number: int) -> list[Any]:
            draw, row = divmod(number, len(own))
            block = shuffled[position := (first + draw) * self.batch_size + own[row]]
            if isinstance(block[0], functools.partial):
                rng = np.random.default_rng([self.seed, _SCHEDULE, position])
                return [at_step((first + draw) * size, rng) for at_step in block]
            return block

        numbers = range((math.ceil(self.steps.stop / size) - first) * len(own))
        prepared = self._preparer(shuffled)
        found: Any = (read(number) for number in numbers)
        if self.mixture.in_bucket:
            threads = max(8, _RECORDS_UNDER_WAY // size)
            options = grain.ReadOptions(threads, prefetch_buffer_size=len(own) + threads)
            found = iter(grain.MapDataset.range(len(numbers)).map(read).to_iter_dataset(options))
        with contextlib.closing(found):
            for step in self.steps:
                if step == self.steps.start or step % size == 0:
                    blocks = list(itertools.islice(found, len(own)))
                for row, block in zip(own, blocks, strict=True):
                    position = step * self.batch_size + row
                    yield prepared(block[(step + row) % len(block)], position)

    def _preparer(self, shuffled: Any) -> Callable[[Any, int], Example]:
        """One bad file among thousands must not end a run, so a later example stands in for it."""
        counts = collections.Counter[str]()

        def prepared(record: Any, position: int) -> Example:
            seed = [self.seed, _AUGMENTATION, position]
            while True:
                counts["all"] += 1
                try:
                    return self.prepare(record, np.random.default_rng(seed))
                except UnreadableImageError as error:
                    counts["unreadable"] += 1
                    if counts["unreadable"] > _UNREADABLE_AT_FIRST + _UNREADABLE * counts["all"]:
                        raise
                    _warn_once(f"Left out {error}")
                position += self.batch_size + 1
                record = shuffled[position][0]

        return prepared

    def batches(
        self, blank: Example, rows: np.ndarray, processes: int = 0
    ) -> Generator[Example, None, None]:
        """A batch may be overwritten once the next is asked for. `blank` gives the shapes."""
        if processes:
            yield from worker_batches(self.examples, blank, rows, len(self.steps), processes)
            return
        batch = {name: np.empty((len(rows), *a.shape), a.dtype) for name, a in blank.items()}
        with contextlib.closing(self.examples(rows)) as examples:
            for _ in self.steps:
                fill_batch(batch, range(len(rows)), examples)
                yield batch


def evaluation_batch(
    datasets: Sequence[Dataset],
    example_at: Callable[[Dataset, int], Example],
    count: int,
    numbers: np.ndarray,
) -> Example:
    """Some of `count` examples, which are evenly spread over the datasets.

    `numbers` from `count` on are padding, for which "real" is False.
    """
    starts = [0, *itertools.accumulate(map(len, datasets))]

    def example(number: int) -> Example:
        index = number * starts[-1] // count
        which = bisect.bisect_right(starts, index) - 1
        return example_at(datasets[which], index - starts[which])

    distinct, repeats = np.unique(np.minimum(numbers, count - 1), return_inverse=True)
    examples = host.map_in_threads(example, distinct.tolist())
    batch = {name: np.stack([examples[n][name] for n in repeats]) for name in examples[0]}
    return batch | {"real": numbers < count}
