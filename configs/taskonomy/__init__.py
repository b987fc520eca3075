"""Recipes for the dense targets of Taskonomy."""
