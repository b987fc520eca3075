"""Batches for training and evaluation, read with Grain.

Order and augmentation depend only on the seed and on an example's position in the stream, so a
run resumes by seeking, and the number of threads or workers changes nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from croco_jax import files, host
from croco_jax.errors import InputError

Example = dict[str, np.ndarray]
Prepare = Callable[[Any, np.random.Generator], Example]

_ORDER, _AUGMENTATION = 0, 1  # Keep the random streams of one seed apart.


class Dataset(Protocol):
    fingerprint: str

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class Mixture(NamedTuple):
    """Datasets and their shares of a batch. Without weights, every example is as likely."""

    datasets: list[Dataset]
    weights: list[float] | None

    @classmethod
    def open(cls, paths: str, open_dataset: Callable[[str], Dataset], key: str) -> "Mixture":
        """`paths` is the value of the config's `key`: `a,b` or, with weights, `a:3,b:1`."""
        entries = [_split_weight(entry.strip(), key) for entry in _split_paths(paths)]
        if not entries:
            raise InputError(f"{key} is not set; give a dataset with --config.{key}=DIR")
        weighted = any(weight is not None for _, weight in entries)
        weights = [weight or 1.0 for _, weight in entries] if weighted else None
        return cls([open_dataset(path) for path, _ in entries], weights)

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


def _split_paths(paths: str) -> list[str]:
    if paths.strip() and files.local_path(paths).is_dir():  # A name may hold a comma.
        return [paths]
    return [entry for entry in paths.split(",") if entry.strip()]


def _split_weight(entry: str, key: str) -> tuple[str, float | None]:
    path, _, tail = entry.rpartition(":")
    try:
        weight = float(tail)
    except ValueError:
        return entry, None
    if not path or files.local_path(entry).is_dir():
        return entry, None
    if not 0 < weight < math.inf:
        raise InputError(f"{key}: the weight of {path} must be a positive number, not {tail}")
    return path, weight


def _prepare_at(prepare: Prepare, seed: int, position: int, record: Any) -> Example:
    return prepare(record, np.random.default_rng([seed, _AUGMENTATION, position]))


def _read_ahead(batches: Any, threads: int) -> Any:
    import grain

    return batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))


def training_batches(
    mixture: Mixture, prepare: Prepare, batch_size: int, seed: int, steps: range, workers: int
) -> Any:
    """A `grain.IterDataset` of the batches of `steps`, made by `workers` processes or a thread."""
    import grain

    def endless(dataset: Any, number: int) -> Any:
        # Grain shuffles epoch e with seed + e, so seeds 0 and 1 would share all but one epoch.
        scrambled = np.random.SeedSequence([seed, _ORDER, number]).generate_state(1)[0]
        return dataset.shuffle(int(scrambled)).repeat()

    sources = [grain.MapDataset.source(dataset) for dataset in mixture.datasets]
    if mixture.weights is None:
        stream = endless(grain.MapDataset.concatenate(sources), 0)
    else:
        streams = [endless(source, number) for number, source in enumerate(sources)]
        stream = grain.MapDataset.mix(streams, mixture.weights)
    examples = stream.map_with_index(functools.partial(_prepare_at, prepare, seed))
    batches = _read_ahead(examples.batch(batch_size)[steps.start : steps.stop], threads=1)
    if not workers:
        return batches
    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
    return batches.mp_prefetch(options, worker_init_fn=host.start_worker)


def _padded(examples: Sequence[Example], batch_size: int) -> Example:
    rows = [*examples, *[examples[-1]] * (batch_size - len(examples))]
    batch = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    return batch | {"real": np.arange(batch_size) < len(examples)}


def evaluation_batches(
    datasets: Sequence[Dataset],
    example_at: Callable[[Dataset, int], Example],
    batch_size: int,
    limit: int | None = None,
) -> tuple[Any, int]:
    """A `grain.IterDataset` that has each example once, and its number of batches.

    Every batch is full: "real" is False for the padding of the last. With a `limit`, that many
    examples are taken, evenly spread.
    """
    import grain

    examples = grain.MapDataset.concatenate(
        [grain.MapDataset.range(len(d)).map(functools.partial(example_at, d)) for d in datasets]
    )
    count = min(len(examples), limit or len(examples))
    chosen = grain.MapDataset.range(count).map(lambda n: examples[n * len(examples) // count])
    batches = chosen.batch(batch_size, batch_fn=functools.partial(_padded, batch_size=batch_size))
    return _read_ahead(batches, min(host.cores(), 8)), len(batches)
