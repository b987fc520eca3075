"""One stored pair, and its form as a TFDS example."""

import functools
from typing import Any, NamedTuple

import numpy as np


class Record(NamedTuple):
    """Two JPEG images with their origin. The overlap is NaN where it is not known."""

    first: bytes
    second: bytes
    scene: str
    first_name: str
    second_name: str
    first_index: int
    second_index: int
    overlap: float


@functools.cache
def features() -> Any:
    import tensorflow_datasets as tfds

    image = functools.partial(tfds.features.Image, shape=(None, None, 3), encoding_format="jpeg")
    return tfds.features.FeaturesDict(
        {
            "first": image(),
            "second": image(),
            "scene": tfds.features.Text(),
            "first_name": tfds.features.Text(),
            "second_name": tfds.features.Text(),
            "first_index": np.int64,
            "second_index": np.int64,
            "overlap": np.float32,
        }
    )


@functools.cache
def _keep_encoded() -> dict[str, Any]:
    import tensorflow_datasets as tfds

    return {name: tfds.decode.SkipDecoding() for name in ("first", "second")}


def serialize(record: Record) -> bytes:
    return features().serialize_example(record._asdict())


def parse(serialized: bytes) -> Record:
    values = features().deserialize_example_np(serialized, decoders=_keep_encoded())
    texts = {name: values[name].decode() for name in ("scene", "first_name", "second_name")}
    return Record(**(values | texts))
