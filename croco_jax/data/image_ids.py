"""Content hashes of images, which tell whether a test set shares images with a training set.

A copied, renamed or packed image keeps its id. A large dataset gives the ids of a sample, which is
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

from croco_jax.errors import system_failure

_Item = TypeVar("_Item")

MAX_FILES, MAX_RECORDS = 4096, 256  # How many of one dataset are hashed.
_MAX_STORED_IDS = 16_384
# A file up to the first size is hashed whole, and a larger one by three chunks of the second.
_MAX_WHOLE_BYTES, _CHUNK_BYTES = 2**16, 2**13


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def name_id(*parts: Any) -> int:
    """Returns an id for what has no file, such as a rendered room, from its name's `parts`."""
    return _hash(json.dumps(parts).encode())


def _hash_stream(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    if size <= _MAX_WHOLE_BYTES:
        starts, length = [0], size
    else:
        starts, length = [size // 4, size // 2, 3 * size // 4], _CHUNK_BYTES
    chunks = []
    for start in starts:
        file.seek(start)
        chunks.append(file.read(length))
    return _hash(b"".join([str(size).encode(), *chunks]))


def image_id(image: Path | bytes | np.ndarray) -> int:
    """Returns the id of an `image` file, its bytes, or an array.

    A file and its bytes have the same id. A file that cannot be read is identified by its path.
    """
    if not isinstance(image, Path):
        return _hash_stream(io.BytesIO(image if isinstance(image, bytes) else image.tobytes()))
    try:
        with image.open("rb") as file:
            return _hash_stream(file)
    except OSError as error:
        if system_failure(error):
            raise
        return name_id(str(image))


def sample(items: Iterable[_Item], name: Callable[[_Item], str], count: int) -> list[_Item]:
    """Returns the `count` of the `items` whose `name` has the smallest hash."""
    return heapq.nsmallest(count, items, lambda item: _hash(name(item).encode(errors="replace")))


def encode(ids: Iterable[int]) -> str:
    """Encodes `ids` as text for a JSON file. Of too many ids, it keeps the smallest."""
    return base64.b64encode(np.array(sorted(ids)[:_MAX_STORED_IDS], "<u8").tobytes()).decode()


def decode(text: str) -> set[int]:
    """Returns the ids in a `text` that `encode` has made."""
    return set(np.frombuffer(base64.b64decode(text), "<u8").tolist())
