"""Recipes for linear probing."""
