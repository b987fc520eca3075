"""The recipes, found by name: `--config=pretrain/tiny` is `pretrain/tiny.py`.

A recipe is either whole in its file, on top of `_base.py`, or a variant that loads one whole
recipe of its own task. `docs/config.md` describes every key.
"""
