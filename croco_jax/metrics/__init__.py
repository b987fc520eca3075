"""Scores as a sum and a count for each example, so that batches and padding drop out.

The functions take NumPy's arrays as well as JAX's.
"""
