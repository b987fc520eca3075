"""Joining the network calls of several frames into batches of one size.

A task's `infer` calls the network as it goes: once for an image, or for each level of its tiles.
Here it runs on several frames at once, a thread for each, and their calls are answered together.
So any task is batched without knowing it, and is compiled once for each shape of its input.
"""

import collections
import concurrent.futures
import math
import queue
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from croco_jax.data.pipeline import Example
from croco_jax.metrics import pooling
from croco_jax.tasks import tiling
from croco_jax.tasks.task import Predict

_Result = TypeVar("_Result")


class _Call(NamedTuple):
    position: int
    batch: Example
    answer: concurrent.futures.Future


def _rows(batch: Example) -> int:
    return len(batch["first"])


class Batcher:
    """Runs functions that call a network, and batches their calls.

    Args:
        predict: Runs the network. It is only called in the thread that calls `run`.
    """

    def __init__(self, predict: Predict):
        self._predict = predict
        self._batch_sizes: dict[object, int] = {}

    def run(self, functions: Sequence[Callable[[Predict], _Result]], usual: int) -> list[_Result]:
        """Returns the result of each of `functions`, which are given a stand-in for `predict`.

        Args:
            functions: One for each frame.
            usual: The usual number of functions, which limits the batch size.
        """
        calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        stopped: concurrent.futures.Future = concurrent.futures.Future()

        def work(position: int) -> _Result:
            def predict(batch: Example) -> Example:
                calls.put(call := _Call(position, batch, concurrent.futures.Future()))
                concurrent.futures.wait([call.answer, stopped], return_when="FIRST_COMPLETED")
                return call.answer.result(timeout=0)  # Once stopped, this ends the thread.

            try:
                return functions[position](predict)
            finally:
                calls.put(None)

        with concurrent.futures.ThreadPoolExecutor(max(1, len(functions))) as pool:
            try:
                results = [pool.submit(work, position) for position in range(len(functions))]
                running = len(functions)
                while running:  # In each round, a thread either calls or ends.
                    waiting = [call for _ in range(running) if (call := calls.get())]
                    self._answer(sorted(waiting, key=lambda call: call.position), usual)
                    running = len(waiting)
            finally:
                stopped.set_result(None)
        return [result.result() for result in results]

    def _answer(self, calls: list[_Call], usual: int) -> None:
        by_shapes = collections.defaultdict(list)
        for call in calls:
            shapes = ((name, array.shape[1:], array.dtype) for name, array in call.batch.items())
            by_shapes[frozenset(shapes)].append(call)
        for key, alike in by_shapes.items():
            first = alike[0].batch
            most = tiling.most_at_once(first["first"].shape[1:3])
            wanted = usual * _rows(first)
            size = self._batch_sizes.setdefault(key, math.ceil(wanted / math.ceil(wanted / most)))
            joined = pooling.joined([call.batch for call in alike])
            chunks = []
            for start in range(0, _rows(joined), size):
                rows = np.arange(start, start + size).clip(max=_rows(joined) - 1)  # It pads.
                chunks.append(self._predict({name: a[rows] for name, a in joined.items()}))
            outputs, start = pooling.joined(chunks), 0
            for call in alike:
                own = slice(start, start + _rows(call.batch))
                call.answer.set_result(jax.tree.map(lambda array, own=own: array[own], outputs))
                start = own.stop
