"""The official weights of RoMa and of the DeDoDe detector."""

from collections.abc import Callable
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.utils import files
from croco_jax.weights import downloads, name_tables, tensor_files
from croco_jax.weights.name_tables import (
    CONV,
    CONV_1X1,
    Arrays,
    NameMapping,
    Table,
    batch_norm,
    dense,
)


def _vgg(theirs: str) -> list[NameMapping]:
    """Convolutions and norms share one sequence, in which each norm follows its convolution."""
    convolutions = (0, 3, 7, 10, 14, 17, 20, 23, 27, 30, 33, 36)
    return [
        entry
        for n in convolutions
        for entry in (
            *dense(f"vgg/conv_{n}", f"{theirs}.{n}", layout=CONV),
            *batch_norm(f"vgg/norm_{n + 1}", f"{theirs}.{n + 1}"),
        )
    ]


def _refiner(ours: str, theirs: str, entry_layout: name_tables.ArrayLayout) -> list[NameMapping]:
    table = dense(f"{ours}/out", f"{theirs}.out_conv", layout=CONV_1X1)
    for at, block, layout in (
        (f"{ours}/entry", f"{theirs}.block1", entry_layout),
        (f"{ours}/block_#", f"{theirs}.hidden_blocks.#", CONV),
    ):
        table += dense(f"{at}/first", f"{block}.0", layout=layout)
        table += batch_norm(f"{at}/norm", f"{block}.1")
        table += dense(f"{at}/mix", f"{block}.3", layout=CONV_1X1)
    return table


def _roma_table() -> Table:
    table = [
        *_vgg("encoder.cnn.layers"),
        *dense("places", "decoder.gps.16.pos_conv", layout=CONV_1X1),
        *name_tables.block("classifier/block_#", "decoder.embedding_decoder.blocks.#"),
        *dense("classifier/out", "decoder.embedding_decoder.to_out"),
        *dense("project_#/mix", "decoder.proj.#.0", layout=CONV_1X1),
        *batch_norm("project_#/norm", "decoder.proj.#.1"),
        *dense("refiner_#/embed", "decoder.conv_refiner.#.disp_emb", layout=CONV_1X1),
    ]
    for scale in (16, 8, 4, 2, 1):
        table += _refiner(f"refiner_{scale}", f"decoder.conv_refiner.{scale}", CONV)
    return table


def roma(state: Arrays) -> dict[str, Any]:
    """Without DINOv2, which the official files leave out."""
    no_biases = {
        name.removesuffix("weight") + "bias": np.zeros(len(kernel), np.float32)
        for name, kernel in state.items()
        if name.endswith("attn.qkv.weight")
    }
    return name_tables.from_torch(no_biases | state, _roma_table())[0]


def dedode(state: Arrays) -> dict[str, Any]:
    table = _vgg("encoder.layers")
    for stride in (8, 4, 2, 1):
        table += _refiner(f"refiner_{stride}", f"decoder.layers.{stride}", CONV_1X1)
    return name_tables.from_torch(state, table)[0]


def read(model: str, convert: Callable[[Arrays], dict[str, Any]]) -> dict[str, Any]:
    """The variables in a file or, by its name, in a release."""
    path = files.local_path(model)
    if path.is_file():
        return convert(tensor_files.read(path).tensors)
    if model not in downloads.MATCHERS:
        raise InputError(f"{model}: no such file, nor one of {', '.join(downloads.MATCHERS)}")
    return convert(downloads.read_released(model)[1].tensors)
