"""Recipes for stereo matching."""
