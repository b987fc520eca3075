"""What a name such as `v5litepod-256` stands for. Figures are the makers' own."""

import math
import re
from typing import NamedTuple, Self

from croco_jax.errors import InputError

_GIB = 2**30


class Chip(NamedTuple):
    memory: int
    flops: float  # A second, for dense bfloat16 products.
    per_host: int
    most: int  # In one slice.
    cores: int = 1  # The names of v4 and v5p slices count cores, of which a chip has two.
    runtime: str | None = None  # Of the Cloud TPU API; None for a GPU.


CHIPS = {
    "v4": Chip(32 * _GIB, 275e12, 4, 4096, 2, "tpu-ubuntu2204-base"),
    "v5litepod": Chip(16 * _GIB, 197e12, 4, 256, 1, "v2-alpha-tpuv5-lite"),
    "v5p": Chip(95 * _GIB, 459e12, 4, 6144, 2, "v2-alpha-tpuv5"),
    "v6e": Chip(32 * _GIB, 918e12, 4, 256, 1, "v2-alpha-tpuv6e"),
    "a100": Chip(80 * 10**9, 312e12, 8, 4096),
    "h100": Chip(80 * 10**9, 989e12, 8, 4096),
}
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)  # v5e and v6e have no other sizes.


class Accelerator(NamedTuple):
    kind: str
    chips: int

    @classmethod
    def named(cls, name: str) -> Self:
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower().replace("v5e-", "v5litepod-"))
        if not match or match[1] not in CHIPS:
            kinds = ", ".join(f"{kind}-N" for kind in CHIPS)
            raise InputError(f"--accelerator={name}: must be one of {kinds}")
        chip, size = CHIPS[match[1]], int(match[2])
        if chip.runtime and chip.cores == 1 and size not in _FLAT_SLICES:
            raise InputError(f"--accelerator={name}: its sizes are {_FLAT_SLICES}")
        if chip.cores == 2 and size % 8:
            raise InputError(f"--accelerator={name}: its size must be a multiple of 8")
        if size > chip.most * chip.cores:
            raise InputError(f"--accelerator={name}: its size is at most {chip.most * chip.cores}")
        return cls(match[1], size // chip.cores)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.kind]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.chips * self.chip.cores}"

    @property
    def hosts(self) -> int:
        whole_machine = self.chips == 8 and self.chip.cores == 1
        return 1 if whole_machine else math.ceil(self.chips / self.chip.per_host)
