"""Model weights in and out: Orbax checkpoints, PyTorch files, name tables and downloads."""
