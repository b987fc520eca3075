"""FLOP counts, against PyTorch's counter."""

import jax
import jax.numpy as jnp

from croco_jax.training import costs


def test_arithmetic_is_counted_as_pytorch_counts_it():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def ours(images, kernel, matrix):
        rows = jax.lax.conv(images, kernel, (1, 1), "VALID").reshape(2, -1, 6)
        return jax.lax.scan(lambda x, _: (x @ matrix, None), rows, length=3)[0]

    shapes = (2, 3, 8, 8), (5, 3, 3, 3), (6, 6)
    images, kernel, matrix = map(torch.ones, shapes)
    with FlopCounterMode(display=False) as counter:
        torch.conv2d(images, kernel).reshape(2, -1, 6) @ matrix @ matrix @ matrix
    traced = jax.make_jaxpr(jax.jit(ours))(*map(jnp.ones, shapes))
    assert costs.product_flops(traced.jaxpr) == counter.get_total_flops()


def test_the_gradient_of_a_strided_convolution_is_counted_as_pytorch_counts_it():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    shapes = (2, 3, 16, 16), (5, 3, 2, 2)
    with FlopCounterMode(display=False) as counter:
        arrays = [torch.ones(shape, requires_grad=True) for shape in shapes]
        torch.conv2d(*arrays, stride=2).sum().backward()
    ours = jax.value_and_grad(lambda *both: jax.lax.conv(*both, (2, 2), "VALID").sum(), (0, 1))
    traced = jax.make_jaxpr(ours)(*map(jnp.ones, shapes))
    assert costs.product_flops(traced.jaxpr) == counter.get_total_flops()
