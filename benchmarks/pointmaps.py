"""Times DUSt3R and MASt3R on one 512x384 pair beside the official code, in turns, on the CPU.

python benchmarks/pointmaps.py OFFICIAL [ROUNDS [MODEL ...]]

OFFICIAL is a checkout of naver/mast3r with its submodules, which needs einops. A MODEL is dust3r
or mast3r; by default both are timed. Both versions read the same file of the tests' stand-in
weights, since time does not depend on them. It needs about 12 GB of memory.

"one_order" is the official model's forward pass. "both_orders" is the official `inference` of a
symmetrised pair as one batch, in which it encodes each image once, as we do. Each time is from
normalised images to the network's outputs in NumPy, after one call that is not counted.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import torch

import croco_jax
from croco_jax.models import pointmap
from croco_jax.models.compute import safe_compiler_options

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import oracles

MANIFESTS = {"dust3r": "dust3r_vitl_512_dpt", "mast3r": "mast3r_vitl_512"}
OUR_NAMES = {
    "pts3d": "points",
    "pts3d_in_other_view": "points",
    "conf": "confidence",
    "desc": "descriptors",
    "desc_conf": "descriptor_confidence",
}


def load_both(manifest):
    from mast3r.model import load_model

    state = {k: torch.from_numpy(v) for k, v in oracles.state_dict(manifest).items()}
    constructor = json.loads((oracles.FOLDER / f"{manifest}.json").read_text())["model"]
    with tempfile.NamedTemporaryFile(suffix=".pth") as file:
        torch.save({"args": argparse.Namespace(model=constructor), "model": state}, file.name)
        del state
        return croco_jax.load(file.name), load_model(file.name, "cpu", verbose=False).eval()


def our_calls(model, images):
    apply = jax.jit(
        model.module.apply, static_argnames="method", compiler_options=safe_compiler_options()
    )

    def run(method):
        return jax.device_get(apply(model.variables, *images, method=method))

    return {"one_order": lambda: run(None), "both_orders": lambda: run("both_orders")}


def official_calls(model, images):
    from dust3r.inference import inference

    first, second = (
        {"img": torch.tensor(image).permute(0, 3, 1, 2).contiguous(), "idx": n, "instance": str(n)}
        for n, image in enumerate(images)
    )

    def renamed(*views):
        return {
            prefix + OUR_NAMES[name]: value.numpy()
            for prefix, view in zip(("", "second_"), views, strict=True)
            for name, value in view.items()
        }

    @torch.no_grad()
    def one_order():
        return renamed(*model(first, second))

    def both_orders():
        result = inference([(first, second), (second, first)], model, "cpu", 2, verbose=False)
        return renamed(result["pred1"], result["pred2"])

    return {"one_order": one_order, "both_orders": both_orders}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(ours, official, rounds):
    mine, theirs = ours(), official()
    assert mine.keys() == theirs.keys()
    differences = [np.abs(mine[k] - theirs[k]).max() / np.abs(theirs[k]).max() for k in theirs]
    times = np.array([[seconds(ours), seconds(official)] for _ in range(rounds)])
    medians = np.median(times, axis=0)
    return {
        "ours_seconds": times[:, 0].round(2).tolist(),
        "official_seconds": times[:, 1].round(2).tolist(),
        "ratio_of_medians": round(medians[1] / medians[0], 2),
        "largest_relative_difference": float(np.max(differences)),
    }


def measure(name, rounds):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 1, 384, 512, 3), np.uint8)
    our_model, official_model = load_both(MANIFESTS[name])
    images = np.asarray(pointmap.normalize(pixels))
    ours, official = our_calls(our_model, images), official_calls(official_model, images)
    for call in ours:
        result = compare(ours[call], official[call], rounds)
        print(json.dumps({"model": name, "call": call} | result), flush=True)


def main():
    checkout, *rest = sys.argv[1:]
    sys.path.insert(0, checkout)
    jax.config.update("jax_platforms", "cpu")
    for name in rest[1:] or MANIFESTS:
        measure(name, int(rest[0]) if rest else 3)


if __name__ == "__main__":
    main()
