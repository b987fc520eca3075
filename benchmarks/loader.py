"""Pairs a second that one core prepares for the step: ours, from a bucket, and the official.

python benchmarks/loader.py FRAMES OFFICIAL_CHECKOUT [--quality=75]

FRAMES is a folder of photos, such as a 7-Scenes sequence. They become 256-pixel pairs in the
official layout, whose JPEG files `pairs` stores unchanged. The official data has quality 75, and
mined pairs 95. The bucket is the tests' stand-in, on another core, and answers after 50 ms.

Ours draws the colour jitter and leaves applying it and normalising to the device. The official
loader does both; it is also timed without the jitter.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from croco_jax import config, tasks
from croco_jax.cli.main import main
from croco_jax.data import pipeline, spatial
from croco_jax.formats import images
from croco_jax.utils import files

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import bucket
from tests.helpers import copy_folder

PAIRS, BATCH, BATCHES, ROUNDS = 2000, 32, 64, 5


def write_official_layout(frames, folder, quality):
    paths = [
        p
        for p in files.list_folder(frames)
        if p.suffix in images.SUFFIXES and "depth" not in p.name
    ]
    photos, rng = [images.read_image(path) for path in paths[:200]], np.random.default_rng(0)
    names = [[f"scene_{n // 100}/{n:08d}_{view}.jpeg" for view in (1, 2)] for n in range(PAIRS)]
    for name, photo in zip(itertools.chain(*names), itertools.cycle(photos)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        view = spatial.largest_window(photo, (256, 256), rng.random())
        PIL.Image.fromarray(view).save(folder / name, quality=quality)
    (folder / "pairs.txt").write_text("".join(" ".join(pair) + "\n" for pair in names))


def ours(path, block_size=1):
    task = tasks.build(config.resolve("pretrain/croco_b16", []), tasks.Compute())
    data = pipeline.Mixture.open(str(path), task.open, "data.path")
    stream = pipeline.Stream(data, [task.training_example], BATCH, 0, range(10**6), block_size)
    return stream.batches([task.blank_example()], np.arange(BATCH))


def official(checkout, folder, transforms):
    import torch

    torch.set_num_threads(1)
    # By its path, because Hugging Face's package of that name would hide it.
    spec = importlib.machinery.ModuleSpec("datasets", None, is_package=True)
    spec.submodule_search_locations = [str(checkout / "datasets")]
    sys.modules["datasets"] = importlib.util.module_from_spec(spec)
    from datasets.pairs_dataset import PairsDataset

    with contextlib.redirect_stdout(sys.stderr):
        dataset = PairsDataset("habitat_release", transforms, data_dir=str(folder))
    while True:
        yield from torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, drop_last=True)


def rate(batches, count):
    """Returns the pairs a second, after using up the batches that were prefetched."""
    for _ in itertools.islice(batches, count):
        pass
    start = time.perf_counter()
    for _ in itertools.islice(batches, count):
        pass
    return count * BATCH / (time.perf_counter() - start)


def compare(frames, checkout, quality):
    with tempfile.TemporaryDirectory() as name, bucket.serving(latency=0.05) as address:
        os.environ.update(bucket.environment(address))
        folder, local = Path(name), Path(name, "pairs")
        write_official_layout(frames, folder / "habitat_release", quality)
        with contextlib.redirect_stdout(sys.stderr):
            main(["pairs", str(folder / "habitat_release"), f"--out={local}"])
        remote = copy_folder(local, f"gs://{bucket.NAME}/pairs")
        cv2.setNumThreads(0)
        core = min(os.sched_getaffinity(0))
        for thread in Path("/proc/self/task").iterdir():  # Later threads inherit it.
            os.sched_setaffinity(int(thread.name), [core])
        loaders = {
            "ours": (ours(local), BATCHES),
            "official": (official(checkout, folder, "crop224+acolor"), BATCHES // 8),
            "official, no jitter": (official(checkout, folder, "crop224"), BATCHES // 8),
            "ours, bucket": (ours(remote), BATCHES),
            "ours, bucket, data.block_size=32": (ours(remote, 32), BATCHES),
        }
        rounds = [[rate(*loader) for loader in loaders.values()] for _ in range(ROUNDS)]
        for loader, _ in loaders.values():
            loader.close()
    print("| Loader | Pairs/s, median | Least to most | This / ours |\n" + "|---" * 4 + "|")
    for label, rates in zip(loaders, zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(rate / row[0] for rate, row in zip(rates, rounds, strict=True))
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"| {label} | {statistics.median(rates):,.0f} | {spread} | {ratio:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--quality", type=int, default=75)
    compare(**vars(parser.parse_args()))
