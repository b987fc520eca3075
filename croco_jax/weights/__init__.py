"""Checkpoints and the names that other frameworks give to the same parameters."""
