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


def serialize(record: Record) -> bytes:
    return features().serialize_example(record._asdict())


class Parser:
    """Undoes `serialize`. It imports when it is made: threads that import TFDS at once deadlock."""

    def __init__(self) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        self._message = tf_example_pb2.Example

    def __reduce__(self) -> tuple:
        return Parser, ()

    def __call__(self, serialized: bytes) -> Record:
        fields = self._message.FromString(serialized).features.feature
        first, second, *texts = (fields[name].bytes_list.value[0] for name in Record._fields[:5])
        scene, first_name, second_name = map(bytes.decode, texts)
        return Record(
            first,
            second,
            scene,
            first_name,
            second_name,
            fields["first_index"].int64_list.value[0],
            fields["second_index"].int64_list.value[0],
            fields["overlap"].float_list.value[0],
        )
