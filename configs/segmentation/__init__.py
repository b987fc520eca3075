"""Recipes for the task "segmentation"."""
