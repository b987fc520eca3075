"""Times tiled flow beside the official `tiled_pred`, in turns, on the same weights and pair.

python benchmarks/tiles.py OFFICIAL FIRST SECOND

The model is ViT-B with the small decoder and the full DPT head, on tiles of 224x224.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import torch

import croco_jax
from croco_jax import config, tasks
from croco_jax.formats import images
from croco_jax.models import patches
from croco_jax.weights import croco, tensor_files
from croco_jax.weights.checkpoints import SavedModel


def main():
    checkout, *paths = sys.argv[1:]
    sys.path.insert(0, checkout)
    from models.croco_downstream import CroCoDownstreamBinocular
    from models.head_downstream import PixelwiseTaskWithDPT
    from stereoflow.engine import tiled_pred

    values = config.resolve("flow/croco_flow", ["--config.task.image_size=(224,224)"])
    values["model"] |= config.resolve("pretrain/croco_v2_b16_small", [])["model"]
    variables = jax.jit(tasks.build(values, tasks.Compute()).init)(jax.random.key(0))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "flow.pth")
        tensor_files.write(file, croco.to_tensor_file(SavedModel(values, variables)))
        ours, stored = croco_jax.load(file), torch.load(file, weights_only=False)
    args = stored["args"]
    theirs = CroCoDownstreamBinocular(
        PixelwiseTaskWithDPT(num_channels=3), **args.croco_args
    ).eval()
    theirs.load_state_dict(stored["model"])
    views = [images.read_photo(Path(path)) for path in paths]
    tensors = [
        torch.tensor(np.array(patches.normalize(v))).permute(2, 0, 1)[None].contiguous()
        for v in views
    ]

    @torch.no_grad()
    def run_theirs():
        options = {"crop": args.crop, "conf_mode": args.tile_conf_mode, "with_conf": True}
        return (
            tiled_pred(theirs, None, *tensors, None, 0.7, **options)[0][0].permute(1, 2, 0).numpy()
        )

    runs = {"ours": lambda: ours.predict(*views)["flow"], "official": run_theirs}
    seconds, flows = {name: [] for name in runs}, {}
    for _ in range(4):  # The first compiles.
        for name, run in runs.items():
            start = time.perf_counter()
            flows[name] = run()
            seconds[name].append(round(time.perf_counter() - start, 1))
    difference = np.abs(flows["ours"] - flows["official"]).max() / np.abs(flows["official"]).max()
    print(json.dumps({"seconds": seconds, "relative_difference": float(difference)}))


if __name__ == "__main__":
    main()
