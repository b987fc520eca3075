"""The names and the peak rates of accelerators."""

import pytest

from croco_jax.training.accelerators import Accelerator, chip_of


@pytest.mark.parametrize(
    ("kind", "dtype", "precision", "teraflops"),
    [
        # From the makers' data sheets.
        ("NVIDIA A100-SXM4-80GB", "bfloat16", None, 312),
        ("NVIDIA A100 80GB PCIe", "float32", "tensorfloat32", 156),
        ("NVIDIA A100-SXM4-40GB", "float32", "highest", 19.5),
        ("NVIDIA H100 80GB HBM3", "float32", "highest", 67),
        ("NVIDIA H200", "float32", "tensorfloat32", 495),
        ("TPU v5 lite", "bfloat16", None, 197),
        ("TPU v5", "bfloat16", None, 459),
    ],
)
def test_a_chips_peak_depends_on_the_type(kind, dtype, precision, teraflops):
    assert chip_of(kind).peak_flops(dtype, precision) / 1e12 == pytest.approx(teraflops, rel=0.01)


@pytest.mark.parametrize("kind", ["NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "cpu"])
def test_a_chip_with_another_peak_is_not_known(kind):
    assert chip_of(kind) is None


@pytest.mark.parametrize(
    ("name", "chips", "count"),
    [
        ("v4-8", 4, 1),
        ("v5p-128", 64, 16),
        ("V5e-8", 8, 1),
        ("v6e-256", 256, 64),
        ("h100-16", 16, 2),
    ],
)
def test_a_name_gives_chips_and_hosts(name, chips, count):
    assert (Accelerator.named(name).chips, Accelerator.named(name).hosts) == (chips, count)
