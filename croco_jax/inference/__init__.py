"""Inference with a trained model: loading it, predicting with it and exporting it."""
