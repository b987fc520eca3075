"""Recipes for the task "taskonomy"."""
