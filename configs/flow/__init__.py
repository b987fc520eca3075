"""Recipes for the task "flow"."""
