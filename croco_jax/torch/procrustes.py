"""Orthogonal Procrustes: the rotation nearest to a matrix, without an SVD."""

import torch
from torch import Tensor

_SQUARINGS = 24  # Enough to tell apart any two eigenvalues that float32 can.


def nearest_rotation(matrix: Tensor) -> Tensor:
    """Returns the rotation nearest to each `matrix`, [b, 3, 3], in the Frobenius norm.

    Its quaternion is the leading eigenvector of a symmetric 4x4 matrix (Davenport's q-method),
    which repeated squaring finds. An SVD would have no finite gradient at a rotation, and ONNX has
    none.
    """
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix.flatten(1).unbind(1)
    # No eigenvalue is below -shift. Adding it changes no eigenvector, and makes all positive.
    shift = 2 * matrix.detach().square().sum((1, 2)).sqrt() + 1e-12
    power = _stack(
        [shift + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, shift + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, shift - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, shift - xx - yy + zz],
    )
    for _ in range(_SQUARINGS):
        power = power / power.amax((1, 2), keepdim=True)
        # Not a matrix product, which autocast and TensorFloat-32 would round.
        power = (power[..., None] * power[:, None]).sum(2)
    # Each row is now a multiple of the quaternion, and the longest is the most exact.
    longest = power.square().sum(2, keepdim=True).argmax(1, keepdim=True)
    row = power.gather(1, longest.expand(-1, -1, 4))[:, 0]
    w, x, y, z = torch.nn.functional.normalize(row, dim=1).unbind(1)
    return _stack(
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    )


def _stack(*rows: list[Tensor]) -> Tensor:
    """Returns a batch of matrices from their rows, whose entries are each [b]."""
    return torch.stack([torch.stack(row, dim=1) for row in rows], dim=1)
