"""Name tables, which map Flax variables to the names and array layouts of PyTorch state dicts.

Each model has one table, which serves both import and export. Wherever a table takes a `grid`, that
is the rows and columns of the model's position embeddings.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

Arrays = dict[str, np.ndarray]

_DPT_FUSION = "head.dpt.scratch.refinenet"
_ALIGNMENT = 64  # Bytes. XLA uses an array that starts at a multiple of this in place.


class ArrayLayout(NamedTuple):
    """A pair of functions that convert an array between Flax's layout and PyTorch's."""

    to_torch: Callable[[np.ndarray], np.ndarray]
    from_torch: Callable[[np.ndarray], np.ndarray]


def _patch_to_torch(kernel: np.ndarray) -> np.ndarray:
    side = math.isqrt(len(kernel) // 3)
    return kernel.reshape(side, side, 3, -1).transpose(3, 2, 0, 1)


SAME = ArrayLayout(np.asarray, np.asarray)
MATRIX = ArrayLayout(np.transpose, np.transpose)
PATCH = ArrayLayout(_patch_to_torch, lambda w: w.transpose(2, 3, 1, 0).reshape(-1, len(w)))
CONV = ArrayLayout(lambda kernel: kernel.transpose(3, 2, 0, 1), lambda w: w.transpose(2, 3, 1, 0))
CONV_1X1 = ArrayLayout(lambda kernel: kernel.T[..., None, None], lambda w: w.reshape(len(w), -1).T)
TRANSPOSED_CONV = ArrayLayout(*[lambda kernel: kernel.transpose(2, 3, 0, 1)] * 2)
TOKEN = ArrayLayout(lambda token: token[None, None], np.ravel)


def rows_of(grid: tuple[int, int], *leading: int) -> ArrayLayout:
    """Returns the layout of position embeddings, which PyTorch stores with one row per patch.

    Args:
        grid: The rows and columns of patches. Flax stores the embeddings as [rows, columns, d].
        *leading: The sizes of any leading axes that PyTorch's tensor has.
    """
    return ArrayLayout(
        lambda table: table.reshape(*leading, -1, table.shape[-1]),
        lambda rows: rows.reshape(*grid, rows.shape[-1]),
    )


class NameMapping(NamedTuple):
    """The PyTorch names and layout of one Flax array. In names, `#` stands for a block's number.

    Attributes:
        flax_name: The array's path, such as "params/encoder/block_#/mlp/up/kernel".
        torch_names: The tensors that make the array when they are converted, and concatenated along
            its last axis.
        layout: The conversion of each tensor.
    """

    flax_name: str
    torch_names: tuple[str, ...]
    layout: ArrayLayout = SAME

    def numbered(self, number: str) -> "NameMapping":
        """Returns this mapping for the block `number`."""
        torch_names = tuple(name.replace("#", number) for name in self.torch_names)
        return NameMapping(self.flax_name.replace("#", number), torch_names, self.layout)


Table = Sequence[NameMapping]


def array(flax_name: str, torch_name: str, layout: ArrayLayout = SAME) -> NameMapping:
    """Returns the mapping of the array `flax_name` to the one tensor `torch_name`."""
    return NameMapping(flax_name, (torch_name,), layout)


def dense(flax_name: str, *torch_names: str, layout: ArrayLayout = MATRIX) -> list[NameMapping]:
    """Returns the mappings of a linear or convolutional layer's kernel and bias.

    Args:
        flax_name: The layer's path below "params".
        *torch_names: PyTorch's layer, or several whose outputs Flax computes in one.
        layout: The conversion of the kernel.
    """
    return [
        NameMapping(
            f"params/{flax_name}/kernel", tuple(f"{name}.weight" for name in torch_names), layout
        ),
        NameMapping(f"params/{flax_name}/bias", tuple(f"{name}.bias" for name in torch_names)),
    ]


def norm(flax_name: str, torch_name: str) -> list[NameMapping]:
    """Returns the mappings of a normalisation layer's scale and bias."""
    return [
        array(f"params/{flax_name}/scale", f"{torch_name}.weight"),
        array(f"params/{flax_name}/bias", f"{torch_name}.bias"),
    ]


