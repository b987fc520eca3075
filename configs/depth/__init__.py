"""Recipes for supervised monocular depth."""
