"""The input pipeline: batches for training and evaluation.

Order, shape and augmentation depend only on the seed and on an example's position in the stream, so
a run resumes by seeking, and the number of threads, workers or hosts changes nothing.

Grain shuffles and mixes the datasets, but the loader processes are our own. Each fills its rows of
every batch in place, in a ring buffer of a few batches. So memory does not grow with the number of
workers, nothing is copied between processes, and the buffer, a file that is unlinked from the
start, cannot outlive a killed run. Grain's workers offer none of the three.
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
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from croco_jax.errors import InputError, RunError, system_failure
from croco_jax.formats.images import UnreadableImageError
from croco_jax.utils import buckets, files, host

Example = dict[str, np.ndarray]
Prepare = Callable[[Any, np.random.Generator], Example]  # Decodes and augments a record.
ExampleSource = Callable[[np.ndarray], Iterator[Example]]  # Yields the given rows of each batch.

# These keep the random streams of one seed apart.
_ORDER, _AUGMENTATION, _SCHEDULE, _SHAPE = 0, 1, 2, 3
_RING_SIZE = 4  # Batches.
# Records requested from a bucket at once: what one core uses in a tenth of a second.
_RECORDS_IN_FLIGHT = 128
# More unreadable images than this count plus this fraction mean a lost disk or a ruined dataset.
_MAX_UNREADABLE_COUNT, _MAX_UNREADABLE_FRACTION = 4, 0.01
_MAX_STAND_INS = 100  # For one example.

_log = logging.getLogger(__name__)
_named_files: set[str] = set()  # Those of which `_warn_once` has warned.


class Dataset(Protocol):
    """A sequence of records, which a task turns into examples.

    Attributes:
        fingerprint: A hash of the records, by which a resumed run notices changed data.
    """

    fingerprint: str

    def __len__(self) -> int: ...

    def __getitem__(self, index: int | slice) -> Any:
        """Returns a record or, for a slice, a list of records."""


@runtime_checkable
class Scheduled(Protocol):
    """A dataset whose training records also depend on the step that takes them."""

    def at_step(self, index: int, step: int, rng: np.random.Generator) -> Any:
        """Returns record `index` for training step `step`, with all randomness from `rng`."""


class Mixture(NamedTuple):
    """The datasets that a run trains on, with their sampling weights.

    Attributes:
        datasets: The datasets.
        weights: Each dataset's relative part of a batch. If None, all examples are equally likely.
        in_bucket: Whether any dataset is in a bucket, so that records must be prefetched.
    """

    datasets: list[Dataset]
    weights: list[float] | None
    in_bucket: bool = False

    @classmethod
    def open(cls, paths: str, open_dataset: Callable[[str], Dataset], key: str) -> "Mixture":
        """Opens the datasets that a config key lists.

        Args:
            paths: The key's value: `a,b` or, with weights, `a:3,b:1`.
            open_dataset: Opens one path.
            key: The key's name, for error messages.
        """
        entries = split_paths(paths, key)
        if not entries:
            raise InputError(f"{key} is not set; give a dataset with --config.{key}=DIR")
        weighted = any(weight is not None for _, weight in entries)
        weights = [weight or 1.0 for _, weight in entries] if weighted else None
        in_bucket = any(buckets.is_bucket_path(path) for path, _ in entries)
        return cls([open_dataset(path) for path, _ in entries], weights, in_bucket)

    @property
    def size(self) -> int:
        """Returns the number of examples in an epoch."""
        return sum(map(len, self.datasets))

    def identity(self) -> str:
        """Returns the sizes, fingerprints and weights in words, which a resumed run must match."""
        weights = [""] * len(self.datasets)
        if self.weights:
            weights = [f", weight {weight:g}" for weight in self.weights]
        return "; ".join(
            f"{len(dataset)} examples with fingerprint {dataset.fingerprint}{weight}"
            for dataset, weight in zip(self.datasets, weights, strict=True)
        )


def _exists_locally(path: str) -> bool:
    return "://" not in path and bool(path.strip()) and files.local_path(path).exists()


def split_paths(paths: str, key: str) -> list[tuple[str, float | None]]:
    """Parses `paths`, the value of the config's `key`, into each dataset's path and weight.

    The name of an existing local folder or file may hold a comma or a colon.
    """
    entries = [paths] if _exists_locally(paths) else paths.split(",")
    return [_split_weight(entry.strip(), key) for entry in entries if entry.strip()]


def _split_weight(entry: str, key: str) -> tuple[str, float | None]:
    path, _, tail = entry.rpartition(":")
    try:
        weight = float(tail)
    except ValueError:
        return entry, None
    if not path or _exists_locally(entry) or (path == "rooms" and not _exists_locally(path)):
        return entry, None
    if not 0 < weight < math.inf:
        raise InputError(f"{key}: the weight of {path} must be a positive number, not {tail}")
    return path, weight


def _warn_once(error: UnreadableImageError) -> None:
    """Warns once for each file, since all the records of a shard may be lost together."""
    if (file := str(error).partition(": ")[0]) not in _named_files:
        _named_files.add(file)
        _log.warning(f"Left out {error}")


def _or_error(read: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `read(*arguments)` or, if an image or a record is unreadable, that error."""
    try:
        return read(*arguments)
    except UnreadableImageError as error:
        return error


