"""Samples as TFDS examples. Nothing is lost: images keep their bytes, and maps are compressed."""

import functools
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.data.labelled.collection import VIEWS, Raw, Sample, decoded
from croco_jax.data.shards import Shards
from croco_jax.errors import InputError
from croco_jax.formats import images

Fields = dict[str, tuple[str, list[int | None]]]  # Each one's type and shape.

_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"


def fields_of(sample: Sample) -> Fields:
    return {
        name: (array.dtype.name, [None, None, *array.shape[2:]] if array.ndim else [])
        for name, array in sample.items()
    }


def features(fields: Fields) -> Any:
    import tensorflow_datasets as tfds

    def feature(name: str, dtype: str, shape: list[int | None]) -> Any:
        if name in VIEWS:
            return tfds.features.Image(shape=(None, None, 3))
        return tfds.features.Tensor(
            shape=tuple(shape), dtype=np.dtype(dtype).type, encoding="zlib" if shape else "none"
        )

    maps = {name: feature(name, *form) for name, form in fields.items()}
    return tfds.features.FeaturesDict({"name": tfds.features.Text(), **maps})


def serialize(features: Any, name: str, raw: Raw) -> bytes:
    example: dict[str, Any] = decoded(name, raw)
    for view in example.keys() & VIEWS:
        given = raw[view].read_bytes() if isinstance(raw[view], Path) else raw[view]
        usual = isinstance(given, bytes) and given.startswith((_JPEG, _PNG))
        example[view] = given if usual else images.encode_png(example[view])
    return features.serialize_example({"name": name, **example})


class Records:
    """The features of each TFDS example in some files. It can be sent to worker processes."""

    def __init__(self, lengths: dict[str, int]):
        # Not later: threads that import TFDS at once deadlock.
        from tensorflow_datasets.proto import tf_example_pb2

        self._lengths, self._message = lengths, tf_example_pb2.Example
        self._shards = Shards(lengths)

    def __reduce__(self) -> tuple:
        return Records, (self._lengths,)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._message.FromString(self._shards.read(index, index + 1)[0]).features.feature
        except (RuntimeError, IndexError) as error:
            folder = next(iter(self._lengths)).rpartition("/")[0]
            raise InputError(
                f"{folder}: record {index} is damaged or out of reach ({error})"
            ) from error


def _inflate(content: bytes, dtype: str, shape: list[int]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(content), dtype).reshape(shape)


def read(records: Records, fields: Fields, index: int) -> Raw:
    stored, raw = records[index], {}
    for name, (dtype, shape) in fields.items():
        if name in VIEWS:
            raw[name] = stored[name].bytes_list.value[0]
        elif shape:
            content, sides = stored[f"{name}/value"].bytes_list, stored[f"{name}/shape"].int64_list
            raw[name] = functools.partial(_inflate, content.value[0], dtype, list(sides.value))
        else:
            raw[name] = np.int64(stored[name].int64_list.value[0])
    return raw
