"""Numbers that identify images by their content, to tell whether two datasets share any.

A copied, renamed or packed image keeps its id. A large dataset gives those of a sample, which is
chosen by a hash of the images' names, so that two splits of it sample the same images.
"""

import base64
import hashlib
import heapq
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

_Item = TypeVar("_Item")

MOST_FILES, MOST_RECORDS = 4096, 256  # That are read of one dataset.
_MOST_STORED = 16_384
_WHOLE, _PIECE = 2**16, 2**13  # Bytes. Of a larger file, three pieces are hashed.


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def name_id(*parts: Any) -> int:
    """Identifies what has no file of its own, such as a rendered room."""
    return _hash(json.dumps(parts).encode())


def _of_stream(file: IO[bytes]) -> int:
    size, pieces = file.seek(0, io.SEEK_END), []
    for start in (0,) if size <= _WHOLE else (size // 4, size // 2, 3 * size // 4):
        file.seek(start)
        pieces.append(file.read(size if size <= _WHOLE else _PIECE))
    return _hash(b"".join([str(size).encode(), *pieces]))


def image_id(image: Path | bytes | np.ndarray) -> int:
    """A file and its bytes have the same id. One that cannot be read goes by its path."""
    if not isinstance(image, Path):
        return _of_stream(io.BytesIO(image if isinstance(image, bytes) else image.tobytes()))
    try:
        with image.open("rb") as file:
            return _of_stream(file)
    except OSError:
        return name_id(str(image))


def sample(items: Iterable[_Item], name: Callable[[_Item], str], count: int) -> list[_Item]:
    return heapq.nsmallest(count, items, lambda item: _hash(name(item).encode(errors="replace")))


def encode(ids: Iterable[int]) -> str:
    """Returns text for a JSON file. Of too many ids, it keeps the smallest."""
    return base64.b64encode(np.array(sorted(ids)[:_MOST_STORED], "<u8").tobytes()).decode()


def decode(text: str) -> set[int]:
    return set(np.frombuffer(base64.b64decode(text), "<u8").tolist())
