"""Recipes for the task "depth"."""
