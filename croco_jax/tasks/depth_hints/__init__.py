"""Depth Hints: monocular depth, learnt from stereo footage (arXiv:1909.09051)."""
