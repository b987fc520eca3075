"""The cost of a training step in arithmetic, memory and communication between devices.

FLOPs are counted in the traced program. Collectives are read from the text of the compiled HLO.
"""

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from croco_jax import tasks
from croco_jax.training import step
from croco_jax.training.settings import TrainSettings

Program = dict[str, list["Instruction"]]  # Computations by their names; the main one is `ENTRY`.

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
ENTRY = "ENTRY"

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*)?$")
_OPERAND = re.compile(r"%([\w.\-]+)(?:#(\d+))?")  # A dump writes a tuple's element as %tuple#1.
_SHAPE = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")


def flops_per_example(settings: TrainSettings, remat: bool = False) -> int:
    """Counts the FLOPs of the forward and backward pass for one training example.

    If batches have several shapes, it is the mean over them.

    Args:
        settings: The run's config. Frozen parts have no backward pass.
        remat: Whether to include what rematerialisation computes again.
    """
    task = tasks.build(settings.model_dump(), tasks.Compute(remat=remat))
    key = jax.random.key(0)
    variables = jax.eval_shape(task.init, key)
    gradients = functools.partial(step.gradients, task, frozen=settings.frozen)
    batches = [
        {name: array[None] for name, array in maker.blank_example().items()}
        for maker in task.example_makers()
    ]
    traces = (jax.make_jaxpr(gradients)(variables, batch, key) for batch in batches)
    return sum(product_flops(trace.jaxpr) for trace in traces) // len(batches)


def product_flops(jaxpr: Any) -> int:
    """Counts the FLOPs of the matrix products and convolutions in `jaxpr`, two per multiply-add."""
    total = 0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        # A product with a vector is the sum that gives a bias its gradient.
        if name == "dot_general" and min(each.aval.ndim for each in equation.invars) > 1:
            summed = np.take(equation.invars[0].aval.shape, options["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed.tolist())
        elif name == "conv_general_dilated":
            kernel, outputs = equation.invars[1].aval, options["dimension_numbers"].rhs_spec[0]
            # The gradient of a strided convolution reads an input that is mostly zeros.
            positions = equation.outvars[0].aval.size // math.prod(options["lhs_dilation"])
            total += 2 * positions * kernel.size // kernel.shape[outputs]
        for inner in jax.extend.core.jaxprs_in_params(options):
            total += options.get("length", 1) * product_flops(inner)
    return total


def memory(compiled: Any) -> Mapping[str, int]:
    """Returns the bytes that a `compiled` step needs on one device, as "inputs" and "working".

    The new state takes the place of the old, so it is not counted again.
    """
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"inputs": sizes.argument_size_in_bytes, "working": sizes.temp_size_in_bytes + outputs}


def collectives(compiled: Any) -> dict[str, dict[str, int]]:
    """Returns the "count" and the "bytes" of each kind of collective in a `compiled` step.

    The bytes are those that the collectives leave on one device.
    """
    totals: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for kind, arrays, times in find_collectives(parse_hlo(compiled.as_text())):
        totals[kind].update(count=times, bytes=times * sum(array.bytes for array in arrays))
    return {kind: dict(totals[kind]) for kind in sorted(totals)}


class Shape(NamedTuple):
    """The element type and the dimensions of an array in HLO."""

    dtype: str  # Such as "bf16".
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        """The size in bytes."""
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    """One HLO instruction, with the text that follows its operands as `attributes`."""

    name: str
    opcode: str
    outputs: list[Shape]
    inputs: list[Shape]
    attributes: str

    def find(self, pattern: str) -> str:
        """Returns the group of `pattern` where it first matches the attributes, or no text."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def callee(self) -> str:
        """The name of the computation that this fusion, loop or call runs, or no text."""
        keys = "to_apply" if self.opcode == "call" else "calls|body"
        return self.find(rf"\b(?:{keys})=%([\w.\-]+)")

    @property
    def repeats(self) -> int:
        """The number of times that the instruction runs its callee."""
        return int(self.find(r'"known_trip_count":\{"n":"(\d+)"') or 1)


def parse_hlo(text: str) -> Program:
    """Parses the `text` of a compiled HLO module into the instructions of each computation."""
    program: Program = {}
    shapes: dict[str, list[Shape]] = {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            instructions = program[ENTRY if header[1] else header[2]] = []
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups("")
            shapes[name] = [
                Shape(dtype, tuple(int(n) for n in dims.split(",") if n))
                for dtype, dims in _SHAPE.findall(result)
            ]
            inputs = [
                shape
                for operand, element in _OPERAND.findall(operands)
                for shape in ([shapes[operand][int(element)]] if element else shapes[operand])
            ]
            instructions.append(Instruction(name, opcode, shapes[name], inputs, attributes))
    return program


def executed_instructions(
    program: Program, computation: str = ENTRY, times: int = 1
) -> Iterator[tuple[Instruction, int]]:
    """Yields each instruction, and how often one run of the program executes it.

    Args:
        program: The result of `parse_hlo`.
        computation: The computation at which to start.
        times: How often that computation itself runs.
    """
    for instruction in program[computation]:
        yield instruction, times
        if instruction.callee:
            yield from executed_instructions(
                program, instruction.callee, times * instruction.repeats
            )


def find_collectives(program: Program) -> Iterator[tuple[str, list[Shape], int]]:
    """Yields each collective's kind, the arrays it leaves on a device, and how often it runs."""
    for instruction, times in executed_instructions(program):
        if (kind := instruction.opcode.removesuffix("-done")) in COLLECTIVES:
            yield kind, instruction.outputs, times
