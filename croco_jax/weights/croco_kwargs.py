"""Working out the arguments of the official `CroCoNet` that a file was made with."""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError
from croco_jax.weights.names import Arrays

DEFAULTS = {
    "img_size": 224,
    "patch_size": 16,
    "mask_ratio": 0.9,
    "enc_embed_dim": 768,
    "enc_depth": 12,
    "enc_num_heads": 12,
    "dec_embed_dim": 512,
    "dec_depth": 8,
    "dec_num_heads": 16,
    "mlp_ratio": 4,
    "norm_im2_in_dec": True,
    "pos_embed": "cosine",
}
# The heads of the released stacks, by width and depth. Shapes do not tell them.
_HEADS = {"enc": {(768, 12): 12, (1024, 24): 16}, "dec": {(512, 8): 16, (768, 12): 12}}


def _parse_call(path: Path, text: str) -> dict[str, Any]:
    """The keywords of a constructor call such as "CroCoNet(enc_depth=24)", without running it."""
    call: Any = None
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        call = ast.parse(text[:10_000].strip(), mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise InputError(f"{path}: its args.model is not a call with keywords: {text[:200]!r}")
    keywords = {}
    for keyword in call.keywords:
        # Classes derived from CroCoNet, such as DUSt3R's, have further arguments for their heads.
        if call.func.id == "CroCoNet" or keyword.arg in (*DEFAULTS, "norm_layer", None):
            try:
                keywords[str(keyword.arg)] = ast.literal_eval(keyword.value)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path}: {keyword.arg} in its args.model is not a plain value, and text from "
                    "a file is never run"
                ) from error
    return keywords


def _stated(path: Path, extras: Mapping[str, Any]) -> dict[str, Any] | None:
    args = extras.get("args")
    if isinstance(extras.get("croco_kwargs"), Mapping):
        return dict(extras["croco_kwargs"])
    if isinstance(args, Mapping) and isinstance(args.get("croco_args"), Mapping):
        return dict(args["croco_args"])
    if isinstance(args, Mapping) and isinstance(args.get("model"), str):
        return _parse_call(path, args["model"])
    return None


def _measured(tensors: Arrays) -> dict[str, Any]:
    """What shapes tell."""

    def depth(stack: str) -> int:
        return sum(bool(re.fullmatch(rf"{stack}_blocks\.\d+\.norm1\.weight", n)) for n in tensors)

    width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    found: dict[str, Any] = {
        "patch_size": patch_size,
        "enc_embed_dim": width,
        "enc_depth": depth("enc"),
    }
    if "decoder_embed.weight" in tensors:
        found |= {"dec_embed_dim": len(tensors["decoder_embed.weight"]), "dec_depth": depth("dec")}
    if "dec_blocks.0.cross_attn.projq.weight" in tensors:
        found["norm_im2_in_dec"] = "dec_blocks.0.norm_y.weight" in tensors
    if "enc_pos_embed" in tensors or "dec_pos_embed" in tensors:
        found["pos_embed"] = "cosine"
    return found


def _usual(tensors: Arrays, measured: dict[str, Any]) -> dict[str, Any]:
    """What is safe to assume of a file that states nothing."""
    hidden = len(tensors["enc_blocks.0.mlp.fc1.weight"])
    usual = {
        "mask_ratio": 0.9,
        "norm_im2_in_dec": True,
        "mlp_ratio": hidden / measured["enc_embed_dim"],
    }
    if "enc_pos_embed" not in tensors:
        usual["img_size"] = 14 * measured["patch_size"]
    elif (side := math.isqrt(len(tensors["enc_pos_embed"]))) ** 2 == len(tensors["enc_pos_embed"]):
        usual["img_size"] = side * measured["patch_size"]
    if "dec_depth" not in measured:  # An encoder alone.
        usual |= {key: value for key, value in DEFAULTS.items() if key.startswith("dec_")}
    for stack, released in _HEADS.items():
        size = measured.get(f"{stack}_embed_dim", 0), measured.get(f"{stack}_depth", 0)
        if size in released:
            usual[f"{stack}_num_heads"] = released[size]
    return usual


def resolve(
    path: Path,
    tensors: Arrays,
    extras: Mapping[str, Any],
    given: Mapping[str, Any],
    fallback: Mapping[str, Any],
) -> dict[str, Any]:
    """Every key of `DEFAULTS`.

    Args:
        path: For messages.
        tensors: The state dict.
        extras: What the file holds beside it.
        given: The user's settings, which must agree with what the file says.
        fallback: Used for what nothing else tells.
    """
    stated, measured = _stated(path, extras), _measured(tensors)
    for origin, values in (("the file's", stated or {}), ("the", given)):
        if unknown := values.keys() - DEFAULTS.keys():
            raise InputError(
                f"{path}: {origin} setting {min(map(str, unknown))} is not supported; "
                f"these are: {', '.join(DEFAULTS)}"
            )
    said = {} if stated is None else DEFAULTS | stated
    for key, value in measured.items():
        if said.get(key, value) != value:
            raise InputError(f"{path}: says {key}={said[key]!r}, but its tensors have {value!r}")
    known = said | measured
    for key, value in given.items():
        # These two change how the weights are used, not what they mean.
        if key not in ("mask_ratio", "img_size") and known.get(key, value) != value:
            raise InputError(f"{path}: has {key}={known[key]!r}, not {value!r}")
    kwargs = {**fallback, **_usual(tensors, measured), **known, **given}
    if missing := [key for key in DEFAULTS if key not in kwargs]:
        examples = [f"{key}={'RoPE100' if key == 'pos_embed' else 'N'}" for key in missing]
        raise InputError(
            f"{path}: does not say its {' or '.join(missing)}. Give --{' --'.join(examples)}, or "
            "the same as keywords of croco_jax.load"
        )
    return kwargs
