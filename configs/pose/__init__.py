"""Recipes for the task "pose"."""
