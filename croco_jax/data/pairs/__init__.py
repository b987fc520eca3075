"""From sources to a dataset of co-visible pairs."""
