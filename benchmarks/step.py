"""The ViT-B training step beside the official code's, in turns, each in a process of its own.

python benchmarks/step.py OFFICIAL_CHECKOUT [--batch_size=8] [--contenders ours official ours-rope]
"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys

CONTENDERS = ("ours", "ours-rope", "official", "official-rope", "official-compiled")
_contender = None


def _build(name, checkout, batch_size, need_gpu):
    global _contender
    sys.stdout = sys.stderr  # The official code prints its parameter groups.
    positions = "rope" if name.endswith("rope") else "cosine"
    if name.startswith("official"):
        from official_step import OfficialStep

        _contender = OfficialStep(checkout, batch_size, positions, name.endswith("compiled"))
        if need_gpu and not _contender.gpu:
            raise RuntimeError("PyTorch finds no GPU")
    else:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The others need the card too.
        from croco_jax import config
        from croco_jax.training import benchmark, devices
        from croco_jax.training.settings import TrainSettings

        overrides = [f"data.batch_size={batch_size}", f"model.positions={positions}"]
        settings = TrainSettings.of(config.resolve("pretrain/croco_b16", overrides))
        _contender = benchmark.Bench(settings)
        _contender.peak_memory = devices.peak_memory
        _contender.product_flops_per_second = functools.partial(
            benchmark.product_flops_per_second, _contender.compute.dtype
        )
    _contender.seconds(2)


def _measure(steps):
    return _contender.seconds(steps), _contender.peak_memory()


def _ceiling():
    return _contender.product_flops_per_second()


def compare(checkout, batch_sizes, rounds, steps, need_gpu=False):
    """Times each contender at its batch size, prints a table, and returns the pairs a second."""
    context, seconds, memory = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context))
            for name in batch_sizes
        }
        for name, process in processes.items():  # One by one: compilers tune by timing.
            process.submit(_build, name, checkout, batch_sizes[name], need_gpu).result()
        for _ in range(rounds):
            for name, process in processes.items():
                times, memory[name] = process.submit(_measure, steps).result()
                seconds.setdefault(name, []).extend(times)
        ceilings = {name: process.submit(_ceiling).result() for name, process in processes.items()}

    rates = {name: batch_sizes[name] / statistics.median(seconds[name]) for name in seconds}
    first = next(iter(rates))
    print(
        f"| Step | Batch | Pairs/s, median | 10% to 90% | Peak memory | Ceiling | {first} / this |"
    )
    print("|---" * 7 + "|")
    for name, times in seconds.items():
        fast, *_, slow = (batch_sizes[name] / t for t in statistics.quantiles(times, n=10))
        print(
            f"| {name} | {batch_sizes[name]} | {rates[name]:,.2f} | {slow:,.2f} to {fast:,.2f} | "
            f"{memory[name] / 1e9:.2f} GB | {ceilings[name] / 1e12:.3g} TFLOP/s | "
            f"{rates[first] / rates[name]:.2f} |",
            flush=True,
        )
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:3])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=2, help="in each turn")
    flags = parser.parse_args()
    sizes = dict.fromkeys(flags.contenders, flags.batch_size)
    compare(flags.checkout, sizes, flags.rounds, flags.steps)
