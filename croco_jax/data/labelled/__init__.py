"""Datasets with labels: finding, splitting, checking and packing them."""
