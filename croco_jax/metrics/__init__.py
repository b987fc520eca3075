"""Evaluation metrics, as a sum and a count per example, so batch size and padding have no effect.

The per-batch functions take NumPy's arrays as well as JAX's.
"""
