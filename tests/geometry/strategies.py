"""Hypothesis strategies for geometry."""

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera


def vectors(reach, length=3):
    return st.lists(st.floats(-reach, reach, width=32), min_size=length, max_size=length).map(
        np.array
    )


def motions(radians=4, metres=64):
    rotations = vectors(radians).map(lambda vector: Rotation.from_rotvec(vector).as_matrix())
    return st.builds(rigid.pose, rotations, vectors(metres))


cameras = st.builds(Camera, *[st.floats(20, 200)] * 2, *[st.floats(0, 16)] * 2)
sizes = st.tuples(st.integers(2, 40), st.integers(2, 40))
rngs = st.integers(0, 999).map(np.random.default_rng)
