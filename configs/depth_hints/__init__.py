"""Recipes for self-supervised monocular depth with Depth Hints."""
