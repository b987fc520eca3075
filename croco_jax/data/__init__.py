"""Reading data: scenes, labelled datasets, pair datasets, augmentation and the input pipeline.

The offline builders, which make pair datasets, hints and packed datasets, are in `prepare/`.
"""
