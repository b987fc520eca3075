"""The attention that this machine uses (cuDNN's, on a recent GPU) and XLA's, against float32.

python benchmarks/attention.py [--need_cudnn]
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp

from croco_jax.models import attention
from croco_jax.models.compute import Compute

# Tokens, heads and their width in ViT-B: the masked view, the reference, the decoder, and
# with a class token, which is padded to an even number.
SHAPES = [(20, 12, 64), (196, 12, 64), (196, 16, 32), (197, 12, 64)]
TOLERANCE = 0.05  # bfloat16 has 8 bits.


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradients(function, query, key, value, cotangent):
    output, backward = jax.vjp(function, query, key, value)
    return [x.astype(jnp.float32) for x in (output, *backward(cotangent))]


def main(need_cudnn):
    print("| Shape | Against float32 | Output | Query | Key | Value |\n" + "|---" * 6 + "|")
    worst = 0.0
    for shape, offset in itertools.product(SHAPES, (0, 1)):
        inputs = jax.random.normal(jax.random.key(0), (4, 8, *shape), jnp.bfloat16)
        inputs = inputs.at[1:3].add(offset * inputs[1:3, :, :1])  # Real keys and values are alike.
        with jax.default_matmul_precision("highest"):
            exact = output_and_gradients(jax.nn.dot_product_attention, *inputs.astype(jnp.float32))
        fused = Compute.choose("auto").allow_cudnn and attention.cudnn_supports(*inputs[:2])
        for name in ("XLA", "cuDNN") if fused else ("XLA",):
            function = functools.partial(attention.attend, allow_cudnn=name == "cuDNN")
            ours = output_and_gradients(function, *inputs)
            errors = [
                jnp.linalg.norm(a - b) / jnp.linalg.norm(b)
                for a, b in zip(ours, exact, strict=True)
            ]
            worst = jnp.max(jnp.array([worst, *errors]))
            print(
                f"| {shape}, offset {offset} | {name} | "
                + " | ".join(f"{error:.1e}" for error in errors)
                + " |"
            )
        if not fused and need_cudnn:
            sys.exit("JAX finds no GPU with cuDNN's attention")
        if not fused:
            print(f"| {shape}, offset {offset} | cuDNN is not available here |")
    if not worst < TOLERANCE:
        sys.exit(f"A relative error is {worst:.1e}, above {TOLERANCE}")


if __name__ == "__main__":
    main("--need_cudnn" in sys.argv)
