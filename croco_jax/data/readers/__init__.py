"""One reader for each on-disk layout.

A scene reader has `recognizes` and `read_scene` (see `sources.SceneLayout`). A reader of labelled
examples has `read`, which lists them without reading their pixels (see `samples.Entry`).
"""
