"""Recipes for semantic segmentation."""
