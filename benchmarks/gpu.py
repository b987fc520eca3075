"""Everything that needs a GPU, for one card of 80 GB. `--small` goes through it on a CPU.

python benchmarks/gpu.py OFFICIAL_CHECKOUT [--pairs=DIR] [--small]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import start
import step


def croco_jax(*words):
    command = [sys.executable, "-m", "croco_jax", *words]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def pointmaps(small):
    """Times the largest shape of DUSt3R and MASt3R, at the batch that each of eight cards has."""
    changes = {"task.other_sizes": (), "data.batch_size": 8}
    if small:
        changes |= {"task.image_size": (48, 64), "data.batch_size": 1}
        changes |= {"model.encoder.depth": 1, "model.decoder.depth": 1}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    for name in ("pointmap/dust3r_512", "pointmap/mast3r"):
        result = croco_jax("benchmark", f"--config={name}", *flags, f"--steps={2 if small else 10}")
        rate, gigabytes = result["examples_per_second"], result["peak_memory_bytes"] / 1e9
        print(f"{name}: {rate:,.2f} pairs/s, each in both orders, in {gigabytes:.1f} GB")


def main(checkout, pairs, small):
    began = time.perf_counter()
    # Three contenders share the card at the first batch size; the others are tried alone.
    shared, *larger = (1, 2) if small else (128, 256, 512)
    timed, trained, log_every = (2, 4, 1) if small else (20, 300, 20)

    def recipe(batch_size):
        return ["--config=pretrain/croco_b16", f"--config.data.batch_size={batch_size}"]

    def resident(batch_size, *more):
        result = croco_jax("benchmark", *recipe(batch_size), f"--steps={timed}", *more)
        return result["examples_per_second"]

    check = [sys.executable, Path(__file__).with_name("attention.py")]
    subprocess.run(check if small else [*check, "--need_cudnn"], check=True)
    compare = functools.partial(step.compare, checkout, steps=timed, need_gpu=not small)
    rates = compare(
        dict.fromkeys(("ours", "official", "official-compiled"), shared), 1 if small else 4
    )
    ours = {shared: rates["ours"]}
    for size in larger:
        try:
            ours[size] = resident(size)
            print(f"Ours at batch {size}: {ours[size]:,.2f} pairs/s")
        except subprocess.CalledProcessError:
            print(f"Ours at batch {size}: failed, as shown above")
    best, official = max(ours, key=ours.get), rates["official"]
    try:
        official = max(official, compare({"official": larger[0]}, 1)["official"])
    except RuntimeError as error:
        print(f"The official code at batch {larger[0]}: {error}")
    print(f"Each at its best batch, ours is {ours[best] / official:.2f}x the official code")
    rope = resident(best, "--config.model.positions=rope")
    print(f"RoPE: {rope:,.2f} pairs/s, {rope / ours[best]:.0%} of sine-cosine")

    with tempfile.TemporaryDirectory() as folder:
        if not pairs:
            pairs, count = f"{folder}/pairs", 1 if small else 16
            croco_jax("pairs", f"rooms:{count}", f"--max_pairs={4 * count}", f"--out={pairs}")
        flags = [*recipe(best), f"--config.data.path={pairs}", f"--config.steps={trained}"]
        croco_jax("train", *flags, f"--config.log_every={log_every}", f"--workdir={folder}/run")
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
        metrics = [json.loads(line) for line in lines]
        start.report(flags, warm=True)

    real = statistics.median(line["examples_per_second"] for line in metrics[1:])
    print(f"Training with real input: {real:,.2f} pairs/s, {real / ours[best]:.0%} of resident")
    print(f"Its loss went from {metrics[0]['loss']:.3f} to {metrics[-1]['loss']:.3f}")
    pointmaps(small)
    print(f"All this took {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--pairs", help="a pair dataset (default: it renders rooms)")
    parser.add_argument("--small", action="store_true")
    main(**vars(parser.parse_args()))
