"""Recipes for relative pose regression."""
