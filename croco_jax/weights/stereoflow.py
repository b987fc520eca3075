"""What the official stereo and flow files have beside a CroCo model: `args`, and a DPT head."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError
from croco_jax.models import dpt
from croco_jax.weights.names import Arrays

_DPT = "head.dpt."
_SCALES = {
    "LaplacianLoss": "unbounded",
    "LaplacianLossBounded": "bounded",
    "LaplacianLossBounded2": "log_bounded",
}
_WEIGHTING = re.compile(r"conf_exp(?:beta([\d.]+)|sigmoid_([\d.]+)_([\d.]+))")


def describes(args: Any) -> bool:
    return isinstance(args, Mapping) and args.get("task") in ("stereo", "flow")


def task_of(path: Path, args: Mapping[str, Any]) -> dict[str, Any]:
    criterion = str(args["criterion"]).partition("(")[0].strip()
    weighting = _WEIGHTING.fullmatch(str(args["tile_conf_mode"]))
    if criterion not in (*_SCALES, "L1Loss") or not weighting:
        raise InputError(
            f"{path}: its criterion {criterion!r} or its tile_conf_mode "
            f"{args['tile_conf_mode']!r} is none of the official ones"
        )
    return {
        "name": args["task"],
        "loss": "laplacian" if criterion in _SCALES else "l1",
        "scale": _SCALES.get(criterion, "unbounded"),
        "sharpness": float(weighting[1] or weighting[2]),
        "saturation": weighting[3] and float(weighting[3]),
    }


def args_of(task: Mapping[str, Any], croco_args: dict[str, Any]) -> dict[str, Any] | None:
    """None for a task that the official test script would run wrongly."""
    if (
        task["name"] not in ("stereo", "flow")
        or task["loss"] != "laplacian"
        or task.get("unit", 1) != 1
    ):
        return None
    criterion = next(name for name, scale in _SCALES.items() if scale == task["scale"])
    sharpness, saturation = task["sharpness"], task["saturation"]
    weighting = f"sigmoid_{sharpness:g}_{saturation:g}" if saturation else f"beta{sharpness:g}"
    return {
        "task": task["name"],
        "crop": list(task["image_size"]),
        "criterion": f"{criterion}()",
        "tile_conf_mode": f"conf_exp{weighting}",
        "croco_args": croco_args,
    }


def head_of(tensors: Arrays) -> dict[str, Any]:
    widths = [len(tensors[f"{_DPT}act_{n}_postprocess.0.weight"]) for n in (1, 2, 3, 4)]
    features, last = (
        len(tensors[f"{_DPT}{name}.weight"]) for name in ("scratch.layer1_rn", "head.2")
    )
    return {"kind": "dpt", "widths": widths, "features": features, "last": last}


def is_official(model: Mapping[str, Any]) -> bool:
    """Whether the official head can be this model's, given the channels that its tensors have."""
    head, decoder = model["head"], model["decoder"]
    depths = model["encoder"]["depth"], decoder["depth"] if decoder else 0
    usual = dpt.default_taps(*depths)
    return (
        (head["kind"], model["patch_size"]) == ("dpt", 16)
        and tuple(head.get("taps") or usual) == usual
        and (depths[1] in (8, 12, 24) if decoder else depths[0] >= 4)
    )


def aliases(tensors: Arrays) -> Arrays:
    """The second names under which the official head registers some of its layers."""
    forms = {
        r"act_(\d)_postprocess": "act_postprocess.{}",
        r"scratch\.layer(\d)_rn": "scratch.layer_rn.{}",
    }
    return {
        _DPT + form.format(int(match[1]) - 1) + match[2]: tensor
        for name, tensor in tensors.items()
        for pattern, form in forms.items()
        if (match := re.fullmatch(rf"{re.escape(_DPT)}{pattern}(\..+)", name))
    }
