"""Models the training step's time on an H100, from the program that XLA compiles for one.

python benchmarks/roofline.py pretrain/croco_b16 [--cards=8] [--hlo=FILE] [KEY=VALUE ...]

It needs the `cuda` extra, and no card. A kernel takes the longer of its arithmetic and its memory
traffic, and kernels run one after another. Collectives are counted in bytes and not timed. The
rates are assumptions: about 60% of the card's peaks and 85% of its bandwidth. The model ranks
versions of one program; it is not a measurement.
"""

import argparse
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from croco_jax import config
from croco_jax.training import costs
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.plan import Simulator
from croco_jax.training.settings import TrainSettings

RATES = {"bf16": 600e12, "tf32": 300e12, "f32": 50e12, "attention": 250e12}
BANDWIDTH, LAUNCH = 2.8e12, 2e-6
FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple", "opt-barrier"}


class Kernel(NamedTuple):
    kind: str
    source: str
    flops: float
    bytes: float
    seconds: float


class Product(NamedTuple):
    flops: float
    unit: str  # A key of RATES.


def product(op):
    """Returns the arithmetic of a matrix product, a convolution or an attention; else None."""
    target = op.find(r'custom_call_target="(.*?)"')
    if target.startswith("__cudnn$fmha"):
        passes = 2.5 if "Backward" in target else 1
        return Product(4 * op.inputs[0].size * op.inputs[1].dims[1] * passes, "attention")
    if target.startswith("__cudnn$conv"):
        kernel, output = op.inputs[1], op.outputs[0]  # As the forward pass has them.
        if target.endswith("BackwardInput"):
            output = op.inputs[0]
        if target.endswith("BackwardFilter"):
            kernel, output = output, kernel
        channels = kernel.dims[op.find(r"dim_labels=\w+?_(\w+)").index("o")]
        flops = 2 * output.size * kernel.size // channels
    elif target.startswith("__cublas") or op.opcode == "dot":
        axes = re.findall(r"\d+", op.find(r'lhs_contracting_dim\w+"?[:=][\[{](.*?)[\]}]'))
        flops = 2 * op.outputs[0].size * math.prod(op.inputs[0].dims[int(axis)] for axis in axes)
    else:
        return None
    unit = op.inputs[0].dtype
    exact = re.search("highest|dot_f32_f32_f32", op.attributes, re.IGNORECASE)
    return Product(flops, "tf32" if unit == "f32" and not exact else unit)


def kernels(program, computation=costs.ENTRY):
    for op in program[computation]:
        if op.opcode in FREE or op.opcode.endswith("-done"):
            continue
        if op.opcode.startswith(costs.COLLECTIVES):
            continue
        if op.opcode in ("while", "call", "async-start"):
            yield from list(kernels(program, op.callee)) * op.repeats
            continue
        products = list(filter(None, map(product, program[op.callee] if op.callee else [op])))
        outputs = op.outputs
        if op.opcode == "custom-call":  # Bytes among its outputs are a workspace.
            outputs = [shape for shape in outputs if shape.dtype not in ("s8", "u8")]
        moved = sum(shape.bytes for shape in [*op.inputs, *outputs])
        arithmetic = sum(flops / RATES[unit] for flops, unit in products)
        yield Kernel(
            products[0].unit if products else re.sub(r"[._]\d+", "", op.name),
            re.sub(r"_?\d+", "", op.find(r'op_name="([^"]*)"')),
            sum(flops for flops, _ in products),
            moved,
            max(arithmetic, moved / BANDWIDTH, LAUNCH),
        )


def report(text, examples, rows=12):
    """Prints where the time goes, by kind of kernel and by source, and returns the totals."""
    found = list(kernels(costs.parse_hlo(text)))
    total = math.fsum(kernel.seconds for kernel in found)
    by_kind, by_source = Counter(), Counter()
    for kernel in found:
        by_kind[kernel.kind] += kernel.seconds
        # A product that waits for memory is as much a cost to remove as a copy is.
        if not kernel.flops or kernel.seconds > 2 * kernel.flops / RATES[kernel.kind]:
            by_source[f"{kernel.kind} {kernel.source[-80:]}"] += kernel.seconds
    for times in (by_kind, by_source):
        for name, seconds in times.most_common(rows):
            print(f"{seconds * 1e3:8.2f} ms {seconds / total:4.0%}  {name}")
        print()
    return {
        "modelled_examples_per_second_per_card": round(examples / total, 1),
        "modelled_milliseconds": round(total * 1e3, 1),
        "tflop": round(sum(kernel.flops for kernel in found) / 1e12, 2),
        "gigabytes_moved": round(sum(kernel.bytes for kernel in found) / 1e9, 1),
        "kernels": len(found),
    }


def main(name, overrides, cards, hlo_file, rows):
    simulator = Simulator(Accelerator.named(f"h100-{cards}"))
    if not simulator.native:
        raise SystemExit('This needs XLA\'s GPU compiler: pip install ".[cuda]"')
    settings = TrainSettings.of(config.resolve(name, overrides))
    program = simulator.compile(settings, total_steps=100_000).program
    if hlo_file:
        hlo_file.write_text(program.as_text())
    result = report(program.as_text(), settings.data.batch_size // cards, rows)
    result["gigabytes_held"] = round(sum(costs.memory(program).values()) / 1e9, 1)
    print(json.dumps(result | {"collectives": costs.collectives(program)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of a config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--hlo", dest="hlo_file", type=Path, help="also save the optimised HLO")
    parser.add_argument("--rows", type=int, default=12, help="of each table")
    main(**vars(parser.parse_intermixed_args()))
