"""Recipes for the task "stereo"."""
