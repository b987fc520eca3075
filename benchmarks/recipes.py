"""Takes one step of each paper-size fine-tuning recipe, on real files and at a small batch.

python benchmarks/recipes.py DATA [RECIPE...]

DATA holds samples of the datasets, under the names in `RECIPES`. Weights start at random.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from tiny import croco_jax

RECIPES = {
    "flow/linear_b16": "MPI-Sintel",
    "flow/croco_flow": "FlyingChairs",
    "stereo/croco_stereo": "MiddEval3",
    "pose/seven_scenes_b16": "7scenes",
    "pointmap/dust3r_224": "7scenes",
    "pointmap/dust3r_512": "7scenes",
    "pointmap/mast3r": "7scenes",
    "depth/nyu_b16": "nyuv2",
    "segmentation/ade_b16": "ADEChallengeData2016@validation",
    "taskonomy/b16": "taskonomy",
    "probe/imagenet_b16": "MiddEval3/trainingQ",  # Any folders of images are classes.
}


def main():
    data, *chosen = sys.argv[1:]
    for name in chosen or RECIPES:
        settings = {"steps": 1, "data.batch_size": 2, "data.path": Path(data, RECIPES[name])}
        if name.startswith("probe"):  # A frozen encoder must come from somewhere.
            settings["init_from"] = "facebook/vit-mae-base"
        if "croco_" in name or name.startswith("pointmap"):  # ViT-L, in 20 GB.
            settings |= {"remat": True, "data.batch_size": 1}
        if name.startswith("pointmap"):  # One step has one shape, and each would be compiled.
            settings |= {"task.other_sizes": (), "data.validation_examples": 1}
        flags = (f"--config.{key}={value}" for key, value in settings.items())
        with tempfile.TemporaryDirectory() as run:
            start = time.perf_counter()
            result = croco_jax("train", f"--config={name}", f"--workdir={run}", *flags)
        shown = {key: result[key] for key in ("loss", "gradient_norm")}
        print(
            json.dumps({"recipe": name, **shown, "seconds": round(time.perf_counter() - start)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