def max_unreadable(examples: int) -> float:
    """Returns how many of so many `examples` may be unreadable without stopping a run."""
    return _MAX_UNREADABLE_COUNT + _MAX_UNREADABLE_FRACTION * examples


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """A dataset as lists of `size` neighbouring records. The last overlaps the one before.

    In place of a damaged record, a list holds its error.
    """

    dataset: Dataset
    size: int

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.size)

    def __getitem__(self, index: int) -> list[Any]:
        stop = min((index + 1) * self.size, len(self.dataset))
        start = max(0, stop - self.size)
        if isinstance(self.dataset, Scheduled):
            at_step = self.dataset.at_step
            return [functools.partial(_or_error, at_step, n) for n in range(start, stop)]
        try:
            return self.dataset[start:stop]
        except UnreadableImageError:
            return [_or_error(self.dataset.__getitem__, n) for n in range(start, stop)]


def _shuffled_blocks(mixture: Mixture, size: int, seed: int) -> Any:
    """Returns an endless `grain.MapDataset` of shuffled blocks of `size` records."""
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
    """The training examples of a range of steps. It can be sent to loader processes.

    Each row of the batch draws a block of neighbouring records, and takes one of them per step. So
    a block costs one request, and yet no batch has two examples from it.

    Attributes:
        mixture: The datasets.
        preparers: For each shape of batch, a function that decodes and augments a record, with all
            randomness from the generator that it is given.
        batch_size: The global batch size.
        seed: Decides the order, the shapes and the augmentation.
        steps: The training steps.
        block_size: The number of records in a block.
    """

    mixture: Mixture
    preparers: Sequence[Prepare]
    batch_size: int
    seed: int
    steps: range
    block_size: int = 1

    def shape_at(self, step: int) -> int:
        """Returns the index of the preparer that makes the whole global batch of `step`.

        The shapes take turns, in a new random order each round. So the first steps of a run try
        them all, and a shape for which a device has no memory cannot end the run hours later.
        """
        count = len(self.preparers)
        rounds, turn = divmod(step, count)
        return int(np.random.default_rng([self.seed, _SHAPE, rounds]).permutation(count)[turn])

    def examples(self, rows: np.ndarray) -> Generator[Example, None, None]:
        """Yields the examples in `rows` of each global batch, and reads no others."""
        import grain

        size, local_rows = self.block_size, rows.tolist()
        shuffled, first_draw = (
            _shuffled_blocks(self.mixture, size, self.seed),
            self.steps.start // size,
        )

        def block_at(position: int) -> list[Any]:
            block = shuffled[position]
            if isinstance(block[0], functools.partial):
                rng = np.random.default_rng([self.seed, _SCHEDULE, position])
                return [at_step(position // self.batch_size * size, rng) for at_step in block]
            return block

        def read(number: int) -> list[Any]:
            draw, row = divmod(number, len(local_rows))
            return block_at((first_draw + draw) * self.batch_size + local_rows[row])

        numbers = range((math.ceil(self.steps.stop / size) - first_draw) * len(local_rows))
        prepared = self._with_stand_ins(block_at)
        block_stream: Any = (read(number) for number in numbers)
        if self.mixture.in_bucket:
            threads = max(8, _RECORDS_IN_FLIGHT // size)
            options = grain.ReadOptions(threads, prefetch_buffer_size=len(local_rows) + threads)
            block_stream = iter(
                grain.MapDataset.range(len(numbers)).map(read).to_iter_dataset(options)
            )
        with contextlib.closing(block_stream):
            for step in self.steps:
                if step == self.steps.start or step % size == 0:
                    blocks = list(itertools.islice(block_stream, len(local_rows)))
                prepare = self.preparers[self.shape_at(step)]
                for row, block in zip(local_rows, blocks, strict=True):
                    yield prepared(prepare, block[(step + row) % len(block)], step, row)

    def _with_stand_ins(
        self, block_at: Callable[[int], list[Any]]
    ) -> Callable[[Prepare, Any, int, int], Example]:
        """Returns a function that prepares the record of a step and a row, even from bad data.

        One bad file or record among thousands must not end a run, so a later example stands in for
        it. Which one depends on the position alone, and so is the same for any number of hosts.
        """
        unreadable: set[str] = set()  # Each counts once, in however many epochs it comes up.
        examples = 0
        # The records of a lost shard come a whole block at a time.
        burst = min(
            _MAX_UNREADABLE_COUNT * (self.block_size - 1),
            _MAX_UNREADABLE_FRACTION * self.mixture.size,
        )

        def prepared(prepare: Prepare, record: Any, step: int, row: int) -> Example:
            nonlocal examples
            seed = [self.seed, _AUGMENTATION, step * self.batch_size + row]
            position = step // self.block_size * self.batch_size + row
            for attempt in range(_MAX_STAND_INS):
                examples += 1
                if not isinstance(record, UnreadableImageError):
                    record = _or_error(prepare, record, np.random.default_rng(seed))
                if not isinstance(record, UnreadableImageError):
                    return record
                error = record
                unreadable.add(str(error))
                if len(unreadable) > max_unreadable(examples) + burst:
                    break
                _warn_once(error)
                position += self.batch_size + 1
                block = block_at(position)
                record = block[(step + attempt) % len(block)]
            raise error

        return prepared

    def batches(
        self, blanks: Sequence[Example], rows: np.ndarray, processes: int = 0
    ) -> Generator[Example, None, None]:
        """Yields the local batch of each step. It may be overwritten once the next is requested.

        Args:
            blanks: For each preparer, an example with the shapes and dtypes of those it makes.
            rows: The rows of the global batch that this host reads.
            processes: The number of loader processes. With 0, this process reads.
        """
        shapes = map(self.shape_at, self.steps)
        if processes:
            yield from worker_batches(self.examples, blanks, rows, shapes, processes)
            return
        memory = {
            name: np.empty(size, np.uint8) for name, size in _bytes(blanks, len(rows)).items()
        }
        with contextlib.closing(self.examples(rows)) as examples:
            for shape in shapes:
                batch = _batch_in(memory, blanks[shape], len(rows))
                _fill_batch(batch, range(len(rows)), examples)
                yield batch


def _bytes(blanks: Sequence[Example], rows: int) -> dict[str, int]:
    """Returns the bytes that each array needs to hold `rows` examples like any of `blanks`."""
    sizes: dict[str, int] = {}
    for blank in blanks:
        sizes |= {name: max(sizes.get(name, 0), rows * like.nbytes) for name, like in blank.items()}
    return sizes


def _batch_in(memory: dict[str, Any], blank: Example, rows: int) -> Example:
    """Returns a batch of `rows` examples like `blank`, as views of the buffers in `memory`."""
    return {
        name: np.ndarray((rows, *like.shape), like.dtype, memory[name])
        for name, like in blank.items()
    }


def _ring_slots(memory: dict[str, Any]) -> list[dict[str, Any]]:
    """Divides the shared `memory` into the slots of the ring buffer, one for each batch."""
    slots = {
        name: np.frombuffer(buffer, np.uint8).reshape(_RING_SIZE, -1)
        for name, buffer in memory.items()
    }
    return [{name: slots[name][slot] for name in slots} for slot in range(_RING_SIZE)]


def _fill_batch(batch: Example, batch_rows: range, examples: Iterator[Example]) -> None:
    for row in batch_rows:
        for name, array in next(examples).items():
            batch[name][row] = array


def _run_worker(parent: Connection, memory: dict[str, Any]) -> None:
    """Runs a loader process, which fills its rows of one batch for each request from `parent`."""
    # A scheduler signals every process, and the trainer needs batches until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.start_worker()
    # Before the job is unpickled, which imports JAX and OpenCV.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", OPENCV_FOR_THREADS_NUM="1")
    os.environ.pop("JAX_COORDINATOR_ADDRESS", None)
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        try:
            source, blanks, rows, own_rows = parent.recv()
            examples = source(rows[own_rows])
            for slot in itertools.cycle(_ring_slots(memory)):
                _fill_batch(_batch_in(slot, blanks[parent.recv()], len(rows)), own_rows, examples)
                parent.send(None)
        except Exception as error:
            # Pickling drops an error's causes, and not every library's error survives it.
            cause = None if isinstance(error, RunError) else system_failure(error)
            sent = RunError(f"a loader process has failed: {cause}") if cause else error
            sent.add_note(f"In a loader process:\n{traceback.format_exc()}")
            parent.send(sent)
            while True:  # Unread requests would reset the connection, and lose the error.
                parent.recv()


@contextlib.contextmanager
def _noticing_death() -> Iterator[None]:
    """Turns a broken pipe to a loader process into a `RunError`."""
    try:
        yield
    except (EOFError, ConnectionError):
        raise RunError(
            "a loader process has died, perhaps for lack of memory; run the same command again"
        ) from None


def _require_shared_memory(size: int) -> None:
    """Refuses to share `size` bytes that have no room, since writing them would raise SIGBUS."""
    folders = [folder for folder in ("/dev/shm", tempfile.gettempdir()) if Path(folder).is_dir()]
    if all(shutil.disk_usage(folder).free < size for folder in folders):
        raise RunError(
            f"{' and '.join(folders)}: no space is left for the loader's {size / 1e6:,.0f} MB of "
            "batches; free some, or set TMPDIR"
        )


def _send_job(pipe: Connection, job: tuple) -> None:
    """Sends a loader process its task and datasets, which may come from a plug-in."""
    try:
        pipe.send(job)
    except (pickle.PicklingError, AttributeError) as error:  # The second is for a local object.
        raise InputError(
            f"the task or a dataset cannot be sent to a loader process ({error}). Define classes "
            "and functions at the top level of a --plugin, or set --config.data.workers=0"
        ) from error


def worker_batches(
    source: ExampleSource,
    blanks: Sequence[Example],
    rows: np.ndarray,
    shapes: Iterable[int],
    workers: int,
) -> Generator[Example, None, None]:
    """Yields batches that loader processes fill. Each is overwritten once the next is requested.

    Args:
        source: Yields the examples of the given rows, batch after batch. It must be picklable.
        blanks: An example of each shape.
        rows: The rows of the global batch that this host reads.
        shapes: For each batch, the index of its shape in `blanks`.
        workers: The number of processes, of which at most one per row is started.
    """
    context = multiprocessing.get_context("spawn")
    sizes = _bytes(blanks, _RING_SIZE * len(rows))
    _require_shared_memory(sum(sizes.values()))
    memory = {name: context.RawArray("B", size) for name, size in sizes.items()}
    pipes = []
    bounds = np.linspace(0, len(rows), min(workers, len(rows)) + 1).astype(int).tolist()
    with contextlib.ExitStack() as stack:
        for _ in bounds[1:]:
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_run_worker, args=(child_end, memory), daemon=True)
            with child_end:
                process.start()
            pipes.append(stack.enter_context(parent_end))
            stack.callback(process.join)
            stack.callback(process.kill)
        # `start` would hang if a process died before it had read a large argument.
        with _noticing_death():
            for pipe, (start, stop) in zip(pipes, itertools.pairwise(bounds), strict=True):
                _send_job(pipe, (source, blanks, rows, range(start, stop)))
        remaining = iter(shapes)
        requested: collections.deque[int] = collections.deque()
        for slot in itertools.cycle(_ring_slots(memory)):
            with _noticing_death():
                for shape in itertools.islice(remaining, _RING_SIZE - len(requested)):
                    requested.append(shape)
                    for pipe in pipes:
                        pipe.send(shape)
                if not requested:
                    return
                errors = [pipe.recv() for pipe in pipes]
            if any(errors):
                raise next(filter(None, errors))
            yield _batch_in(slot, blanks[requested.popleft()], len(rows))


def evaluation_batch(
    datasets: Sequence[Dataset],
    example_at: Callable[[Dataset, int], Example],
    count: int,
    numbers: np.ndarray,
    strict: bool = True,
) -> Example:
    """Returns one batch of an evaluation on `count` examples, evenly spread over the datasets.

    Args:
        datasets: The datasets, which are read as one sequence.
        example_at: Returns a dataset's example at an index.
        count: The number of examples in the whole evaluation.
        numbers: Which of those examples the batch holds. Numbers from `count` on are padding.
        strict: Whether an unreadable example is an error. If not, it is named in a warning and
            becomes padding.

    Returns:
        The stacked examples, and the mask "real", which is False for padding.
    """
    starts = [0, *itertools.accumulate(map(len, datasets))]

    def example(number: int) -> Example:
        index = number * starts[-1] // count
        which = bisect.bisect_right(starts, index) - 1
        return example_at(datasets[which], index - starts[which])

    def example_or_padding(number: int) -> tuple[Example, bool]:
        for offset in range(1 if strict else _MAX_STAND_INS):
            found = _or_error(example, (number + offset * (1 + count // _MAX_STAND_INS)) % count)
            if not isinstance(found, UnreadableImageError):
                return found, not offset
            if not strict:
                _warn_once(found)
        raise found

    distinct, repeats = np.unique(np.minimum(numbers, count - 1), return_inverse=True)
    examples, readable = zip(
        *host.map_in_threads(example_or_padding, distinct.tolist()), strict=True
    )
    batch = {name: np.stack([examples[n][name] for n in repeats]) for name in examples[0]}
    return batch | {"real": (numbers < count) & np.array(readable)[repeats]}
