"""Recipes for the task "probe"."""
