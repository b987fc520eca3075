"""The specifications of TPUs and GPUs, and the meaning of a name such as `v5litepod-256`.

Peak FLOP/s are the makers' own. The other figures of a GPU are those of its SXM version in XLA's
list of targets (openxla/xla, `xla/backends/gpu/target_config/specs`).
"""

import math
import re
from typing import NamedTuple, Self

from croco_jax.errors import InputError

_GIB = 2**30


class Gpu(NamedTuple):
    """What XLA's compiler must know of an NVIDIA card, as the CUDA driver reports it."""

    capability: int  # The major compute capability.
    multiprocessors: int
    cuda_cores: int  # Per multiprocessor.
    shared_memory: int  # Bytes per multiprocessor.
    l2_cache: int  # Bytes.
    bandwidth: int  # Bytes per second.
    gigahertz: float


class Chip(NamedTuple):
    """The specification of one kind of TPU chip or GPU."""

    device_kind: str  # A pattern for JAX's name of it.
    memory: int  # Bytes.
    flops: float  # Per second, for dense bfloat16 products.
    per_host: int  # Chips in one host.
    max_chips: int  # In one slice.
    cores: int = 1  # The names of v4 and v5p slices count cores, of which a chip has two.
    runtime: str | None = None  # The Cloud TPU API's runtime version; None for a GPU.
    gpu: Gpu | None = None

    def peak_flops(self, dtype: str, precision: str | None) -> float:
        """Returns the peak FLOP/s for products of `dtype` under JAX's matmul `precision`."""
        if dtype == "bfloat16":
            return self.flops
        full = precision in ("highest", "float32")
        if self.gpu is None:  # A TPU makes a float32 product of three or six bfloat16 ones.
            return self.flops / (6 if full else 3)
        cuda_cores = self.gpu.multiprocessors * self.gpu.cuda_cores
        return 2e9 * cuda_cores * self.gpu.gigahertz if full else self.flops / 2


_A100 = Gpu(8, 108, 64, 164 * 1024, 40 * 2**20, 2039 * 10**9, 1.41)
_H100 = Gpu(9, 132, 128, 228 * 1024, 50 * 2**20, 3352 * 10**9, 1.98)
_H200 = _H100._replace(bandwidth=4800 * 10**9)
_B200 = Gpu(10, 148, 128, 228 * 1024, 132_644_864, 7672 * 10**9, 1.965)

CHIPS = {
    "v4": Chip("TPU v4", 32 * _GIB, 275e12, 4, 4096, 2, "tpu-ubuntu2204-base"),
    "v5litepod": Chip("TPU v5( lite|e)", 16 * _GIB, 197e12, 4, 256, 1, "v2-alpha-tpuv5-lite"),
    "v5p": Chip("TPU v5p?", 95 * _GIB, 459e12, 4, 6144, 2, "v2-alpha-tpuv5"),
    "v6e": Chip("TPU v6( lite|e)", 32 * _GIB, 918e12, 4, 256, 1, "v2-alpha-tpuv6e"),
    # The PCIe and NVL versions of the H100 and H200 have lower peaks, so they do not match.
    "a100": Chip("NVIDIA A100[- ](?!.*MIG).*", 85_100_068_864, 312e12, 8, 4096, gpu=_A100),
    "h100": Chip("NVIDIA H100( 80GB HBM3)?", 84_942_979_072, 989e12, 8, 4096, gpu=_H100),
    "h200": Chip("NVIDIA H200( 141GB HBM3e)?", 151_397_597_184, 989e12, 8, 4096, gpu=_H200),
    "b200": Chip("NVIDIA B200", 191_502_876_672, 2250e12, 8, 4096, gpu=_B200),
}
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)  # v5e and v6e have no other sizes.


def chip_of(device_kind: str) -> Chip | None:
    """Returns the chip that JAX calls `device_kind`, if it is one of `CHIPS`."""
    return next((c for c in CHIPS.values() if re.fullmatch(c.device_kind, device_kind)), None)


class Accelerator(NamedTuple):
    """A TPU slice or a set of GPUs: a key of `CHIPS`, and the number of chips."""

    kind: str
    chips: int

    @classmethod
    def named(cls, name: str) -> Self:
        """Parses the value of `--accelerator`, and refuses a size that does not exist."""
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower().replace("v5e-", "v5litepod-"))
        if not match or match[1] not in CHIPS:
            kinds = ", ".join(f"{kind}-N" for kind in CHIPS)
            raise InputError(
                f"--accelerator={name}: must be one of {kinds}. docs/pods.md says how to train on "
                "other hardware"
            )
        chip, size = CHIPS[match[1]], int(match[2])
        if chip.runtime and chip.cores == 1 and size not in _FLAT_SLICES:
            raise InputError(f"--accelerator={name}: its sizes are {_FLAT_SLICES}")
        if chip.cores == 2 and size % 8:
            raise InputError(f"--accelerator={name}: its size must be a multiple of 8")
        if size > chip.max_chips * chip.cores:
            raise InputError(
                f"--accelerator={name}: its size is at most {chip.max_chips * chip.cores}"
            )
        return cls(match[1], size // chip.cores)

    @property
    def chip(self) -> Chip:
        """The specification of one chip."""
        return CHIPS[self.kind]

    @property
    def name(self) -> str:
        """The canonical name, such as "v5litepod-256"."""
        return f"{self.kind}-{self.chips * self.chip.cores}"

    @property
    def hosts(self) -> int:
        """The number of hosts that hold the chips."""
        whole_machine = self.chips == 8 and self.chip.cores == 1
        return 1 if whole_machine else math.ceil(self.chips / self.chip.per_host)
