"""Parameters under another framework's names and layouts. One table serves both directions.

The name table of each model. `grid` is the rows and columns of its table of positions.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

Arrays = dict[str, np.ndarray]


class ArrayLayout(NamedTuple):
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
    """A table of positions, which they keep with one row a patch."""
    return ArrayLayout(
        lambda table: table.reshape(*leading, -1, table.shape[-1]),
        lambda rows: rows.reshape(*grid, rows.shape[-1]),
    )


class NameMapping(NamedTuple):
    """One of our arrays. `#` stands for a block's number on both sides.

    Several of their arrays are ours when joined along its last axis.
    """

    ours: str
    theirs: tuple[str, ...]
    layout: ArrayLayout = SAME


Table = Sequence[NameMapping]


def array(ours: str, theirs: str, layout: ArrayLayout = SAME) -> NameMapping:
    return NameMapping(ours, (theirs,), layout)


def dense(ours: str, *theirs: str, layout: ArrayLayout = MATRIX) -> list[NameMapping]:
    return [
        NameMapping(f"params/{ours}/kernel", tuple(f"{name}.weight" for name in theirs), layout),
        NameMapping(f"params/{ours}/bias", tuple(f"{name}.bias" for name in theirs)),
    ]


def norm(ours: str, theirs: str) -> list[NameMapping]:
    return [
        array(f"params/{ours}/scale", f"{theirs}.weight"),
        array(f"params/{ours}/bias", f"{theirs}.bias"),
    ]


def batch_norm(ours: str, theirs: str) -> list[NameMapping]:
    return [
        *norm(ours, theirs),
        array(f"batch_stats/{ours}/mean", f"{theirs}.running_mean"),
        array(f"batch_stats/{ours}/var", f"{theirs}.running_var"),
    ]


def _present(
    table: Table, names: Collection[str], side: Callable[[NameMapping], str]
) -> Iterator[NameMapping]:
    """The entries, with block numbers filled in, whose `side` is among `names`."""
    for entry in table:
        pattern = re.compile(re.escape(side(entry)).replace(r"\#", r"(\d+)"))
        for match in filter(None, map(pattern.fullmatch, names)):
            number = "".join(match.groups())
            theirs = tuple(name.replace("#", number) for name in entry.theirs)
            yield NameMapping(entry.ours.replace("#", number), theirs, entry.layout)


def to_torch(variables: Mapping[str, Any], table: Table) -> Arrays:
    ours, state = traverse_util.flatten_dict(variables, sep="/"), {}
    for entry in _present(table, list(ours), lambda entry: entry.ours):
        pieces = np.split(np.asarray(ours.pop(entry.ours)), len(entry.theirs), axis=-1)
        for name, piece in zip(entry.theirs, pieces, strict=True):
            state[name] = np.ascontiguousarray(entry.layout.to_torch(piece))
    if ours:
        raise KeyError(f"the name table lacks {list(ours)}")
    return state


def from_torch(state: Mapping[str, np.ndarray], table: Table) -> tuple[dict[str, Any], list[str]]:
    """The variables, and the names in `state` that the table has no place for."""
    rest, ours = dict(state), {}
    for entry in _present(table, state.keys(), lambda entry: entry.theirs[0]):
        if all(name in rest for name in entry.theirs):
            pieces = [entry.layout.from_torch(rest.pop(name)) for name in entry.theirs]
            ours[entry.ours] = np.ascontiguousarray(np.concatenate(pieces, axis=-1))
    return traverse_util.unflatten_dict(ours, sep="/"), list(rest)


def block(ours: str, theirs: str, mlp_norm: str = "norm2") -> list[NameMapping]:
    """In timm's names, which CroCo's follow."""
    return [
        *norm(f"{ours}/attention_norm", f"{theirs}.norm1"),
        *dense(f"{ours}/attention/qkv", f"{theirs}.attn.qkv"),
        *dense(f"{ours}/attention/out", f"{theirs}.attn.proj"),
        *norm(f"{ours}/mlp_norm", f"{theirs}.{mlp_norm}"),
        *dense(f"{ours}/mlp/up", f"{theirs}.mlp.fc1"),
        *dense(f"{ours}/mlp/down", f"{theirs}.mlp.fc2"),
        array(f"params/{ours}/attention_gain", f"{theirs}.ls1.gamma"),
        array(f"params/{ours}/mlp_gain", f"{theirs}.ls2.gamma"),
    ]


def croco(grid: tuple[int, int]) -> Table:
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
        # Without an official twin: further channels, CatBlock, and the encoders of MAE and DINOv2.
        *dense("maps", "maps_head"),
        array("params/decoder/views", "dec_view_embed"),
        array("params/encoder/class_token", "enc_cls_token", TOKEN),
        array("params/encoder/positions", "enc_learned_pos_embed", rows_of(grid)),
    ]


def _dpt() -> Table:
    fusion, convs = "head.dpt.scratch.refinenet", {"first": "conv1", "second": "conv2"}
    return [
        *dense("head/tap_#", "head.dpt.act_#_postprocess.0", layout=CONV_1X1),
        *dense("head/shrink", "head.dpt.act_4_postprocess.1", layout=CONV),
        *dense("head/enlarge_#", "head.dpt.act_#_postprocess.1", layout=TRANSPOSED_CONV),
        array("params/head/level_#/kernel", "head.dpt.scratch.layer#_rn.weight", CONV),
        *(
            entry
            for ours, theirs in convs.items()
            for entry in (
                array(
                    f"fixed/head/spare_{ours}_kernel",
                    f"{fusion}4.resConfUnit1.{theirs}.weight",
                    CONV,
                ),
                array(f"fixed/head/spare_{ours}_bias", f"{fusion}4.resConfUnit1.{theirs}.bias"),
                *dense(f"head/skip_#/{ours}", f"{fusion}#.resConfUnit1.{theirs}", layout=CONV),
                *dense(f"head/fuse_#/{ours}", f"{fusion}#.resConfUnit2.{theirs}", layout=CONV),
            )
        ),
        *dense("head/mix_#", f"{fusion}#.out_conv", layout=CONV_1X1),
        *dense("head/narrow", "head.dpt.head.0", layout=CONV),
        *dense("head/last", "head.dpt.head.2", layout=CONV),
        *dense("head/out", "head.dpt.head.4", layout=CONV_1X1),
    ]


def _resnet(ours: str) -> Table:
    def conv_and_norm(at: str, end: str, conv: str, its_norm: str) -> list[NameMapping]:
        return [
            array(f"params/{ours}{at}/conv{end}/kernel", f"{ours}.encoder.{conv}.weight", CONV),
            *batch_norm(f"{ours}{at}/norm{end}", f"{ours}.encoder.{its_norm}"),
        ]

    table = conv_and_norm("", "1", "conv1", "bn1")
    for stage in (1, 2, 3, 4):
        at, layer = f"/stage{stage}_#", f"layer{stage}.#"
        table += conv_and_norm(at, "_shortcut", f"{layer}.downsample.0", f"{layer}.downsample.1")
        for n in "123":
            table += conv_and_norm(at, n, f"{layer}.conv{n}", f"{layer}.bn{n}")
    return table


def _pose_network() -> Table:
    return [*_resnet("pose_encoder"), *dense("pose_head/layer_#", "pose.net.#", layout=CONV)]


def monodepth() -> Table:
    """Each name starts with that of its official file."""
    table = [*_resnet("encoder"), *_pose_network()]
    for level in range(5):
        for name, number in (("before", 8 - 2 * level), ("after", 9 - 2 * level)):
            table += dense(f"head/{name}_{level}", f"depth.decoder.{number}.conv.conv", layout=CONV)
        table += dense(f"head/out_{level}", f"depth.decoder.{10 + level}.conv", layout=CONV)
    return table


def downstream(grid: tuple[int, int]) -> Table:
    """With any head. Only DPT has an official twin; ConvNeXt's names are MultiMAE's."""
    return [
        *croco(grid),
        *_dpt(),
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
    return [
        *dense("encoder/embed", "patch_embed.proj", layout=PATCH),
        array("params/encoder/class_token", "cls_token", TOKEN),
        array("params/encoder/positions", "pos_embed", rows_of(grid, 1)),
        array("fixed/encoder/positions", "pos_embed", rows_of(grid, 1)),
        *block("encoder/block_#", "blocks.#"),
        *norm("encoder/norm", "norm"),
    ]


def _transformers(grid: tuple[int, int], norm1: str, norm2: str, up: str, down: str) -> Table:
    ours, theirs = "encoder/block_#", "encoder.layer.#"
    qkv = (f"{theirs}.attention.attention.{name}" for name in ("query", "key", "value"))
    return [
        *dense("encoder/embed", "embeddings.patch_embeddings.projection", layout=PATCH),
        array("params/encoder/class_token", "embeddings.cls_token", TOKEN),
        array("params/encoder/positions", "embeddings.position_embeddings", rows_of(grid, 1)),
        *norm(f"{ours}/attention_norm", f"{theirs}.{norm1}"),
        *dense(f"{ours}/attention/qkv", *qkv),
        *dense(f"{ours}/attention/out", f"{theirs}.attention.output.dense"),
        *norm(f"{ours}/mlp_norm", f"{theirs}.{norm2}"),
        *dense(f"{ours}/mlp/up", f"{theirs}.{up}"),
        *dense(f"{ours}/mlp/down", f"{theirs}.{down}"),
        array(f"params/{ours}/attention_gain", f"{theirs}.layer_scale1.lambda1"),
        array(f"params/{ours}/mlp_gain", f"{theirs}.layer_scale2.lambda1"),
        *norm("encoder/norm", "layernorm"),
    ]


def mae(grid: tuple[int, int]) -> Table:
    return _transformers(
        grid, "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"
    )


def dinov2(grid: tuple[int, int]) -> Table:
    return _transformers(grid, "norm1", "norm2", "mlp.fc1", "mlp.fc2")
