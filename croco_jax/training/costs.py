"""What a step costs: arithmetic, memory and traffic between devices."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.extend
import numpy as np

from croco_jax import tasks
from croco_jax.training import hlo, step
from croco_jax.training.settings import TrainSettings


def product_flops(jaxpr: Any) -> int:
    """Of the matrix products and convolutions in a traced function, at two for a multiply-add."""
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


def flops_per_example(settings: TrainSettings, remat: bool = False) -> int:
    """Counts the forward and the backward pass and, with `remat`, what is computed again."""
    task = tasks.build(settings.model_dump(), tasks.Compute(remat=remat))
    key = jax.random.key(0)
    batch = {name: array[None] for name, array in task.blank_example().items()}
    gradients = functools.partial(step.gradients, task, frozen=settings.frozen)
    return product_flops(
        jax.make_jaxpr(gradients)(jax.eval_shape(task.init, key), batch, key).jaxpr
    )


def memory(compiled: Any) -> Mapping[str, int]:
    """Bytes on one device. The new state takes the place of the old."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"inputs": sizes.argument_size_in_bytes, "working": sizes.temp_size_in_bytes + outputs}


def collectives(compiled: Any) -> dict[str, dict[str, int]]:
    """For each kind, how many one step runs and the bytes that they leave on one device."""
    found: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for kind, arrays, times in hlo.collectives(hlo.parse(compiled.as_text())):
        found[kind].update(count=times, bytes=times * sum(array.bytes for array in arrays))
    return {kind: dict(found[kind]) for kind in sorted(found)}