def batch_norm(flax_name: str, torch_name: str) -> list[NameMapping]:
    """Returns the mappings of a batch norm's scale, bias and running statistics."""
    return [
        *norm(flax_name, torch_name),
        array(f"batch_stats/{flax_name}/mean", f"{torch_name}.running_mean"),
        array(f"batch_stats/{flax_name}/var", f"{torch_name}.running_var"),
    ]


def renamed(
    table: Table, flax: tuple[str, str] = ("", ""), torch: tuple[str, str] = ("", "")
) -> list[NameMapping]:
    """Returns `table` with a text replaced once in each name: `flax` and `torch` are (old, new)."""
    return [
        NameMapping(
            flax_name.replace(*flax, 1), tuple(name.replace(*torch, 1) for name in names), layout
        )
        for flax_name, names, layout in table
    ]


def _present(
    table: Table, names: Collection[str], name_of: Callable[[NameMapping], str]
) -> Iterator[NameMapping]:
    """Yields the mappings, with block numbers filled in, whose `name_of` is among `names`."""
    for entry in table:
        pattern = re.compile(re.escape(name_of(entry)).replace(r"\#", r"(\d+)"))
        for match in filter(None, map(pattern.fullmatch, names)):
            yield entry.numbered("".join(match.groups()))


def to_torch(variables: Mapping[str, Any], table: Table) -> Arrays:
    """Converts Flax `variables` to a state dict. `table` must map every one of them."""
    arrays, state = traverse_util.flatten_dict(variables, sep="/"), {}
    for entry in _present(table, list(arrays), lambda entry: entry.flax_name):
        parts = np.split(np.asarray(arrays.pop(entry.flax_name)), len(entry.torch_names), axis=-1)
        for name, part in zip(entry.torch_names, parts, strict=True):
            state[name] = np.ascontiguousarray(entry.layout.to_torch(part))
    if arrays:
        raise KeyError(f"the name table lacks {list(arrays)}")
    return state


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates `parts` along their last axis, in memory that JAX on a CPU need not copy."""
    shape = *parts[0].shape[:-1], sum(part.shape[-1] for part in parts)
    memory = np.empty(sum(part.nbytes for part in parts) + _ALIGNMENT, np.uint8)
    joined = np.ndarray(shape, parts[0].dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    return np.concatenate(parts, axis=-1, out=joined)


def take_from_torch(state: Arrays, table: Table) -> dict[str, Any]:
    """Converts a `state` dict to Flax variables, and removes each tensor as it is converted."""
    arrays = {}
    for entry in _present(table, list(state), lambda entry: entry.torch_names[0]):
        if all(name in state for name in entry.torch_names):
            parts = [entry.layout.from_torch(state.pop(name)) for name in entry.torch_names]
            arrays[entry.flax_name] = _joined(parts)
    return traverse_util.unflatten_dict(arrays, sep="/")


def from_torch(state: Mapping[str, np.ndarray], table: Table) -> tuple[dict[str, Any], list[str]]:
    """Converts a `state` dict to Flax variables, and also returns the names that `table` lacks."""
    unmapped = dict(state)
    return take_from_torch(unmapped, table), list(unmapped)


def block(flax_name: str, torch_name: str, mlp_norm: str = "norm2") -> list[NameMapping]:
    """Returns the mappings of a transformer block to timm's names, which CroCo's follow.

    `mlp_norm` is PyTorch's name of the norm before the MLP.
    """
    return [
        *norm(f"{flax_name}/attention_norm", f"{torch_name}.norm1"),
        *dense(f"{flax_name}/attention/qkv", f"{torch_name}.attn.qkv"),
        *dense(f"{flax_name}/attention/out", f"{torch_name}.attn.proj"),
        *norm(f"{flax_name}/mlp_norm", f"{torch_name}.{mlp_norm}"),
        *dense(f"{flax_name}/mlp/up", f"{torch_name}.mlp.fc1"),
        *dense(f"{flax_name}/mlp/down", f"{torch_name}.mlp.fc2"),
        array(f"params/{flax_name}/attention_gain", f"{torch_name}.ls1.gamma"),
        array(f"params/{flax_name}/mlp_gain", f"{torch_name}.ls2.gamma"),
    ]


def croco(grid: tuple[int, int]) -> Table:
    """Returns the name table of CroCo's encoder, decoder and completion head."""
    return [
        *dense("encoder/embed", "patch_embed.proj", layout=PATCH),
        array("fixed/encoder/positions", "enc_pos_embed", rows_of(grid)),
        *block("encoder/block_#", "enc_blocks.#"),
        *norm("encoder/norm", "enc_norm"),
        *dense("decoder/embed", "decoder_embed"),
        array("params/decoder/mask_token", "mask_token"),
        array("fixed/decoder/positions", "dec_pos_embed", rows_of(grid)),
        *block("decoder/block_#", "dec_blocks.#", mlp_norm="norm3"),
        *norm("decoder/block_#/cross_norm", "dec_blocks.#.norm2"),
        *norm("decoder/block_#/reference_norm", "dec_blocks.#.norm_y"),
        *dense("decoder/block_#/cross/query", "dec_blocks.#.cross_attn.projq"),
        *dense("decoder/block_#/cross/key", "dec_blocks.#.cross_attn.projk"),
        *dense("decoder/block_#/cross/value", "dec_blocks.#.cross_attn.projv"),
        *dense("decoder/block_#/cross/out", "dec_blocks.#.cross_attn.proj"),
        *norm("decoder/norm", "dec_norm"),
        *dense("head", "prediction_head"),
        # The official code lacks these: extra output maps, CatBlock, MAE and DINOv2 encoders.
        *dense("maps", "maps_head"),
        array("params/decoder/views", "dec_view_embed"),
        array("params/encoder/class_token", "enc_cls_token", TOKEN),
        array("params/encoder/positions", "enc_learned_pos_embed", rows_of(grid)),
    ]


