"""Recipes, found by name: `--config=pretrain/tiny` is `pretrain/tiny.py`."""
