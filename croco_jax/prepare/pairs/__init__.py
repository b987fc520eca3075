"""Builds a dataset of co-visible image pairs, with one module for each kind of source."""
