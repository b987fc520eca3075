"""Recipes for `croco-jax localize`."""
