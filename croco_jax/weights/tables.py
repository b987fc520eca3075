"""The name table of each model."""

from croco_jax.weights.names import PATCH, Entry, dense, norm


def _block(ours: str, theirs: str, mlp_norm: str = "norm2") -> list[Entry]:
    return [
        *norm(f"{ours}/attention_norm", f"{theirs}.norm1"),
        *dense(f"{ours}/attention/qkv", f"{theirs}.attn.qkv"),
        *dense(f"{ours}/attention/out", f"{theirs}.attn.proj"),
        *norm(f"{ours}/mlp_norm", f"{theirs}.{mlp_norm}"),
        *dense(f"{ours}/mlp/up", f"{theirs}.mlp.fc1"),
        *dense(f"{ours}/mlp/down", f"{theirs}.mlp.fc2"),
    ]


CROCO = [
    *dense("encoder/embed", "patch_embed.proj", PATCH),
    *_block("encoder/block_#", "enc_blocks.#"),
    *norm("encoder/norm", "enc_norm"),
    *dense("decoder/embed", "decoder_embed"),
    Entry("decoder/mask_token", "mask_token"),
    *_block("decoder/block_#", "dec_blocks.#", mlp_norm="norm3"),
    *norm("decoder/block_#/cross_norm", "dec_blocks.#.norm2"),
    *norm("decoder/block_#/reference_norm", "dec_blocks.#.norm_y"),
    *dense("decoder/block_#/cross/query", "dec_blocks.#.cross_attn.projq"),
    *dense("decoder/block_#/cross/key", "dec_blocks.#.cross_attn.projk"),
    *dense("decoder/block_#/cross/value", "dec_blocks.#.cross_attn.projv"),
    *dense("decoder/block_#/cross/out", "dec_blocks.#.cross_attn.proj"),
    *norm("decoder/norm", "dec_norm"),
    *dense("head", "prediction_head"),
]
