"""Reading the text of a program that XLA has compiled."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
ENTRY = "ENTRY"

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*)?$")
_OPERAND = re.compile(r"%([\w.\-]+)(?:#(\d+))?")  # A dump writes a tuple's element as %tuple#1.
_SHAPE = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")


class Shape(NamedTuple):
    dtype: str  # Such as "bf16".
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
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
        """The computation that this fusion, loop or call runs."""
        keys = "to_apply" if self.opcode == "call" else "calls|body"
        return self.find(rf"\b(?:{keys})=%([\w.\-]+)")

    @property
    def repeats(self) -> int:
        """How often it runs its callee."""
        return int(self.find(r'"known_trip_count":\{"n":"(\d+)"') or 1)


Program = dict[str, list[Instruction]]  # Each computation by its name, and the main one as ENTRY.


def parse(text: str) -> Program:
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


def executed(
    program: Program, computation: str = ENTRY, times: int = 1
) -> Iterator[tuple[Instruction, int]]:
    """Yields each instruction, and how often one run of the program executes it."""
    for instruction in program[computation]:
        yield instruction, times
        if instruction.callee:
            yield from executed(program, instruction.callee, times * instruction.repeats)


def collectives(program: Program) -> Iterator[tuple[str, list[Shape], int]]:
    """Yields each collective's kind, the arrays it leaves on a device, and how often it runs."""
    for instruction, times in executed(program):
        if (kind := instruction.opcode.removesuffix("-done")) in COLLECTIVES:
            yield kind, instruction.outputs, times