def _dpt_residual_units(name: str, conv: str) -> list[NameMapping]:
    """Returns the mappings of the convolution `name`, PyTorch's `conv`, in all residual units."""
    unused = f"{_DPT_FUSION}4.resConfUnit1.{conv}"
    return [
        array(f"fixed/head/spare_{name}_kernel", f"{unused}.weight", CONV),
        array(f"fixed/head/spare_{name}_bias", f"{unused}.bias"),
        *dense(f"head/skip_#/{name}", f"{_DPT_FUSION}#.resConfUnit1.{conv}", layout=CONV),
        *dense(f"head/fuse_#/{name}", f"{_DPT_FUSION}#.resConfUnit2.{conv}", layout=CONV),
    ]


def dpt() -> Table:
    """Returns the name table of the DPT head, as CroCo-Stereo and CroCo-Flow have it."""
    return [
        *dense("head/tap_#", "head.dpt.act_#_postprocess.0", layout=CONV_1X1),
        *dense("head/shrink", "head.dpt.act_4_postprocess.1", layout=CONV),
        *dense("head/enlarge_#", "head.dpt.act_#_postprocess.1", layout=TRANSPOSED_CONV),
        array("params/head/level_#/kernel", "head.dpt.scratch.layer#_rn.weight", CONV),
        *_dpt_residual_units("first", "conv1"),
        *_dpt_residual_units("second", "conv2"),
        *dense("head/mix_#", f"{_DPT_FUSION}#.out_conv", layout=CONV_1X1),
        *dense("head/narrow", "head.dpt.head.0", layout=CONV),
        *dense("head/last", "head.dpt.head.2", layout=CONV),
        *dense("head/out", "head.dpt.head.4", layout=CONV_1X1),
    ]


def _resnet(network: str) -> Table:
    """Returns the name table of the ResNet `network`: "encoder" or "pose_encoder"."""

    def conv_and_norm(scope: str, suffix: str, conv: str, bn: str) -> list[NameMapping]:
        return [
            array(f"params/{scope}/conv{suffix}/kernel", f"{network}.encoder.{conv}.weight", CONV),
            *batch_norm(f"{scope}/norm{suffix}", f"{network}.encoder.{bn}"),
        ]

    table = conv_and_norm(network, "1", "conv1", "bn1")
    for stage in (1, 2, 3, 4):
        scope, layer = f"{network}/stage{stage}_#", f"layer{stage}.#"
        table += conv_and_norm(scope, "_shortcut", f"{layer}.downsample.0", f"{layer}.downsample.1")
        for n in "123":
            table += conv_and_norm(scope, n, f"{layer}.conv{n}", f"{layer}.bn{n}")
    return table


