"""Recipes for cross-view completion."""
