"""One reader for each on-disk layout."""
