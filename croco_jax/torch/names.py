"""The translation of an export's tensor names, which are the official code's, to the modules'."""

import re

from torch import Tensor

# Tensors that no module here reads. The official DPT head registers some layers twice, and has one
# that it never calls. Only training on video needs the pose network of Depth Hints.
_UNUSED = re.compile(
    r"head\.dpt\.(act_postprocess|scratch\.layer_rn|scratch\.refinenet4\.resConfUnit1)\."
    r"|downstream_head\d\.dpt\.scratch\.(layer_rn|refinenet4\.resConfUnit1)\."
    r"|pose(_encoder)?\."
)
# Substitutions, which are all applied in this order.
_RULES = {
    # DUSt3R and MASt3R.
    r"^dec_blocks2": "decoder.second_blocks",
    r"^downstream_head1": "head",
    r"^downstream_head2": "second_head",
    r"head\.head_local_features": "descriptor_head.mlp",
    **{rf"act_postprocess\.{n}": f"act_{n + 1}_postprocess" for n in range(4)},
    # Embeddings and stacks.
    r"^patch_embed\.proj": "encoder.embed",
    r"^decoder_embed": "decoder.embed",
    r"^mask_token": "decoder.mask_token",
    r"^prediction_head": "head",
    r"^maps_head": "maps",
    r"^(enc|dec)_": r"\1oder.",
    r"\.(learned_)?pos_embed": ".positions",
    r"\.cls_token": ".class_token",
    r"\.view_embed": ".views",
    # Transformer blocks.
    r"\.norm1\.": ".attention_norm.",
    r"^(decoder.*)\.norm2\.": r"\1.cross_norm.",
    r"\.norm[23]\.": ".mlp_norm.",
    r"\.norm_y\.": ".reference_norm.",
    r"\.attn\.": ".attention.",
    r"\.cross_attn\.": ".cross.",
    r"\.projq\.": ".query.",
    r"\.projk\.": ".key.",
    r"\.projv\.": ".value.",
    r"\.proj\.": ".out.",
    r"\.(mlp\.fc|pwconv)1\.": ".mlp.up.",
    r"\.(mlp\.fc|pwconv)2\.": ".mlp.down.",
    r"\.ls1\.gamma": ".attention_gain",
    r"\.ls2\.gamma": ".mlp_gain",
    # Heads.
    r"^(second_)?head\.(patches|final_layer|motion|probe|dpt\.head\.4)\.": r"\1head.out.",
    r"\.proj_dec\.": ".unfold.",
    r"\.dwconv\.": ".conv.",
    r"dpt\.head\.0": "narrow",
    r"dpt\.head\.2": "last",
    r"_postprocess\.0": ".tap",
    r"_postprocess\.1": ".resample",
    r"_rn\.": ".project.",
    r"\.resConfUnit1\.": ".skip.",
    r"\.resConfUnit2\.": ".fuse.",
    r"\.conv1\.": ".first.",
    r"\.conv2\.": ".second.",
    r"\.out_conv\.": ".mix.",
    **{rf"dpt\.(act_|scratch\.layer|scratch\.refinenet){n + 1}": f"levels.{n}" for n in range(4)},
}


def _module_name(name: str) -> str:
    for pattern, replacement in _RULES.items():
        name = re.sub(pattern, replacement, name)
    return name


def to_state_dict(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the `tensors` of an export that the modules use, under the modules' names."""
    return {_module_name(name): x for name, x in tensors.items() if not _UNUSED.match(name)}
