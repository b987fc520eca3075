"""Times the step of `depth_hints/r18` beside the official one, in turns, on resident random images.

python benchmarks/depth_hints_step.py OFFICIAL [BATCH]
"""

import json
import sys
import time

import numpy as np
import official_depth_hints
import torch

from croco_jax import config
from croco_jax.training.benchmark import Bench
from croco_jax.training.settings import TrainSettings

HEIGHT, WIDTH = 192, 640


def official_step(batch):
    """Builds the official trainer without its constructor, which needs the dataset."""
    import layers
    import networks
    import options
    import trainer

    flags = f"--batch_size {batch} --frame_ids 0 --use_stereo --use_depth_hints"
    flags += " --disparity_smoothness 0"
    made = trainer.Trainer.__new__(trainer.Trainer)
    made.opt = options.MonodepthOptions().parser.parse_args(flags.split())
    made.opt.frame_ids.append("s")
    encoder = networks.ResnetEncoder(18, False)
    made.models = {"encoder": encoder, "depth": networks.DepthDecoder(encoder.num_ch_enc)}
    made.device, made.use_pose_net, made.num_scales, made.ssim = "cpu", False, 4, layers.SSIM()
    made.backproject_depth = {0: layers.BackprojectDepth(batch, HEIGHT, WIDTH)}
    made.project_3d = {0: layers.Project3D(batch, HEIGHT, WIDTH)}
    adam = torch.optim.Adam([p for model in made.models.values() for p in model.parameters()], 1e-4)

    camera, motion = torch.eye(4).repeat(2, batch, 1, 1)
    camera[:, :2, :3] = torch.tensor([[0.58 * WIDTH, 0, WIDTH / 2], [0, 1.92 * HEIGHT, HEIGHT / 2]])
    motion[:, 0, 3], ones = 0.1, torch.ones(batch, 1, HEIGHT, WIDTH)
    inputs = {
        ("K", 0): camera,
        ("inv_K", 0): camera.inverse(),
        "stereo_T": motion,
        "depth_hint": ones,
        "depth_hint_mask": ones,
    }
    for key in [("color_aug", 0, 0), ("color", "s", 0), *(("color", 0, n) for n in range(4))]:
        inputs[key] = torch.rand(batch, 3, HEIGHT >> key[2], WIDTH >> key[2])

    def step():
        start = time.perf_counter()
        adam.zero_grad()
        made.process_batch(inputs)[1]["loss"].backward()
        adam.step()
        return time.perf_counter() - start

    return step


def main():
    checkout, batch = sys.argv[1], int((sys.argv[2:] or [4])[0])
    values = config.resolve("depth_hints/r18", [f"--config.data.batch_size={batch}"])
    ours = Bench(TrainSettings.of(values))
    official_depth_hints.adopt(checkout)
    steps = {"ours": lambda: ours.seconds(1)[0], "official": official_step(batch)}
    seconds = np.array([[step() for step in steps.values()] for _ in range(7)])[1:]
    low, median, high = np.percentile(batch / seconds, [10, 50, 90], axis=0).round(2).tolist()
    rates = {
        name: {"median": median[n], "p10": low[n], "p90": high[n]} for n, name in enumerate(steps)
    }
    print(json.dumps({"images_per_second": rates}))


if __name__ == "__main__":
    main()
