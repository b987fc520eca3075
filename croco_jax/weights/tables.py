"""The name table of each model. `grid` is the rows and columns of its table of positions."""

from croco_jax.weights.names import (
    CONV,
    CONV_1X1,
    PATCH,
    TOKEN,
    TRANSPOSED_CONV,
    Entry,
    Table,
    array,
    batch_norm,
    dense,
    norm,
    rows_of,
)


def block(ours: str, theirs: str, mlp_norm: str = "norm2") -> list[Entry]:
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
    def conv_and_norm(at: str, end: str, conv: str, its_norm: str) -> list[Entry]:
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
