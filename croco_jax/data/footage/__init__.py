"""Stereo footage without labels, and the hints that are computed from it."""
