"""Recipes for Depth Hints."""
