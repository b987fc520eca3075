"""Recipes for pre-training by cross-view completion."""