def _pose_network() -> Table:
    return [*_resnet("pose_encoder"), *dense("pose_head/layer_#", "pose.net.#", layout=CONV)]


def monodepth() -> Table:
    """Returns the name table of Depth Hints. Each name starts with that of its official file."""
    table = [*_resnet("encoder"), *_pose_network()]
    for level in range(5):
        for name, number in (("before", 8 - 2 * level), ("after", 9 - 2 * level)):
            table += dense(f"head/{name}_{level}", f"depth.decoder.{number}.conv.conv", layout=CONV)
        table += dense(f"head/out_{level}", f"depth.decoder.{10 + level}.conv", layout=CONV)
    return table


def downstream(grid: tuple[int, int]) -> Table:
    """Returns the name table of a fine-tuned model with any head.

    Only the DPT head has names in the official code. Those of the ConvNeXt head are MultiMAE's.
    """
    return [
        *croco(grid),
        *dpt(),
        *_pose_network(),
        *dense("head/unfold", "head.proj_dec"),
        *dense("head/conv_#", "head.blocks.#.dwconv", layout=CONV),
        *norm("head/norm_#", "head.blocks.#.norm"),
        *dense("head/mlp_#/up", "head.blocks.#.pwconv1"),
        *dense("head/mlp_#/down", "head.blocks.#.pwconv2"),
        *dense("head/classes", "head.final_layer", layout=CONV_1X1),
        *(
            entry
            for name in ("patches", "reduce", "hidden", "motion", "probe")
            for entry in dense(f"head/{name}", f"head.{name}")
        ),
        array("batch_stats/head/norm/mean", "head.norm.running_mean"),
        array("batch_stats/head/norm/var", "head.norm.running_var"),
    ]


def timm(grid: tuple[int, int]) -> Table:
    """Returns the name table of an encoder as timm's ViT, whose names DINOv2's release has too."""
    return [
        *dense("encoder/embed", "patch_embed.proj", layout=PATCH),
        array("params/encoder/class_token", "cls_token", TOKEN),
        array("params/encoder/positions", "pos_embed", rows_of(grid, 1)),
        array("fixed/encoder/positions", "pos_embed", rows_of(grid, 1)),
        *block("encoder/block_#", "blocks.#"),
        *norm("encoder/norm", "norm"),
    ]


def _transformers(grid: tuple[int, int], norm1: str, norm2: str, up: str, down: str) -> Table:
    flax_name, torch_name = "encoder/block_#", "encoder.layer.#"
    qkv = (f"{torch_name}.attention.attention.{name}" for name in ("query", "key", "value"))
    return [
        *dense("encoder/embed", "embeddings.patch_embeddings.projection", layout=PATCH),
        array("params/encoder/class_token", "embeddings.cls_token", TOKEN),
        array("params/encoder/positions", "embeddings.position_embeddings", rows_of(grid, 1)),
        *norm(f"{flax_name}/attention_norm", f"{torch_name}.{norm1}"),
        *dense(f"{flax_name}/attention/qkv", *qkv),
        *dense(f"{flax_name}/attention/out", f"{torch_name}.attention.output.dense"),
        *norm(f"{flax_name}/mlp_norm", f"{torch_name}.{norm2}"),
        *dense(f"{flax_name}/mlp/up", f"{torch_name}.{up}"),
        *dense(f"{flax_name}/mlp/down", f"{torch_name}.{down}"),
        array(f"params/{flax_name}/attention_gain", f"{torch_name}.layer_scale1.lambda1"),
        array(f"params/{flax_name}/mlp_gain", f"{torch_name}.layer_scale2.lambda1"),
        *norm("encoder/norm", "layernorm"),
    ]


def mae(grid: tuple[int, int]) -> Table:
    """Returns the name table of MAE's encoder, as `transformers` saves it."""
    return _transformers(
        grid, "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"
    )


def dinov2(grid: tuple[int, int]) -> Table:
    """Returns the name table of DINOv2, as `transformers` saves it."""
    return _transformers(grid, "norm1", "norm2", "mlp.fc1", "mlp.fc2")
