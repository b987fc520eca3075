"""Reading the official weights of RoMa and of the DeDoDe detector."""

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


def _vgg(torch_name: str) -> list[NameMapping]:
    """Returns the name mappings of VGG. In its `Sequential`, each norm follows its convolution."""
    convolutions = (0, 3, 7, 10, 14, 17, 20, 23, 27, 30, 33, 36)
    return [
        entry
        for n in convolutions
        for entry in (
            *dense(f"vgg/conv_{n}", f"{torch_name}.{n}", layout=CONV),
            *batch_norm(f"vgg/norm_{n + 1}", f"{torch_name}.{n + 1}"),
        )
    ]


def _refiner(
    flax_name: str, torch_name: str, entry_layout: name_tables.ArrayLayout
) -> list[NameMapping]:
    table = dense(f"{flax_name}/out", f"{torch_name}.out_conv", layout=CONV_1X1)
    for flax_block, torch_block, layout in (
        (f"{flax_name}/entry", f"{torch_name}.block1", entry_layout),
        (f"{flax_name}/block_#", f"{torch_name}.hidden_blocks.#", CONV),
    ):
        table += dense(f"{flax_block}/first", f"{torch_block}.0", layout=layout)
        table += batch_norm(f"{flax_block}/norm", f"{torch_block}.1")
        table += dense(f"{flax_block}/mix", f"{torch_block}.3", layout=CONV_1X1)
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
    """Converts RoMa's `state` dict to Flax variables. The official files leave out DINOv2."""
    no_biases = {
        name.removesuffix("weight") + "bias": np.zeros(len(kernel), np.float32)
        for name, kernel in state.items()
        if name.endswith("attn.qkv.weight")
    }
    return name_tables.from_torch(no_biases | state, _roma_table())[0]


def dedode(state: Arrays) -> dict[str, Any]:
    """Converts the DeDoDe detector's `state` dict to Flax variables."""
    table = _vgg("encoder.layers")
    for stride in (8, 4, 2, 1):
        table += _refiner(f"refiner_{stride}", f"decoder.layers.{stride}", CONV_1X1)
    return name_tables.from_torch(state, table)[0]


def read(model: str, convert: Callable[[Arrays], dict[str, Any]]) -> dict[str, Any]:
    """Reads a matcher's Flax variables.

    Args:
        model: A file, or the name of a release in `downloads.MATCHERS`.
        convert: `roma` or `dedode`.
    """
    path = files.local_path(model)
    if path.is_file():
        return convert(tensor_files.read(path).tensors)
    if model not in downloads.MATCHERS:
        raise InputError(f"{model}: no such file, nor one of {', '.join(downloads.MATCHERS)}")
    return convert(downloads.read_released(model)[1].tensors)
