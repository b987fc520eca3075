"""Scenes, pair datasets and the input pipeline."""
