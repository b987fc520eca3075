"""Recipes for optical flow."""
