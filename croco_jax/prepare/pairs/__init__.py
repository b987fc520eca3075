"""Building a dataset of co-visible image pairs.

`inputs` finds the sources, `parts` makes one part of each, and `build` joins the parts into a
dataset. Each kind of source has a `from_*` module, which implements the interface in `plan`.
"""
