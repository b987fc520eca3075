"""Offline builders: pair datasets, depth hints and packed datasets."""
