"""Flax Linen modules. Images are channels-last and patches are in row-major order."""
