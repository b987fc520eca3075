"""Learn 3D geometry from image pairs with JAX and Flax."""

__version__ = "0.1.0"
